"""Statistics, vector norms, and the norms that take each sample's own statistics."""

import math

import numpy as np

from dfdx_py import std, var
from dfdx_py.linalg import vector_norm
from dfdx_py.nn import functional as F
from tests.ops.records.record import SUM_ULPS, Op, call
from tests.support import norms as ref


def dispersing(d):
    shape = d.shape()
    axes = d.axes(len(shape))
    count = np.zeros(shape).sum(axes, keepdims=True).size
    count = math.prod(shape) // count if count else 0
    # Without a degree of freedom the result is NaN, and has no gradient to compare.
    correction = d.choice(0, 1, 0.5) if count > 1 else 0
    return call(d.floats(shape), axes, correction=correction, keepdims=d.flag())


def std_with_a_flat_kink(x, axis, **options):
    """Equal values have slope 0, which must hold for the step of a second difference too."""
    variance = ref.var(x, axis, **options)
    return np.where(variance.real < 1e-11, 0, np.sqrt(variance))


def measuring(*orders):
    def arguments(d):
        shape = d.shape()
        x = d.floats(shape, gap=0.25)
        return call(x, axis=d.axes(len(shape)), keepdims=d.flag(), ord=d.choice(*orders))

    return arguments


def to_unit_length(d):
    shape = d.shape(1)
    options = {"p": d.choice(2, 2, 1, 3), "eps": d.choice(1e-12, 1e-12, 1.7)}
    return call(d.floats(shape, gap=0.25), dim=d.axis(len(shape)), **options)


def over_last_axes(parts):
    def arguments(d):
        shape = d.shape(1)
        last = shape[-d.integer(1, len(shape)) :]
        affine = (d.maybe(d.floats(last)) for _ in range(parts))
        return call(d.floats(shape), last, *affine, eps=d.choice(0.5, 0.25))

    return arguments


def grouping(d):
    batch, width, *rest = d.shape(2)
    groups = d.choice(2, 1, 3)
    affine = (d.maybe(d.floats((width * groups,))) for _ in range(2))
    return call(d.floats((batch, width * groups, *rest)), groups, *affine, eps=d.choice(0.5, 0.25))


def standard_scale(result, x, _, weight, bias, eps):
    """A deviation is the difference of two values up to the largest."""
    weight, bias = (None if part is None else abs(part).max(initial=0) for part in (weight, bias))
    return ref.affine(2 * abs(x).max(initial=0) / np.sqrt(eps), weight, bias)


RECORDS = [
    Op(var, ref.var, dispersing, SUM_ULPS, terms=4),
    Op(std, std_with_a_flat_kink, dispersing, SUM_ULPS, terms=4),
    Op(vector_norm, ref.vector_norm, measuring(2, 3, 0.875, -1.5), SUM_ULPS, terms=4),
    Op(vector_norm, ref.vector_norm, measuring(math.inf, 1, -math.inf, 0), SUM_ULPS, kinked=True),
    Op(F.normalize, ref.normalize, to_unit_length, SUM_ULPS, terms=8),
    Op(F.layer_norm, ref.layer_norm, over_last_axes(2), 4, standard_scale, terms=8),
    Op(F.rms_norm, ref.rms_norm, over_last_axes(1), SUM_ULPS, terms=8),
    Op(F.group_norm, ref.group_norm, grouping, 4, standard_scale, terms=8),
]
