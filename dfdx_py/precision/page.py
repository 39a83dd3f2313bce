"""A report as one HTML page, with its charts as inline SVG."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dfdx_py.extras import require
from dfdx_py.precision import printing, wording

if TYPE_CHECKING:
    from dfdx_py.precision.plans import Plan
    from dfdx_py.precision.report import Report

_TOP, _BOTTOM, _MOST_TICKS = 26, 226, 7


class _LogAxis(NamedTuple):
    """Powers of ten from the chart's bottom to its top. Infinity sits above them."""

    low: int
    high: int

    @classmethod
    def covering(cls, values: list[float | None], most_decades: int) -> _LogAxis:
        logs = [math.log10(value) for value in values if value and math.isfinite(value)] or [0]
        high = math.floor(max(logs)) + 1
        return cls(max(math.floor(min(logs)), high - most_decades), high)

    def y(self, value: float | None) -> float:
        if value == math.inf:
            return _TOP - 16
        share = (math.log10(value) - self.low) / (self.high - self.low) if value else 0
        return round(_BOTTOM - min(max(share, 0), 1) * (_BOTTOM - _TOP), 1)

    @property
    def ticks(self) -> range:
        return range(self.high, self.low - 1, -math.ceil((self.high - self.low) / _MOST_TICKS))


def render(report: Report, plan: Plan | None) -> str:
    jinja2 = require("jinja2", "report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    format, modules = report.dtype, [each for each in report.modules if each.largest is not None]
    errors = [error for each in modules for error in (each.own_error, each.total_error)]
    # The limits of a wide range, such as bf16's, would squeeze the values into a line.
    limits = [format.max, format.smallest_normal * format.eps] if format.max < 1e9 else []
    sizes = [size for m in modules for size in (m.largest, m.typical if limits else m.smallest)]
    sizes += [module.bound for module in modules if (module.bound or 0) < 1e12]
    page: str = template.render(
        report=report,
        plan=plan,
        modules=modules,
        wide={name for kind, name in plan._choices.chosen if kind != "inputs"} if plan else set(),
        blamed={f.path for f in report.findings if f.source is None and not f.harmless},
        errors=_LogAxis.covering([*errors, report.tolerance, format.unit / 4], 9),
        sizes=_LogAxis.covering([*sizes, *limits], 40),
        inf=math.inf,
        printing=printing,
        number=wording.number,
        place=wording.place,
    )
    return page
