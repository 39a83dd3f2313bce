"""Where the values in a run came from, to tell whether a second run computed the same.

Comparing results would not do: equal results can have different gradients, as x * mask has at 0.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dfdx_py.kernels.array import Array
from dfdx_py.kernels.base import BaseDevice
from dfdx_py.tensor.core import Tensor
from dfdx_py.tensor.dispatch import Call, observe
from dfdx_py.tensor.graph import Node, mode, modes
from dfdx_py.tensor.nesting import tensors_in

_BY_VALUE = (int, float, str, type(None), type, range, np.generic, BaseDevice)


class Step:
    """One result of an op. `inputs` are other steps, and tensors that no observed op made."""

    __slots__ = ("inputs", "name", "options")

    def __init__(self, name: str, options: object, inputs: Sequence[Step | Tensor]) -> None:
        self.name, self.options, self.inputs = name, options, inputs


class Provenance:
    """Follows one run after another. It keeps no intermediate value alive."""

    def __init__(self) -> None:
        # Shared by the runs, so that the second recognises what the first left in a cache.
        self._origins: WeakKeyDictionary[Array, Step | Tensor] = WeakKeyDictionary()
        self._by_node: dict[Node, Step] = {}
        self._custom: list[Step] = []
        self._is_following = False

    @contextmanager
    def following(self) -> Iterator[None]:
        self._by_node, self._custom, self._is_following = {}, [], True
        try:
            with observe(self._call), mode("on_custom_op", (*modes.on_custom_op, self._saved)):
                yield
        finally:
            self._is_following = False

    def steps_behind(self, nodes: Iterable[Node], result: object) -> list[Step | Tensor]:
        """What decides the gradients of the last run, which recorded `nodes`."""
        recorded = (self._by_node[node] for node in nodes if node in self._by_node)
        steps = [*self._custom, *recorded, *map(self._origin, tensors_in(result))]
        self._by_node = {}
        return steps

    def _call(self, call: Call) -> Any:
        if not self._is_following:  # An inner checkpoint is repeating its part.
            return call.run(*call.args, **call.kwargs)
        inputs: list[Step | Tensor] = []
        options = self._described((call.args, call.kwargs), inputs)
        result = call.run(*call.args, **call.kwargs)
        for number, x in enumerate([result] if isinstance(result, Tensor) else tensors_in(result)):
            step = Step(call.name, (number, options), inputs)
            self._origins.setdefault(x._array, step)
            if x._node is not None:
                self._by_node.setdefault(x._node, step)
        return result

    def _saved(self, value: object) -> None:
        """No observer sees the inside of a custom op, so what it made is compared by value."""
        self._custom.append(Step("a custom op", self._described(value, None), ()))

    def _origin(self, x: Tensor) -> Step | Tensor:
        if x._node is not None and x._node.parents:
            return self._by_node.get(x._node, _IN_THE_GRAPH)
        return self._origins.setdefault(x._array, x.detach())

    def _described(self, value: Any, inputs: list[Step | Tensor] | None) -> object:
        """Something equal for equal values. Tensors go to `inputs`, or without it are read."""
        if isinstance(value, Tensor):
            if inputs is None:
                return _digest(value)
            inputs.append(self._origin(value))
            return Tensor
        if isinstance(value, _BY_VALUE):
            return repr(value)  # Unlike ==, it takes NaN for NaN.
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        elif isinstance(value, Mapping):
            value = [*value.items()]
        if isinstance(value, tuple | list):
            return [self._described(item, inputs) for item in value]
        return _digest(value) if hasattr(value, "__array__") else type(value)


_IN_THE_GRAPH = Step("a traced tensor", None, ())
"""The graph itself says where such a tensor came from."""


def _digest(x: Any) -> object:
    values = x._device.to_numpy(x._array) if isinstance(x, Tensor) else np.asarray(x)
    return values.shape, values.dtype, hashlib.sha256(values.tobytes()).digest()


def first_difference(first: Sequence[Step | Tensor], second: Sequence[Step | Tensor]) -> str | None:
    """The name of an op that got other values in the second run, if any did."""
    if len(first) != len(second):
        return "an op"
    digest = functools.cache(_digest)
    seen = set()
    unvisited = [(a, b, "an op") for a, b in zip(first, second, strict=True)][::-1]
    while unvisited:
        a, b, user = unvisited.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if digest(a) != digest(b):
                return user
        elif isinstance(a, Tensor) or isinstance(b, Tensor):
            return user
        elif (a.name, a.options) != (b.name, b.options):
            return a.name
        else:
            unvisited += [(x, y, a.name) for x, y in zip(a.inputs, b.inputs, strict=True)]
    return None
