"""Masks of the lowest finite number, which overflow only in a row that is wholly masked."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from dfdx_py.dtypes import f32, f64
from dfdx_py.precision.bounds.inputs import padded, sequences_of
from dfdx_py.precision.casting import Caster
from dfdx_py.precision.choices import Choice
from dfdx_py.precision.experiment import EXACT, Experiment
from dfdx_py.tensor import nesting
from dfdx_py.tensor.dispatch import Call
from dfdx_py.tensor.variable import Variable


def mask_choices(experiment: Experiment, *, sums_overflow: bool) -> set[Choice]:
    """With everything masked, the ops that meet a value below the target, as the lowest f32 is.

    If `sums_overflow`, also those that add the lowest number of the model's own dtype.
    """
    paths: set[str] = set()

    def see(call: Call, caster: Caster) -> Any:
        result = caster.run(call)
        # The reference's own limit is that of f64.
        most = f64.max if sums_overflow and call.name in ("add", "subtract") else f32.max
        for x in nesting.floats_in((call.args, call.kwargs, result)):
            if isinstance(x, Variable) or x.dtype is not f64 or not x.size:
                continue
            values = x._device.to_numpy(x._array)
            if ((values < -experiment.format.max) & (values >= -most)).any():
                paths.add(caster.path or "")
        return result

    number = min(range(len(experiment.batches)), key=experiment.expected.sizes.__getitem__)
    if sequences_of(batch := experiment.batches[number]) and experiment.format.max < f32.max:
        model, masked = experiment.reference(see), padded(batch, "all")
        with suppress(Exception):  # The model's own code may refuse the batch with any.
            experiment.run(model, number, EXACT, masked)
    return {(kind, path) for path in paths for kind in ("operands", "results")}
