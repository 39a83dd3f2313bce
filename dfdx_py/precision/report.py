"""What a comparison found. Errors are relative L2 errors unless they say otherwise."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dfdx_py.atomic import FilePath, replacing
from dfdx_py.precision import page, printing
from dfdx_py.precision.formats import Format
from dfdx_py.precision.metrics import within

if TYPE_CHECKING:
    from dfdx_py.precision.plans import Plan

Cause = Literal[
    "overflow",
    "underflow",
    "cancellation",
    "weight-range",
    "rounding",
    "choice",
    "constant",
    "dtype",
]
Stage = Literal["input", "forward", "state", "gradient", "update"]


@dataclass(frozen=True)
class Finding:
    """Something that goes wrong in the module at `path`."""

    path: str
    cause: Cause
    message: str
    remedy: str
    stage: Stage = "forward"
    op: str | None = None
    impact: float | None = None
    """The model's error, in the report's metric, when only this module is narrow."""
    source: str | None = None
    """The path where the trouble began, if this module only inherits it."""
    subject: str | None = None
    """The name of the input, or the key of the buffer or attribute, that it is about."""
    harmless: bool = False
    """Whether the output hardly felt it on these inputs. On others it may."""


@dataclass(frozen=True)
class ModuleReport:
    """One module's worst errors over all calls, and the magnitudes of its own ops' results."""

    path: str
    kind: str
    parameters: int
    own_error: float
    """From the reference's inputs rounded to the target, and not counting its children's."""
    inherited_error: float
    """That of its inputs when the whole model is narrow."""
    total_error: float
    """That of its output then."""
    largest: float | None
    typical: float | None
    smallest: float | None
    headroom: float | None
    """The target's largest value over `largest`."""
    overflow_share: float
    underflow_share: float
    """Of values that flush to 0."""
    bound: float | None = None
    """For a model of tokens, what `largest` cannot exceed on any input. Infinite if unknown."""


@dataclass(frozen=True)
class Score:
    """How one version of the model does on all the batches. None marks what does not apply."""

    model: str
    """Its name: "original", or for example "all f16" or "f16 plan"."""
    l2: float
    """That of the worst batch."""
    kl: float | None
    """The mean over all rows of logits."""
    top1_agreement: float | None
    perplexity: float | None
    """Of a causal language model, on the tokens that it was given."""
    accuracy: float | None
    """On the labels, if the batches have any."""
    nbytes: int | None
    """Of its saved parameters and buffers."""
    seconds: float | None
    """For the largest batch: the better of two runs."""


@dataclass(frozen=True)
class GradientReport:
    """The gradients that one module's own ops give, and the updates of its parameters."""

    path: str
    error: float | None
    """That of its parameters' gradients."""
    largest: float
    overflow_share: float
    underflow_share: float
    lost_update_share: float | None


@dataclass(frozen=True)
class TrainingReport:
    """What the target does to gradients and updates, if `compare` was given a loss."""

    gradient_error: float
    loss_scale: float
    """The power of two that keeps the most gradients in range: 1 if they all are."""
    scaled_gradient_error: float
    """Measured with that scale."""
    underflow_share: float
    lost_update_share: float | None
    """Of the weights that have a gradient, those that a step leaves where they were."""
    modules: tuple[GradientReport, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `compare`. Each figure is the worst over the batches and over the outputs.

    All but `torch_error` come from dfdx_py's arithmetic, and all are against its run in f64.
    """

    model: str
    dtype: Format
    batches: int
    metric: str
    error: float
    """In `metric`."""
    tolerance: float
    output_error: float
    centered_error: float
    """After subtracting the mean along the last axis."""
    floor: float
    """The error of merely rounding the reference's output to the target."""
    kl: float | None
    top1_agreement: float | None
    findings: tuple[Finding, ...]
    """Worst first."""
    modules: tuple[ModuleReport, ...]
    """In the order in which they last return."""
    training: TrainingReport | None = None
    torch_error: float | None = None
    """`error` in PyTorch's arithmetic, if `interop.plan` made this report."""
    torch_failure: str | None = None
    """Where and why PyTorch raises an error on the narrow model, if it does."""
    scores: tuple[Score, ...] = ()
    """Those of the original, the all-narrow model and, in a plan's report, the plan."""
    failure: str | None = None
    """The error that the all-narrow model raises in dfdx_py, if it does."""
    proof_length: int | None = None
    """The modules' bounds hold for inputs of up to this many tokens."""

    @property
    def meets_tolerance(self) -> bool:
        """Whether the error is within `tolerance`, no state stalls and no dtype is left behind."""
        needs_plan = any(f.stage == "state" or f.cause == "dtype" for f in self.findings)
        return within(self.tolerance, self.error, self.torch_error) and not needs_plan

    def module(self, path: str) -> ModuleReport:
        """The entry of `modules` with this dotted path."""
        return {module.path: module for module in self.modules}[path]

    def table(self, rows: int | None = None) -> str:
        """The modules, or the `rows` with the largest own error, as text."""
        return printing.module_table(self, rows)

    def __repr__(self) -> str:
        return printing.describe(self)

    def to_dict(self) -> dict[str, Any]:
        """The whole report, in JSON's types."""
        return {**plain(self), "meets_tolerance": self.meets_tolerance, "arithmetic": "dfdx_py"}

    def to_json(self) -> str:
        """JSON has no infinity, so an infinite figure is the string "inf"."""
        return json.dumps(self.to_dict(), indent=2)

    def to_html(self, plan: Plan | None = None) -> str:
        """One self-contained page. It needs the `report` extra."""
        return page.render(self, plan)

    def save_html(self, path: FilePath, plan: Plan | None = None) -> None:
        """Writes `to_html(plan)` to a file, whole or not at all."""
        text = self.to_html(plan)
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")


def plain(value: Any) -> Any:
    """A dataclass in JSON's types."""
    if isinstance(value, Format):
        return value.name
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        return {name: plain(getattr(value, name)) for name in fields}
    if isinstance(value, tuple):
        return list(map(plain, value))
    return "inf" if value == math.inf else value
