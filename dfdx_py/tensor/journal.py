"""A record of what a thread overwrites, so that a forward pass can run again and leave no trace."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet


class Journal:
    """For as long as it lives, keeps the first value of each attribute that this thread `note`s."""

    def __init__(self, keeps_attributes: bool = False) -> None:
        self._keeps_attributes = keeps_attributes
        self._before: dict[tuple[int, str], tuple[object, object]] = {}
        _open.journals.add(self)

    def rewind(self) -> None:
        """Gives the attributes the values that they had when this journal was made."""
        for (_, name), (owner, value) in list(self._before.items()):
            note(owner, name)
            object.__setattr__(owner, name, value)


class _Open(threading.local):
    def __init__(self) -> None:
        self.journals: WeakSet[Journal] = WeakSet()


_open = _Open()


def note(owner: object, *names: str) -> None:
    """Call it just before these attributes of `owner` change."""
    if _open.journals:
        for journal in _open.journals:
            for name in names:
                journal._before.setdefault((id(owner), name), (owner, getattr(owner, name, None)))


def note_attribute(module: object, name: str) -> None:
    """`note` for any attribute that a module has already. Only checkpoints take those back."""
    for journal in _open.journals or ():
        if journal._keeps_attributes:
            journal._before.setdefault((id(module), name), (module, getattr(module, name)))


@contextmanager
def undone(keeps_attributes: bool = False) -> Iterator[None]:
    """A context whose noted changes are taken back at its end. Older journals never see them."""
    older, _open.journals = _open.journals, WeakSet()
    own = Journal(keeps_attributes)
    try:
        yield
    finally:
        _open.journals.remove(own)
        own.rewind()
        older.update(_open.journals)
        _open.journals = older
