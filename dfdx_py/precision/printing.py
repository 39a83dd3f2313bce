"""Reports and plans as text."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dfdx_py.dtypes import f32
from dfdx_py.precision.metrics import within
from dfdx_py.precision.wording import errors, number, percent, place
from dfdx_py.text import aligned, printable

if TYPE_CHECKING:
    from dfdx_py.precision.plans import Plan
    from dfdx_py.precision.report import Finding, ModuleReport, Report

_MOST_FINDINGS, _MOST_ROWS, _MOST_PATHS, _WIDTH = 5, 10, 6, 100
SOURCE = "The figures and findings below come from dfdx_py's arithmetic, against its run in f64."
_SCORES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "l2": ("l2", number),
    "kl": ("KL", number),
    "top1_agreement": ("top-1", "{:.1%}".format),
    "perplexity": ("perplexity", lambda value: f"{value:.2f}" if value < 1e4 else number(value)),
    "accuracy": ("accuracy", "{:.1%}".format),
    "nbytes": ("size", lambda n: f"{n:,} B" if n < 1e5 else f"{n / 1e6:,.1f} MB"),
    "seconds": ("time", lambda seconds: f"{number(seconds * 1e3)} ms"),
}


def verdict(report: Report) -> str:
    is_close = within(report.tolerance, report.error, report.torch_error)
    sentences = [
        f"{report.model} in {report.dtype}: "
        f"{errors(report.metric, report.error, report.torch_error)}, "
        f"{'within' if is_close else 'beyond'} the tolerance of {number(report.tolerance)}."
    ]
    if report.torch_failure:
        sentences.append(f"PyTorch raises an error in {report.torch_failure}.")
    if report.failure:
        sentences.append(f"It raises {report.failure}.")
    if is_close and any(finding.stage == "state" for finding in report.findings):
        sentences.append("But rounding loses the updates of its state, so later calls go wrong.")
    if any(finding.cause == "dtype" for finding in report.findings):
        sentences.append("It runs only under a plan, as a tensor in it keeps another dtype.")
    unproved = sum((module.bound or 0) > report.dtype.max for module in report.modules)
    if unproved and is_close and report.dtype.max < f32.max / 2:
        sentences.append(
            f"On other inputs {_counted(unproved, 'module')} may overflow, which a plan prevents."
        )
    return " ".join(sentences)


def score_cells(reports: Sequence[Report]) -> Sequence[Sequence[str]]:
    """A row for each model, and a column for each figure that one of them has."""
    scores = list({score.model: score for each in reports[::-1] for score in each.scores}.values())
    order = [score.model for report in reports for score in report.scores]
    scores.sort(key=lambda score: order.index(score.model))
    columns = [["model", *(score.model for score in scores)]]
    for field, (heading, shown) in _SCORES.items():
        values = [getattr(score, field) for score in scores]
        if any(value is not None for value in values):
            columns.append([heading, *("-" if value is None else shown(value) for value in values)])
    return list(zip(*columns, strict=True))


def score_table(reports: Sequence[Report]) -> str:
    return aligned(score_cells(reports))


def figures(report: Report) -> dict[str, str]:
    shown = {
        "relative L2 error": number(report.output_error),
        "mean-centred error": number(report.centered_error),
        "floor, from rounding the output": number(report.floor),
    }
    if report.kl is not None and report.top1_agreement is not None:
        shown["KL divergence, as logits"] = number(report.kl)
        shown["top-1 agreement"] = f"{report.top1_agreement:.1%}"
    if training := report.training:
        shown["gradient error"] = number(training.gradient_error)
        shown["gradients that flush to 0"] = percent(training.underflow_share)
        if training.loss_scale != 1:
            label = f"gradient error at a loss scale of {number(training.loss_scale)}"
            shown[label] = number(training.scaled_gradient_error)
        if training.lost_update_share is not None:
            shown["updates that move no weight"] = percent(training.lost_update_share)
    return shown


def explanation(finding: Finding) -> str:
    parts = [finding.message]
    if finding.source is not None:
        parts.append(f"It began in {place(finding.source)}.")
    if finding.impact is not None:
        what = "input" if finding.stage == "input" else "module"
        parts.append(f"With only this {what} narrow, the error is {number(finding.impact)}.")
    if finding.harmless:
        parts.append("It is harmless on these inputs, but may not be on others.")
    return " ".join(parts)


def title(finding: Finding) -> str:
    words = ["harmless"] if finding.harmless else []
    if finding.source is not None:
        words.append("inherited")
    if finding.stage != "forward":
        words.append(finding.stage)
    return " ".join([*words, finding.cause])


def module_cells(report: Report, rows: int | None = None) -> Sequence[Sequence[str]]:
    worst = sorted(report.modules, key=lambda module: -module.own_error)[:rows]
    paths = {module.path for module in worst}
    columns: dict[str, Callable[[ModuleReport], str]] = {
        "module": lambda module: place(module.path),
        "own error": lambda module: number(module.own_error),
        "inherited": lambda module: number(module.inherited_error),
        "largest": lambda module: "-" if module.largest is None else number(module.largest),
        "bound": lambda module: bound(module.bound),
        "headroom": lambda each: "-" if each.headroom is None else f"{number(each.headroom)}x",
        "overflow": lambda module: percent(module.overflow_share),
        "flush to 0": lambda module: percent(module.underflow_share),
    }
    if report.proof_length is None:
        del columns["bound"]
    listed = (module for module in report.modules if module.path in paths)
    return [[*columns], *([cell(module) for cell in columns.values()] for module in listed)]


def bound(value: float | None) -> str:
    return "-" if value is None else "none" if value == math.inf else number(value)


def module_table(report: Report, rows: int | None) -> str:
    return aligned(module_cells(report, rows))


def summary(report: Report) -> str:
    """The verdict, the figures and the first findings."""
    parts = [
        printable(verdict(report)),
        SOURCE + "\n" + textwrap.indent(aligned([*figures(report).items()]), "  "),
    ]
    for rank, finding in enumerate(report.findings[:_MOST_FINDINGS], 1):
        text = printable(f"{explanation(finding)} {finding.remedy}")
        body = textwrap.fill(text, _WIDTH, initial_indent="   ", subsequent_indent="   ")
        parts.append(f"{rank}. {title(finding)} in {place(finding.path)}\n{body}")
    if unshown := report.findings[_MOST_FINDINGS:]:
        constants = sum(finding.cause == "constant" for finding in unshown)
        among = f", {constants} of them constants that {report.dtype} cannot hold" * bool(constants)
        parts.append(f"... and {len(unshown)} more{among}.")
    return "\n\n".join(parts)


def describe(report: Report) -> str:
    is_cut = len(report.modules) > _MOST_ROWS
    heading = f"The {_MOST_ROWS} largest own errors, of {len(report.modules)} modules:\n" * is_cut
    parts = summary(report), score_table([report]), heading + module_table(report, _MOST_ROWS)
    return "\n\n".join(parts)


def wide_lists(plan: Plan) -> dict[str, list[str]]:
    """The plan's wide names, under a heading for each set of choices."""
    kinds: dict[str, list[str]] = {path: [] for path in plan.wide}
    for kind in ("storage", "operands", "results"):
        for name in getattr(plan, f"wide_{kind}"):
            if name not in plan.wide:
                kinds.setdefault(name, []).append(kind)
    groups = {f"inputs in {plan.wide_dtype}": [*map(printable, plan.wide_inputs)]}
    for name, chosen in kinds.items():
        what = " and ".join(chosen) if 0 < len(chosen) < 3 else "wholly"
        groups.setdefault(f"{what} in {plan.wide_dtype}", []).append(place(name))
    return {heading: names for heading, names in groups.items() if names}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _what_is_wide(plan: Plan) -> str:
    partly = {*plan.wide_storage, *plan.wide_operands, *plan.wide_results} - {*plan.wide}
    parts = [f"{_counted(len(plan.wide), 'module')} in {plan.wide_dtype}"]
    if partly:
        count = f"{len(partly)} partly so" if plan.wide else _counted(len(partly), "module")
        parts = [*parts, count] if plan.wide else [f"{count} partly in {plan.wide_dtype}"]
    if plan.wide_inputs:
        inputs = f"{_counted(len(plan.wide_inputs), 'input')} in {plan.wide_dtype}"
        parts = [*parts, inputs] if plan.wide or partly else [inputs]
    return " and ".join(parts)


def _why_in_range(plan: Plan) -> str:
    if plan.ranges == "proved":
        return (
            f"Ranges are proved from the weights: no {plan.dtype} value overflows on any input of "
            f"up to {plan.proved_length:,} tokens."
        )
    if plan.ranges == "measured":
        room = f"{number(plan.headroom)} times" if plan.headroom else "no"
        if plan.headroom == math.inf:
            room = "unlimited"
        return f"Ranges are measured, not proved: these inputs leave {plan.dtype} {room} headroom."
    if plan.ranges == "unchanged":
        return f"{plan.dtype} has the range of {plan.wide_dtype}, so ranges need no proof."
    return "Its ranges were not checked, so other inputs may overflow."


def plan_verdict(plan: Plan) -> str:
    if plan.error is None or plan.tolerance is None or plan.wide_share is None:
        return f"A plan for {plan.dtype} with {_what_is_wide(plan)}, not measured."
    tolerance = f"the tolerance of {number(plan.tolerance)}"
    error = errors(plan.metric, plan.error, plan.torch_error)
    if not within(plan.tolerance, plan.error, plan.torch_error):
        return f"Not even the {plan.wide_dtype} model meets {tolerance}: {error}."
    if plan.wide_share == 1:
        return f"Nothing short of the {plan.wide_dtype} model meets {tolerance}: there {error}."
    what = f"With everything in {plan.dtype}"
    if wide_lists(plan):
        share = f"{percent(plan.wide_share)} of the parameters"
        what = f"With {_what_is_wide(plan)} ({share}) and the rest in {plan.dtype}"
    where = f", on {plan.batches} batches" if plan.batches > 1 else ""
    if plan.held_back:
        where += f", {plan.held_back} of them held back"
    sentences = [f"{what}, {error}, within {tolerance}{where}.", _why_in_range(plan)]
    if plan.narrow_work is not None and plan.narrow_work < 1:
        share = percent(math.floor(plan.narrow_work * 100) / 100)
        sentences.append(f"{share} of the products' work has {plan.dtype} operands.")
    return " ".join(sentences)


def describe_plan(plan: Plan) -> str:
    lines = printable(plan.verdict).replace(". ", ".\n").split("\n")
    for heading, names in ({} if plan.wide_share == 1 else wide_lists(plan)).items():
        lines += [f"  {heading}:", *(f"    {name}" for name in names[:_MOST_PATHS])]
        if len(names) > _MOST_PATHS:
            lines.append(f"    ... and {len(names) - _MOST_PATHS} more")
    return "\n".join(lines)
