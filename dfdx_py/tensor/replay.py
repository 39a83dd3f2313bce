"""Running code without lasting effect on variables, modules' modes or the random numbers."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from dfdx_py.tensor.journal import Journal, undone
from dfdx_py.tensor.stream import stream


def stream_position() -> tuple[int, int]:
    return stream.key, stream.counter


def _numpy_state() -> Any:
    return pickle.dumps(np.random.get_state(legacy=False))  # As bytes, which can be compared.


_GLOBAL_GENERATORS: dict[Callable[[], Any], Callable[[Any], None]] = {
    random.getstate: random.setstate,
    _numpy_state: lambda state: np.random.set_state(pickle.loads(state)),
}


class Moment:
    """The present state of variables, modules' attributes and random numbers, to go back to."""

    def __init__(self) -> None:
        self.position = stream_position()
        self._journal = Journal(keeps_attributes=True)
        self._generators = {get: get() for get in _GLOBAL_GENERATORS}

    def forget_unused_generators(self) -> None:
        """Leaves Python's and numpy's generators to other threads, unless they have drawn since."""
        self._generators = {get: old for get, old in self._generators.items() if get() != old}

    @contextmanager
    def revisited(self) -> Iterator[None]:
        with stream.detour(), undone(keeps_attributes=True), ExitStack() as afterwards:
            self._journal.rewind()
            stream.key, stream.counter = self.position
            for get, state in self._generators.items():
                afterwards.callback(_GLOBAL_GENERATORS[get], get())
                _GLOBAL_GENERATORS[get](state)
            yield


@contextmanager
def without_effect() -> Iterator[None]:
    """A context at whose end variables, modules' modes and our random numbers are as before."""
    with stream.detour(), undone():
        yield
