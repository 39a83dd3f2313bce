"""The one kind of tensor whose value can change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dfdx_py.kernels.array import Array
from dfdx_py.tensor import checks
from dfdx_py.tensor.core import D_any, T_any, Tensor
from dfdx_py.tensor.dispatch import op
from dfdx_py.tensor.graph import Node, modes, tick
from dfdx_py.tensor.journal import note


class Variable(Tensor[T_any, D_any]):
    """The base of parameters and buffers.

    A write swaps in other memory, so views and detached tensors keep the value they had.
    """

    __slots__ = ("_written",)

    def __init__(self, value: Tensor[T_any, D_any]) -> None:
        checks.tensor(type(self).__name__, value, "the value")
        super().__init__(value._array, value._device)
        self._written = tick()

    def assign(self, value: Tensor[T_any, D_any]) -> None:
        """Takes on `value`, which must have the same dtype, device and shape."""
        if modes.observers:
            value = assigned(self, value)
        checks.alike("assign", ("the target", "the value"), self, value)
        checks.has_shape("assign", "the value", value, self.shape, "like the target")
        self._replace(value._array)

    def _replace(self, array: Array) -> None:
        note(self, "_array", "_written")
        self._array = array
        self._written = tick()

    def _set_traced(self, traced: bool) -> None:
        if traced != self.is_traced:
            note(self, "_node")
            self._node = Node("leaf", self.dtype) if traced else None

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        return _restore, (type(self), self.detach(), self.is_traced)


@op
def assigned(target: Variable, value: Tensor) -> Tensor:
    """Shows observers the value that `assign` is about to store. A plan converts it here."""
    return value


def _restore(kind: type[Variable], value: Tensor, traced: bool) -> Variable:
    variable = kind.__new__(kind)
    Variable.__init__(variable, value)
    variable._set_traced(traced)
    return variable
