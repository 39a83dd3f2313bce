"""Running an imported model's own gradient rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import ref

from dfdx_py.errors import GradientError
from dfdx_py.interop.program import Rule
from dfdx_py.precision.casting import current_caster
from dfdx_py.tensor import Tensor, nesting
from dfdx_py.tensor.dispatch import record_jointly, record_many
from dfdx_py.tensor.graph import modes, observed_by
from dfdx_py.tensor.ops.creation import zeros
from dfdx_py.tensor.primitives import cast

Evaluate = Callable[[Rule, dict[Any, Any], Any, Any], list[Any]]
"""A rule's gradients, from the values that it reads, a dtype and a device."""


def _refuse(message: str, *_: Any) -> NoReturn:
    raise GradientError(f"backward: {message}")


def _recorded(inputs: Sequence[Tensor], outputs: Sequence[Tensor], rule: Any) -> list[Tensor]:
    arrays = [y._array for y in outputs]
    results = record_many("custom gradient", outputs[0].device, arrays, list(inputs), rule)
    if caster := current_caster():  # What the author cast wide stays so.
        for y, result in zip(outputs, results, strict=True):
            if caster._is_kept(y):
                caster._kept_wide[id(result)] = ref(result)
    return results


def barred(x: Any, reason: str) -> Any:
    """The same value, through which a backward pass raises an error."""
    if not (isinstance(x, Tensor) and x.is_traced and modes.recording):
        return x
    message = f"this imported model has no gradient, as {reason}"
    return _recorded([x], [x], functools.partial(_refuse, message))[0]


class Tape:
    """What the rules of one call of the model read."""

    def __init__(self, evaluate: Evaluate, sources: Sequence[Any]) -> None:
        self._evaluate, self._sources = evaluate, sources
        self._kept: dict[Any, Any] = {}

    def keep(self, key: Any, value: Any) -> None:
        if modes.recording:  # Detached, as a later value would close a cycle.
            with observed_by(()):
                self._kept[key] = nesting.mapped(lambda x: x.detach(), value)

    def attached(self, rule: Rule, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """The outputs, with the rule as their gradient."""
        if not (modes.recording and outputs and any(x.is_traced for x in inputs)):
            return [y.detach() if y.is_traced and modes.recording else y for y in outputs]
        traced = [i for i, x in enumerate(inputs) if x.is_traced]
        forms = [(y.shape, y.dtype, y.device) for y in outputs]

        def backward(grads: list[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
            upstream = [
                zeros(shape, dtype=dtype, device=device) if grad is None else grad
                for grad, (shape, dtype, device) in zip(grads, forms, strict=True)
            ]
            found = self._gradients(rule, upstream)
            return [found[i] if want else None for i, want in zip(traced, wanted, strict=True)]

        return _recorded(inputs, outputs, backward)

    def _gradients(self, rule: Rule, upstream: list[Tensor]) -> list[Any]:
        if rule.fault or rule.body is None:
            _refuse(f"a gradient would pass through {rule.title}, but {rule.fault}")
        if not self._kept.keys() >= set(rule.reads):
            _refuse(f"{rule.title} reads a gradient that this backward pass has not computed.")
        values = {key: self._kept[key] for key in rule.reads}
        has_constants = bool(nesting.floats_in(list(values.values())))
        values.update(zip(rule.upstream, upstream, strict=True))
        if rule.shares:
            self._kept.update(zip(rule.upstream, (x.detach() for x in upstream), strict=True))
        floats = nesting.floats_in(list(values.values()))
        dtype = max((x.dtype.compute for x in floats), key=lambda each: each.itemsize)
        values = {k: nesting.floats_mapped(lambda x: cast(x, dtype), v) for k, v in values.items()}
        found = self._evaluate(rule, values, dtype, upstream[0].device)
        found = [grad if grad is None else cast(grad, dtype) for grad in found]
        is_smooth = not has_constants and all(step.traced for step in rule.body.steps())
        if is_smooth or not modes.recording:
            return found
        refuse = functools.partial(_refuse, f"{rule.title} has no second derivative here.")
        unknown = [*upstream, *nesting.floats_in(self._sources)]
        return [
            x
            if x is None
            else record_jointly("custom gradient", x.device, x._array, unknown, refuse)
            for x in found
        ]
