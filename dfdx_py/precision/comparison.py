"""A model in a narrow format beside its f64 reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dfdx_py.dtypes import f16
from dfdx_py.errors import ArgumentError
from dfdx_py.nn import BaseModule
from dfdx_py.optim import Optimizer
from dfdx_py.precision.batch import chosen_batches
from dfdx_py.precision.blame import findings
from dfdx_py.precision.constants import constant_findings
from dfdx_py.precision.experiment import Experiment, Progress, undisturbed
from dfdx_py.precision.formats import Target
from dfdx_py.precision.lockstep import Lockstep, Tally
from dfdx_py.precision.metrics import METRICS, Metric, logits_in
from dfdx_py.precision.report import ModuleReport, Report
from dfdx_py.precision.training import TrainingStudy
from dfdx_py.tensor import Tensor, nesting


def compare(
    model: BaseModule,
    /,
    *inputs: Any,
    dtype: Target = f16,
    batches: Iterable[Any] | None = None,
    metric: Metric | None = None,
    tolerance: float | None = None,
    loss: Callable[..., Tensor] | None = None,
    targets: Any = None,
    optimizer: Optimizer | None = None,
    progress: Progress | None = None,
    **keyword_inputs: Any,
) -> Report:
    """Runs the model in `dtype` beside an f64 reference, and reports what goes wrong and why.

    In place of `inputs`, `batches` lists several: each a tensor, a tuple of positional arguments, a
    dict of keyword ones or a `Batch`. `metric` is "l2", "centered", "kl", "top1" or a function of
    the reference's output and the other. `tolerance` defaults to 4 rounding units of `dtype`.

    Given `loss(output)` or, with `targets` (one for each batch), `loss(output, target)`, the report
    covers gradients too; given the model's `optimizer`, also updates. `progress` is called with a
    line of text for each stage. The model, the optimizer and the random stream stay as they were.
    """
    if loss is None and (optimizer is not None or targets is not None):
        raise ArgumentError("compare: targets and an optimizer need a loss, too.")
    listed = chosen_batches("compare", inputs, keyword_inputs, batches)
    with undisturbed():
        experiment = Experiment("compare", model, listed, dtype, metric, tolerance, progress)
        study = None
        if loss is not None:
            each = None if targets is None else [targets] if batches is None else list(targets)
            study = TrainingStudy(experiment, loss, each, optimizer)
        return examine(experiment, range(len(listed)), study)


def examine(
    experiment: Experiment, numbers: Sequence[int], study: TrainingStudy | None = None
) -> Report:
    format = experiment.format
    experiment.say(f"running the model in {format}")
    measures = {**METRICS, "chosen": experiment.measure}
    if not logits_in(experiment.expected[0]):
        del measures["kl"], measures["top1"]
    errors = dict.fromkeys([*measures, "floor"], 0.0)
    for batch in numbers:
        expected = experiment.expected[batch]
        output = experiment.run(
            experiment.copy(experiment.all_narrow), batch, experiment.all_narrow
        )
        found = {name: measure(expected, output) for name, measure in measures.items()}
        found["floor"] = METRICS["l2"](expected, nesting.floats_mapped(format.stored, expected))
        errors = {name: max(error, errors[name]) for name, error in found.items()}
    tallies = Lockstep(experiment, numbers).tallies
    harmful, harmless = findings(experiment, numbers, tallies, errors["chosen"])
    constants = constant_findings(experiment.model, format)
    return Report(
        model=type(experiment.model).__name__,
        dtype=format,
        batches=len(numbers),
        metric=experiment.metric,
        error=errors["chosen"],
        tolerance=experiment.tolerance,
        output_error=errors["l2"],
        centered_error=errors["centered"],
        floor=errors["floor"],
        kl=errors.get("kl"),
        top1_agreement=1 - errors["top1"] if "top1" in errors else None,
        findings=(*harmful, *(study.findings if study else ()), *constants, *harmless),
        modules=tuple(_module_report(experiment, *each) for each in tallies.items()),
        training=study.report if study else None,
    )


def _module_report(experiment: Experiment, path: str, tally: Tally) -> ModuleReport:
    values = tally.values
    return ModuleReport(
        path=path,
        kind=type(experiment.modules[path]).__name__,
        parameters=experiment.parameters_of([path]),
        own_error=tally.own_error,
        inherited_error=tally.inherited_error,
        total_error=tally.total_error,
        largest=values.largest if values.size else None,
        typical=math.sqrt(values.share(values.squares)) if values.size else None,
        smallest=values.smallest if values.largest else None,
        headroom=experiment.format.max / values.largest if values.largest else None,
        overflow_share=values.share(values.overflowed),
        underflow_share=values.share(values.flushed),
    )
