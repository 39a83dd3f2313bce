"""Activation checkpointing.

The graph keeps its nodes, and gives up only their rules, which hold the saved values. When a
backward pass needs one, the function runs again, and the new nodes lend their rules to the old.
So gradients meet in the same order as without a checkpoint, and have the same bits.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import numpy as np

from dfdx_py.errors import DTypeError, GradientError
from dfdx_py.tensor.callables import Forwarding
from dfdx_py.tensor.graph import Node, apply_rules, modes, observed_by, recording, tick
from dfdx_py.tensor.nesting import tensors_in
from dfdx_py.tensor.provenance import Provenance, first_difference
from dfdx_py.tensor.replay import Moment, stream_position
from dfdx_py.tensor.subgraph import made_since

P = ParamSpec("P")
R = TypeVar("R")


@overload
def checkpoint(function: Forwarding[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
@overload
def checkpoint(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
def checkpoint(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, keeping none of its intermediate values for the backward pass.

    That pass runs the function again, with the random draws, buffers, modes and hooks of the first
    run. What the second run writes to parameters and buffers is taken back. If it computes with
    other values all the same, the backward pass raises an error.
    """
    if not callable(function):
        raise DTypeError(f"checkpoint: needs a function, got {type(function).__name__}.")
    if not modes.recording:
        return function(*args, **kwargs)
    segment, start = _Segment(function, args, kwargs), tick()
    with segment.provenance.following():
        result = function(*args, **kwargs)
    if next(tensors_in(result), None) is None:
        raise DTypeError(
            "checkpoint: the function must return tensors, alone or in tuples, lists, dicts or "
            f"dataclasses, got {type(result).__name__}."
        )
    segment.take_over(made_since(start, result), result)
    return result


class _Segment:
    """One call, and what is needed to repeat it."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function = function
        self._arguments = _copied((args, kwargs))
        self._moment = Moment()
        self._observers = modes.observers
        self._context = contextvars.copy_context()
        self._rules: dict[int, Any] = {}
        self.provenance = Provenance()

    def take_over(self, nodes: Sequence[Node], result: object) -> None:
        self._outline = _outline(nodes, result)
        self._steps = self.provenance.steps_behind(nodes, result)
        self._end = stream_position()
        self._moment.forget_unused_generators()
        self._sources = {place: node for place, node in enumerate(nodes) if node.keeps_gradient}
        for place, node in enumerate(nodes):
            if node.parents:
                node.rules = functools.partial(self._apply, place)

    def _apply(self, place: int, grad: Any, wanted: Sequence[bool]) -> Any:
        if place not in self._rules:
            self._recompute()
        return apply_rules(self._rules.pop(place), grad, wanted)

    def _recompute(self) -> None:
        self._rules = {}
        args, kwargs = _copied(self._arguments)
        with self._moment.revisited(), recording(True), observed_by(self._observers):
            start = tick()
            with self.provenance.following():
                result = self._context.copy().run(self._function, *args, **kwargs)
            same_draws = stream_position() in (self._moment.position, self._end)
        nodes = made_since(start, result)
        if not same_draws or _outline(nodes, result) != self._outline:
            raise GradientError(
                "checkpoint: the function did something else when the backward pass ran it again. "
                "It must use the same ops, tensors and random draws. If it closes over a loop "
                "variable, pass that as an argument. If it draws random numbers, no other thread "
                "may do so while it first runs."
            )
        if name := first_difference(self._steps, self.provenance.steps_behind(nodes, result)):
            raise GradientError(
                f"checkpoint: {name} got other values when the backward pass ran the function "
                "again. It reads something that has changed since, or draws from a generator of "
                "its own. Pass such values as arguments, or draw with dfdx_py.random."
            )
        self._rules = {place: node.rules for place, node in enumerate(nodes) if node.parents}
        # Gradients of higher order must reach what .traced() made in the first run, not its twin.
        for place, original in self._sources.items():
            twin = nodes[place]
            twin.parents, twin.rules, twin.keeps_gradient = (original,), (lambda g: g,), False


def _outline(nodes: Sequence[Node], result: object) -> list[object]:
    """What two runs must share. An inner node goes by its place, and an outer one as itself."""
    places = {node: place for place, node in enumerate(nodes)}
    return [
        *((node.name, node.dtype, [places.get(p, p) for p in node.parents]) for node in nodes),
        *((x.shape, x.dtype) for x in tensors_in(result)),
    ]


def _copied(value: Any) -> Any:
    """With lists, dicts and arrays of its own, as the caller or the function may change them."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is np.ndarray:
        return value.copy()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
