"""Which of the modules' faults matter to the output, and in what order."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dfdx_py.precision.causes import Fault
from dfdx_py.precision.choices import whole
from dfdx_py.precision.experiment import Experiment
from dfdx_py.precision.lockstep import Tally
from dfdx_py.precision.report import Finding
from dfdx_py.precision.sensitivity import sensitivities
from dfdx_py.precision.wording import number

# Measuring a module's impact takes a run of the model.
_MOST_IMPACTS, _MOST_SUSPECTS = 8, 4
_OF_RANGE = ("overflow", "underflow", "weight-range")


def findings(
    experiment: Experiment, numbers: Sequence[int], tallies: dict[str, Tally], error: float
) -> tuple[list[Finding], list[Finding]]:
    """Those that spoil the output, worst first and before their heirs; then those that do not."""
    faults = sorted((t.fault for t in tallies.values() if t.fault), key=lambda fault: fault.time)
    roots = [fault for fault in faults if fault.source is None]
    roots.sort(key=lambda fault: -tallies[fault.path].own_error)
    impacts: dict[str, float] = {}

    def measure(suspects: Sequence[Fault]) -> None:
        for path in (fault.path for fault in suspects if fault.path not in impacts):
            experiment.say(f"measuring the impact of {path}")
            impacts[path] = max(experiment.impact(batch, whole([path])) for batch in numbers)

    def rank(fault: Fault) -> tuple[bool, float, int]:
        """A steep module comes before the ordinary roundings that it magnifies."""
        impact = impacts.get(fault.path, math.inf)
        return fault.op is None or impact < error / 10, -impact, fault.time

    def finding(fault: Fault) -> Finding:
        explanation = fault.path, fault.cause, fault.message, fault.remedy
        return Finding(*explanation, "forward", fault.op, impacts.get(fault.path), fault.source)

    measure(roots[:_MOST_IMPACTS])
    serious = {path for path, impact in impacts.items() if impact > experiment.tolerance / 2}
    serious |= {f.path for f in roots[_MOST_IMPACTS:] if math.isinf(tallies[f.path].own_error)}
    explained = math.hypot(*(impacts.get(path, math.inf) for path in serious))
    if error > experiment.tolerance and explained < error / 2:
        suspects = _suspects(experiment, tallies)
        measure(suspects)
        roots += [fault for fault in suspects if fault not in roots]
        worst = sorted(impacts, key=lambda path: -impacts[path])[:_MOST_SUSPECTS]
        serious |= {path for path in worst if impacts[path] >= impacts[worst[0]] / 10 > 0}

    roots.sort(key=rank)
    harmful = [fault for fault in roots if fault.path in serious]
    harmful += [fault for fault in faults if fault.source in serious]
    harmless = [f for f in roots if f.path not in serious and f.cause in _OF_RANGE and f in faults]
    return list(map(finding, harmful)), list(map(finding, harmless))


def _suspects(experiment: Experiment, tallies: dict[str, Tally]) -> list[Fault]:
    """Where else to look: at wrong values that were not seen to leave their module, such as an
    index or an `item`, and at the modules whose ordinary roundings the output feels most."""
    unseen = [tally for tally in tallies.values() if tally.inner_fault and not tally.fault]
    unseen.sort(key=lambda tally: -tally.inner_error)
    found = {t.inner_fault.path: t.inner_fault for t in unseen[:_MOST_SUSPECTS] if t.inner_fault}
    gains, unit = sensitivities(experiment), number(experiment.format.unit)
    rounding = [path for path, tally in tallies.items() if tally.own_error]
    rounding.sort(key=lambda path: (-gains.of_module(path), -tallies[path].own_error))
    for path in rounding[:_MOST_SUSPECTS]:
        own = number(tallies[path].own_error)
        message = f"Its own error is {own}, where one rounding may cost {unit}."
        found.setdefault(path, tallies[path].fault or Fault("rounding", None, message, path))
    return [fault for fault in found.values() if fault.source is None]
