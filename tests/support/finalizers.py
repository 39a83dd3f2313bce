"""Python swallows a Ctrl-C that lands in a finalizer or a weak reference's callback."""

import gc
import sys


def python_calls_while_freeing(items):
    calls = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    items.clear()
    sys.setprofile(None)
    return calls
