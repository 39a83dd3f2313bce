"""From the marks that `gradients` leaves in a graph to rules, which run in a backward pass."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dfdx_py.interop.aliasing import Slot
from dfdx_py.interop.gradients import AFTERWARDS, REWRITE, Custom
from dfdx_py.interop.program import Rule, Step, Value, Weight, needed, nested, substituted

if TYPE_CHECKING:
    from dfdx_py.interop.translate import Translator

_LINEAR = {
    (0,): "neg div clone to alias detach select slice getitem view reshape reshape_as t transpose "
    "permute squeeze unsqueeze expand contiguous sum mean triu tril mul matmul "
    "lift_fresh_copy",
    (1,): "mul matmul copy fill like",
    (0, 1): "add sub select_scatter slice_scatter",
    (0, 2): "masked_fill index_put",
    (0, 3): "index_fill",
    (1, 2): "where",
}
"""By the arguments in which they are linear, while the others stay fixed."""
_ZEROS = "zero", "zeros", "zeros_like"


class Rules:
    def __init__(self, translator: Translator, customs: Sequence[Custom]) -> None:
        self._translator, self._customs = translator, customs
        self._rules = [Rule(custom.title, custom.fault) for custom in customs]
        self._inputs: dict[int, list[Any]] = {}
        self._hooks: list[tuple[Any, Rule]] = []
        self._hooked_views: list[tuple[Slot, Rule]] = []
        self._first: Step | None = None
        """Where the backward code begins."""
        self._open = 0

    def marked(self, kind: str, number: int, slots: list[Slot]) -> list[Slot]:
        """The results of a mark."""
        translator, rule = self._translator, self._rules[number]
        if kind == "enter":
            self._inputs[number] = translator.read(slots)
        elif kind == "leave":
            both = translator.emit(
                "gradient.attach", rule, self._inputs[number], translator.read(slots)
            )
            return [Slot(translator.emit("python.getitem", both, i)) for i in range(len(slots))]
        elif kind == "hook":
            slot = slots[0]
            while slot.view and slot.view.is_same_tensor:
                slot = slot.view.parent
            self._hooks.append((translator.read(slot), rule))
            if slot.view:
                self._hooked_views.append((slot, rule))
        elif kind == "begin":
            self._open, start = number, len(translator.steps)
            rule.upstream = [translator.emit("gradient.upstream") for _ in slots]
            self._first = self._first or translator.steps[start]
            return [Slot(value) for value in rule.upstream]
        else:
            grads = iter(translator.read(slots))
            rule.grads = [next(grads) if given else None for given in self._customs[number].given]
        return slots

    @property
    def in_backward(self) -> bool:
        return self._first is not None

    def may_write(self, slot: Slot) -> bool:
        """Backward code may write only to the tensors that it made."""
        for view, rule in self._hooked_views:
            if view.base is slot.base and not self._first:
                rule.fault = "it is on a view whose memory is written later. Write to a copy."
        value = self._first and self._translator.read(slot.base)
        if not self._first or (
            isinstance(value, Value) and value.number >= self._first.result.number
        ):
            return True
        self._rules[
            self._open
        ].fault = "it writes to a tensor of the forward pass. Write to a copy."
        return False

    def forward_steps(self, outputs: list[Value]) -> list[Step]:
        """The steps that the outputs need, with the rules attached and what they read kept."""
        steps = self._translator.steps
        if not self._rules:
            return needed(steps, outputs)
        start = next((i for i, step in enumerate(steps) if step is self._first), len(steps))
        backward = [s for s in steps[start:] if not s.has_effect and s.op != "gradient.upstream"]
        upstream = {value for rule in self._rules for value in rule.upstream}
        for rule in self._rules:
            self._fill(rule, backward)
        for rule in self._rules:
            rule.shares = any(set(rule.upstream) & set(other.reads) for other in self._rules)
        for target, rule in reversed(self._hooks):  # Each goes after those placed so far.
            if rule.fault or rule.grads != rule.upstream:
                steps = self._hooked(steps, target, rule)
        live = [s.args[0] for s in needed(steps, outputs) if s.op.startswith("gradient.")]
        keeps = dict.fromkeys(leaf for rule in live for leaf in rule.reads if leaf not in upstream)
        after = collections.defaultdict(list)
        made = {step.result: step for step in steps}
        for leaf in keeps:
            calls = made[leaf].calls if leaf in made else ()
            keep = Step("gradient.keep", (leaf,), {}, self._translator.new_value(), calls)
            keep.has_effect = True
            after[leaf if leaf in made else None].append(keep)
        steps = [*after[None], *(each for s in steps for each in (s, *after.get(s.result, ())))]
        return needed(steps, outputs)

    def _fill(self, rule: Rule, backward: list[Step]) -> None:
        translator = self._translator
        grads = [grad for grad in rule.grads if isinstance(grad, Value)]
        for step in needed([s for s in translator.steps if not s.has_effect], grads):
            if step.result in translator.unsupported and not rule.fault:
                rule.fault = (
                    f"it uses {translator.unsupported[step.result]}, which has no translation. "
                    "Give it one with interop.register."
                )
        own = [dataclasses.replace(step, calls=()) for step in needed(backward, grads)]
        if any(step.op.startswith("gradient.") for step in own) and not rule.fault:
            rule.fault = f"it cannot be captured. {REWRITE}"
        if rule.fault:
            return
        leaves: list[Any] = []
        substituted([rule.grads, *((step.args, step.kwargs) for step in own)], leaves.append)
        known = {*rule.upstream, *(step.result for step in own)}
        rule.reads = list(
            dict.fromkeys(x for x in leaves if isinstance(x, Value | Weight) and x not in known)
        )
        reads = [x for x in rule.reads if isinstance(x, Value)]
        rule.body = nested(own, [*rule.upstream, *reads], grads)

    def _hooked(self, steps: list[Step], target: Any, rule: Rule) -> list[Step]:
        """A hook gets the gradient of every use of its tensor, also those before it was added."""
        new = self._translator.new_value
        at = next((i for i, step in enumerate(steps) if step.result == target), None)
        if isinstance(target, Weight) and not (rule.fault or _is_linear(rule)):
            rule.fault = f"it is not linear, so it needs the sum of all gradients. {AFTERWARDS}"
        if at is None:  # A weight or an input.
            at = sum(step.op == "gradient.hook" for step in steps)
            hook = Step("gradient.hook", (rule, target), {}, new(), (), has_effect=True)
            return [*steps[:at], hook, *steps[at:]]
        maker = dataclasses.replace(steps[at], result=new())
        for notes in (self._translator.unsupported, self._translator.constants):
            if target in notes:
                notes[maker.result] = notes.pop(target)  # type: ignore[assignment]
        hook = Step("gradient.hooked", (rule, maker.result), {}, target, maker.calls)
        return [*steps[:at], maker, hook, *steps[at + 1 :]]


def _is_linear(rule: Rule) -> bool:
    """Whether applying it to each call's gradient is the same as applying it to their sum."""
    assert rule.body is not None
    linear, varying = set(rule.upstream), set(rule.upstream)
    for step in rule.body.steps():
        name = step.op.split(".")[1]
        if name in _ZEROS or (name == "scalar_tensor" and step.args[0] == 0):
            linear.add(step.result)
            continue
        moving = {i for i, x in enumerate(step.args) if isinstance(x, Value) and x in varying}
        if name in ("copy", "fill", "like"):
            moving.discard(0)  # It gives only the shape or the dtype.
        if moving or (name not in ("copy", "fill", "like") and varying & set(step.inputs)):
            varying.add(step.result)
        for places, names in _LINEAR.items():
            if name in names.split() and moving <= set(places) and not step.kwargs:
                args = [step.args[i] for i in places if i < len(step.args)]
                if all(x in linear if isinstance(x, Value) else x == 0 for x in args):
                    linear.add(step.result)
    return all(grad in linear for grad in rule.grads)
