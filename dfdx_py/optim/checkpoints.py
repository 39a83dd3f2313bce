"""Everything that a run needs to go on, saved and loaded together."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

from dfdx_py import random
from dfdx_py.atomic import FilePath, expanded
from dfdx_py.errors import ArgumentError, DfdxError, DTypeError
from dfdx_py.optim import checkpoint_file, outline

T = TypeVar("T")


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Part = Stateful | dict[str, Any]


class Checkpoint:
    """One file for the state of a run: `Checkpoint(path, model=model, opt=opt, loader=loader)`.

    A part is anything with `state_dict` and `load_state_dict`, or a dict of your own values, which
    `load` refills. The random state is always saved too. `settings` are numbers and text that
    describe the run, and a file with other ones is refused.
    """

    def __init__(
        self, path: FilePath, /, *, settings: Mapping[str, Any] | None = None, **parts: Part
    ) -> None:
        for name, part in parts.items():
            if not isinstance(part, Stateful | dict):
                raise DTypeError(
                    f"Checkpoint: {name} is a {type(part).__name__}, which has no state_dict and "
                    "load_state_dict. Keep values of your own in a dict."
                )
        text, tensors = outline.split({"settings": {} if settings is None else settings})
        if tensors or not isinstance(settings, Mapping | None):
            raise DTypeError("Checkpoint: settings must be a dict of numbers and text.")
        self._path, self._parts = expanded(path), parts
        self._settings: dict[str, Any] = outline.joined(text, {})["settings"]
        self._own: set[str] = set()
        """The checksum of the file that this last saved or loaded, and of one that it is saving."""

    def exists(self) -> bool:
        """Whether there is a file to load."""
        return self._once(self._path.exists)

    def save(self) -> None:
        """Writes the file, whole or not at all. It replaces only what it has saved or loaded."""
        streams = self._gather(random.get_state())
        self._once(lambda: self._write(streams))

    def load(self) -> None:
        """Gives every part, and the random numbers, their saved state. A fault changes nothing."""
        state, checksum = self._once(lambda: checkpoint_file.read(self._path))
        if differences := self._differences(state):
            raise ArgumentError(
                f"cannot resume from {self._path}: {'; '.join(differences)}. Go on as that run "
                "was started, or start a new one with another file."
            )
        before = self._states()
        try:
            for name, part in self._parts.items():
                _restore(part, state["parts"][name])
            random.set_state(state["random"][self._rank()])
        except BaseException as error:
            for name, part in self._parts.items():
                _restore(part, before[name])
            if isinstance(error, DfdxError):
                error.args = (f"cannot resume from {self._path}: {error}",)
            raise
        self._own = {checksum}

    def _states(self) -> dict[str, Mapping[str, Any]]:
        return {
            name: part.state_dict() if isinstance(part, Stateful) else dict(part)
            for name, part in self._parts.items()
        }

    def _write(self, streams: list[tuple[int, int]]) -> None:
        state = {"settings": self._settings, "random": streams, "parts": self._states()}
        content = checkpoint_file.packed(state)
        if self._path.exists() and checkpoint_file.stored_checksum(self._path) not in self._own:
            reason = "This run neither saved nor loaded the file that is there, and leaves it alone"
            raise FileExistsError(errno.EEXIST, reason, os.fspath(self._path))
        self._own.add(content.checksum)  # Ctrl-C may come just after the file is replaced.
        checkpoint_file.write(self._path, content)
        self._own = {content.checksum}

    def _differences(self, state: Mapping[str, Any]) -> list[str]:
        saved, own = state["settings"], self._settings
        found = [
            f"{key} was {saved.get(key)!r} and is now {own.get(key)!r}"
            for key in saved | own
            if saved.get(key) != own.get(key)
        ]
        if state["parts"].keys() != self._parts.keys():
            found.append(f"the parts were {list(state['parts'])} and are now {list(self._parts)}")
        if len(state["random"]) != (ranks := len(self._gather(None))):
            found.append(f"the number of ranks was {len(state['random'])} and is now {ranks}")
        return found

    # For one process. The checkpoint in `distributed` replaces these.

    @staticmethod
    def _gather(value: T) -> list[T]:
        return [value]

    @staticmethod
    def _once(function: Callable[[], T], /) -> T:
        return function()

    @staticmethod
    def _rank() -> int:
        return 0


def _restore(part: Part, state: Mapping[str, Any]) -> None:
    if isinstance(part, Stateful):
        part.load_state_dict(state)
    else:
        part.clear()
        part.update(state)
