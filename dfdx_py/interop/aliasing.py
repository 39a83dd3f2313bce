"""Turning writes, also those through views, into new values.

PyTorch's own pass for this would drop the casts that do nothing in f32, and take a second trace.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Emit = Callable[..., Any]
"""Adds a step from an op's name and its arguments, and returns its Value."""

_SCATTERS = {"aten.slice": "aten.slice_scatter", "aten.select": "aten.select_scatter"}
_RESHAPES = {"aten.view.default", "aten.reshape", "aten.flatten", "aten.unflatten"}
_RESHAPES |= {"aten.squeeze", "aten.unsqueeze"}
_SAME_TENSOR = {"aten.contiguous", "aten.to", "aten.dropout"}
_UNCHANGED = {"aten.alias", "aten.lift_fresh", *_SAME_TENSOR}


@dataclass
class View:
    """How a tensor that shares memory is made from its parent: `op(parent, *args, **kwargs)`."""

    parent: Slot
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    piece: int | None = None
    """Which result it is, of an op such as split."""

    @property
    def is_same_tensor(self) -> bool:
        """Whether PyTorch returned the parent itself."""
        return self.op in _SAME_TENSOR

    def of(self, emit: Emit, parent: Any) -> Any:
        result = emit(self.op, parent, *self.args, **self.kwargs)
        return result if self.piece is None else emit("python.getitem", result, self.piece)

    def written(self, emit: Emit, parent: Any, new: Any) -> Any:
        """The parent, once this view holds `new`."""
        if self.op in _UNCHANGED:
            return new
        if self.op == "aten.detach":
            return emit("write.unseen", parent, new)
        if self.op in _SCATTERS:
            return emit(_SCATTERS[self.op], parent, new, *self.args)
        if self.op in _RESHAPES:
            return emit("aten.reshape_as", new, parent)
        return emit("write.at", parent, self.of(emit, emit("write.positions", parent)), new)


class Slot:
    """A tensor of the graph, which stands for different Values as its memory is written."""

    def __init__(self, value: Any, view: View | None = None) -> None:
        self._value, self.view = value, view
        self.base: Slot = view.parent.base if view else self
        self.writes: int = self.base.writes if view else 0
        """For a view, how many of the writes to its base its value reflects."""

    def read(self, emit: Emit) -> Any:
        if self.view and self.writes != self.base.writes:
            self._value = self.view.of(emit, self.view.parent.read(emit))
            self.writes = self.base.writes
        return self._value

    def write(self, emit: Emit, new: Any, traced: bool) -> None:
        """A write that is not `traced` leaves the base's gradient as it was."""
        if self.view is None:
            self._value = new if traced else emit("write.unseen", self._value, new)
            self.writes += 1
            return
        parent = self.view.parent
        parent.write(emit, self.view.written(emit, parent.read(emit), new), traced)
        if traced:
            self._value, self.writes = new, self.base.writes
