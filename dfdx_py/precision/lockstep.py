"""The reference run, with two narrow shadows of each value made op by op beside it.

The `own` shadow starts afresh from the reference in every module, so it shows that module's own
error. The `whole` shadow runs on from the model's input. Both die with the value that they follow.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from dfdx_py.dtypes import f64
from dfdx_py.nn import tree
from dfdx_py.precision.casting import Caster, converted, intercept
from dfdx_py.precision.causes import Fault, Operand, diagnose, noticeable
from dfdx_py.precision.experiment import EXACT, Experiment
from dfdx_py.precision.replay import Replay
from dfdx_py.precision.statistics import Range, Survey, survey
from dfdx_py.tensor import Tensor, nesting
from dfdx_py.tensor.dispatch import Call
from dfdx_py.tensor.primitives import cast
from dfdx_py.tensor.variable import Variable


@dataclass
class Tally:
    """One module's worst errors over all its calls, and the range of its own ops' results."""

    own_error: float = 0
    inherited_error: float = 0
    total_error: float = 0
    values: Range = field(default_factory=Range)
    fault: Fault | None = None
    inner_error: float = 0
    inner_fault: Fault | None = None
    """The worst of any of its values, also of one that was not seen to leave it."""

    def suspect(self, error: float, fault: Fault) -> None:
        if error > self.inner_error:
            self.inner_error, self.inner_fault = error, fault


@dataclass
class _Frame:
    """One call of a module."""

    path: str
    tally: Tally
    own: Caster
    whole: Caster


@dataclass
class _Shadow:
    own: Tensor
    whole: Tensor
    found: Survey | None
    """None for integers and masks."""
    frame: _Frame | None = None
    fault: Fault | None = None
    weight: str | None = None
    watch: object = None


class Lockstep:
    def __init__(self, experiment: Experiment, numbers: Iterable[int]) -> None:
        self._format, self._time = experiment.format, 0
        self._frames: list[_Frame] = []
        self._shadows: dict[int, _Shadow] = {}
        self._unfinished: dict[str, Tally] = {}
        self.tallies: dict[str, Tally] = {}
        """In the order of their last return, so that no error comes before its origin."""
        model, narrow = (
            experiment.reference(self._op),
            experiment.copy(experiment.all_narrow).freeze(),
        )
        pairs = zip(tree.variables(model), tree.variables(narrow), strict=True)
        self._twins: dict[int, tuple[str | None, Tensor, int, Any]] = {
            id(x): (name, x, x._written, twin) for (name, x), (_, twin) in pairs
        }
        intercept(model, self._module)
        for number in numbers:
            experiment.say(f"following batch {number + 1} op by op")
            experiment.run(model, number, EXACT)
        self._shadows.clear()
        self._twins.clear()

    def _module(self, path: str, run: Callable[[], Any], arguments: Any) -> Any:
        tally = self._unfinished.setdefault(path, Tally())
        # In the reference, f64 stands for the model's own dtype.
        frame = _Frame(path, tally, Caster(self._format, [f64]), Caster(self._format, [f64]))
        self._frames.append(frame)
        for x in nesting.floats_in(arguments):
            self._receive(self._shadows.get(id(x)), frame)
        try:
            output = run()
        finally:
            self._frames.pop()
        for x in nesting.floats_in(output):
            if (shadow := self._shadows.get(id(x))) and shadow.found:
                self._hand_on(shadow)
                tally.total_error = max(tally.total_error, shadow.found.total_error)
        self.tallies[path] = self.tallies.pop(path, tally)
        return output

    def _receive(self, shadow: _Shadow | None, frame: _Frame) -> None:
        if shadow and shadow.found and shadow.frame and shadow.frame is not frame:
            self._hand_on(shadow)
            if shadow.frame.path.startswith(f"{frame.path}.") or not frame.path:
                return  # From a child, and so not from before this module.
            frame.tally.inherited_error = max(frame.tally.inherited_error, shadow.found.total_error)

    def _hand_on(self, shadow: _Shadow) -> None:
        """Only a value that leaves its module counts against it."""
        if shadow.frame and shadow.found and shadow.found.own_error > shadow.frame.tally.own_error:
            shadow.frame.tally.own_error = shadow.found.own_error
            shadow.frame.tally.fault = shadow.fault

    def _remember(self, x: Tensor, shadow: _Shadow) -> _Shadow:
        key, shadows = id(x), self._shadows
        shadow.watch = weakref.ref(x, lambda _: shadows.pop(key, None))
        shadows[key] = shadow
        return shadow

    def _shadow_of(self, x: Tensor) -> _Shadow:
        """That of an earlier result, or a new one for an input, a constant or a weight."""
        name, _, written, twin = self._twins.get(id(x), (None, x, 0, None))
        if id(x) in self._shadows and x._written == written:
            return self._shadows[id(x)]
        if not x.dtype.is_float:
            return _Shadow(x, x, None)
        if isinstance(x, Variable) and x._written != written:
            twin = converted(x, self._format)
            self._twins[id(x)] = name, x, x._written, twin
        narrow = self._format.stored(x) if twin is None else twin
        found = survey(self._format, cast(x, f64), narrow)
        return self._remember(x, _Shadow(narrow, narrow, found, weight=name))

    def _op(self, call: Call, caster: Caster) -> Any:
        frame, format, replay = self._frames[-1], self._format, Replay(call, self._format)
        shadows = {id(x): self._shadow_of(x) for x in replay.inputs}
        for shadow in shadows.values():
            self._receive(shadow, frame)

        def own(x: Tensor) -> Tensor:
            if shadows[id(x)].frame in (frame, None):
                return shadows[id(x)].own
            return format.stored(x) if x.dtype.is_float else x

        owns = replay.narrowly(frame.own, own)
        wholes = replay.narrowly(frame.whole, lambda x: shadows[id(x)].whole)
        # An op may return its input, whose shadow must stay what it is.
        result = nesting.mapped(lambda x: x.detach() if id(x) in shadows else x, caster.run(call))
        self._time += 1
        for number, x in enumerate(nesting.tensors_in(result)):
            if owns[number].shape != x.shape:
                self._note_parting(frame, call.name, x.size, owns[number].size)
            mine, whole = (y if y.shape == x.shape else x for y in (owns[number], wholes[number]))
            found = survey(format, cast(x, f64), mine, whole) if x.dtype.is_float else None
            shadow = self._remember(x, _Shadow(mine, whole, found, frame))
            if found is None:
                self._note_flips(frame, call.name, x, mine)
                continue
            frame.tally.values.include(found)
            if found.own_error > noticeable(format):
                retry = functools.partial(replay.error_without_underflow, own, number, x)
                inputs = [(each, shadows[id(each)]) for each in replay.inputs]
                shadow.fault = self._fault(frame, call.name, inputs, found, retry)
                frame.tally.suspect(found.own_error, shadow.fault)
        return result

    def _note_flips(self, frame: _Frame, op: str, expected: Tensor, found: Tensor) -> None:
        if flips := int((found != expected).sum()):
            message = f"Rounding changes {flips:,} of the {found.size:,} results of {op}."
            fault = Fault("rounding", op, message, frame.path, self._time)
            frame.tally.suspect(math.sqrt(flips / found.size), fault)

    def _note_parting(self, frame: _Frame, op: str, expected: int, found: int) -> None:
        """A mask has decided a shape otherwise, so the shadows go on from the reference."""
        error = math.sqrt(abs(found - expected) / max(expected, found, 1))
        if error > frame.tally.own_error:
            message = f"Rounding flips a mask: {op} gives {found:,} values, not {expected:,}."
            frame.tally.own_error = error
            frame.tally.fault = Fault("rounding", op, message, frame.path, self._time)

    def _fault(
        self,
        frame: _Frame,
        op: str,
        inputs: list[tuple[Tensor, _Shadow]],
        result: Survey,
        retry: Callable[[], float],
    ) -> Fault:
        operands, earlier, error_before = [], None, 0.0
        for x, shadow in inputs:
            if shadow.found is None:
                continue
            if shadow.frame is frame and shadow.fault and shadow.found.own_error > error_before:
                earlier, error_before = shadow.fault, shadow.found.own_error
            found = shadow.found if shadow.frame in (frame, None) else survey(self._format, x)
            operands.append(Operand(found, shadow.weight, shadow.fault))
        # A mild fault earlier in this module does not explain a much worse one here.
        if earlier and (error_before > 0.1 or result.own_error < 8 * error_before):
            return earlier
        fault = diagnose(self._format, op, operands, result, retry)
        if earlier and fault.cause == "rounding":
            return earlier
        return fault._replace(path=frame.path, time=self._time)
