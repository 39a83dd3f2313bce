"""Signals, put off while llvmlite runs.

It takes and releases its lock in Python. An exception from a signal handler, as on Ctrl-C, can
leave that lock held, and the next compilation in another thread would wait for ever.
"""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = tuple(signal.valid_signals())


def uninterrupted(function: Callable[..., T], *args: object) -> T:
    """Calls `function`, and only then the Python handlers of the signals that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():
        return function(*args)
    handlers: dict[int, Any] = {n: each for n in _SIGNALS if callable(each := signal.getsignal(n))}
    received: set[int] = set()
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            received.add(number)  # Without its frame, which would keep llvmlite's objects alive.
        else:  # Another signal's handler raised before this one's was put back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        return function(*args)
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with ExitStack() as calls:  # Each runs, even if an earlier one raises.
            for number in received:
                calls.callback(handlers[number], number, None)
