"""What the function transforms share: one traced call, and gradients pulled back through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dfdx_py.errors import ArgumentError, DTypeError
from dfdx_py.kernels.array import dense
from dfdx_py.kernels.composed.basics import full
from dfdx_py.tensor import checks
from dfdx_py.tensor.core import Tensor
from dfdx_py.tensor.engine import abandon, between, propagate
from dfdx_py.tensor.graph import mode, modes, recording
from dfdx_py.tensor.primitives import cast, source


def filled_like(x: Tensor, value: float) -> Tensor:
    return Tensor(full(x._device, dense(x.shape, x.dtype), value), x._device)


class Pullback:
    """From a gradient of `result` to those of `sources`, which are traced."""

    def __init__(self, result: Tensor, sources: Sequence[Tensor]) -> None:
        self._root, self._sources = result._node, sources
        self._nodes = {x._node for x in sources if x._node is not None}
        self._path = set() if self._root is None else between(self._root, self._nodes)

    @property
    def is_nested(self) -> bool:
        """Whether the result depends on other traced tensors, so that its gradients may too."""
        if not (modes.recording and self._root):
            return False
        return not self._path or any(not self._path.issuperset(n.parents) for n in self._path)

    def __call__(self, seed: Tensor, *, create_graph: bool, retain_graph: bool) -> list[Tensor]:
        found: dict[Any, Tensor] = {}
        if self._root and self._path:
            found = propagate(
                self._root,
                seed,
                create_graph=create_graph,
                retain_graph=retain_graph or create_graph,
                sources=self._nodes,
                needed=self._path,
            )
        return [
            cast(found[x._node], x.dtype) if x._node in found else filled_like(x, 0)
            for x in self._sources
        ]

    def close(self, results: Sequence[Tensor]) -> None:
        """Later passes from `results` give no gradient for an argument that was not traced."""
        if leaves := [node for node in self._nodes if not node.parents and node.keeps_gradient]:
            abandon(leaves, [x._node for x in results if x._node is not None])


class Differentiated:
    """A function, and the positional arguments in which a transform differentiates it."""

    def __init__(self, name: str, function: Callable[..., Any], argnums: object) -> None:
        if not callable(function):
            raise DTypeError(f"{name}: needs a function, got {type(function).__name__}.")
        self._name, self._function = name, function
        self._positions = checks.integers(name, "argnums", argnums)
        self._is_single = not isinstance(argnums, Sequence)
        if min(self._positions, default=-1) < 0 or len({*self._positions}) < len(self._positions):
            raise ArgumentError(
                f"{name}: argnums must be one or more different positions, counted from 0, got "
                f"{argnums}."
            )

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        """The result, and the traced stand-ins that the function got for the chosen arguments."""
        if max(self._positions) >= len(args):
            raise ArgumentError(
                f"{self._name}: argnums names argument {max(self._positions)}, but the call has "
                f"{len(args)} positional arguments. Pass it by position."
            )
        arguments = list(args)
        for position in self._positions:
            role = f"argument {position}" if position else "the first argument"
            arguments[position] = source(checks.floating(self._name, args[position], role))
        with recording(True), mode("in_transform", True), mode("on_escape", None):
            result = self._function(*arguments, **kwargs)
        return result, [arguments[position] for position in self._positions]

    def like_argnums(self, values: Sequence[Tensor]) -> Any:
        return values[0] if self._is_single else tuple(values)
