"""Running sums, sorts, cuts, padding, and Einstein sums."""

import math

import numpy as np

import dfdx_py as dx
from tests.ops.records.record import SUM_ULPS, Op, call, magnitudes
from tests.ops.records.structure import reduction


def along_an_axis(d):
    shape = d.shape(1)
    return d.floats(shape), d.axis(len(shape))


def multiplying(d):
    (x,), options = reduction(d)
    # Near 1, so that long products stay in range. The zeros are what a gradient may trip over.
    return call(np.where(x == 0, 0, 1 + x / 64), **options)


def product_scale(result, x, axis, keepdims):
    return abs(result) * x.size / max(result.size, 1)


def order(x, axis, descending):
    keys = np.where(np.isnan(x), np.finfo(x.real.dtype).max, np.clip(x.real, -1e9, 1e9))
    return np.argsort(-keys if descending else keys, axis, kind="stable")


def sort(x, axis, descending):
    return np.take_along_axis(x, order(x, axis, descending), axis)


def sorting(d):
    return call(*along_an_axis(d), descending=d.flag())


def ranking(d):
    x, axis = along_an_axis(d)
    return call(x, d.choice(min(2, x.shape[axis]), x.shape[axis], 0), axis, largest=d.flag())


def top_k(x, k, axis, largest):
    return np.take(sort(x, axis, largest), np.arange(k), axis)


def splitting(d):
    x, axis = along_an_axis(d)
    return call(x, d.choice([-1], [1, 1, 9], 1, max(x.shape[axis], 1)), axis)


def some_parts(cutting, module):
    """Every other part, last first, so that a gradient finds some of them unused."""

    def run(x, *args, **options):
        parts = cutting(x, *args, **options)[::-2] or [x]
        return module.concat([part.reshape(part.size) for part in parts])

    return run


def moving(d):
    shape = d.shape(1)
    count = d.integer(1, len(shape))
    return call(d.floats(shape), d.order(len(shape))[:count], d.order(len(shape))[:count])


def swapping(d):
    x, axis = along_an_axis(d)
    return call(x, axis, d.axis(x.ndim))


def flipping(d):
    shape = d.shape()
    return call(d.floats(shape), d.axes(len(shape)))


def rolling(d):
    shape = d.shape(1)
    axis = d.choice(d.axis(len(shape)), d.order(len(shape)), None)
    several = tuple(d.integer(-9, 9) for _ in shape) if isinstance(axis, tuple) else 3
    return call(d.floats(shape), d.choice(several, -1, 0), axis)


def padding(d):
    shape = d.shape(1, 3)
    widths = d.choice([(d.integer(0, 4), d.integer(0, 2)) for _ in shape], (2, 1), 1)
    mode = d.choice("constant", "edge", "reflect", "symmetric", "wrap")
    if mode == "constant" or 0 in shape:
        return call(d.floats(shape), widths, constant_values=d.choice(0, -1.5))
    return call(d.floats(shape), widths, mode)


def repeating(d):
    shape = d.shape(1, 3)
    axis = d.maybe(d.axis(len(shape)))
    length = math.prod(shape) if axis is None else shape[axis]
    return call(d.floats(shape), d.choice(3, 0, d.rng.integers(0, 3, length).tolist() or 1), axis)


def triangular(d):
    return call(d.floats(d.shape(2)), d.choice(0, 1, -2, 100))


def summing(d):
    lengths = dict(zip("bijk", d.shape(4, 4), strict=True))
    equation = d.choice(
        *("bij,bjk->bik", "ij,kj", "bi,ij,jk->kb", "bij,k->ki", "...j,jk->k...", "iji->j"),
        *("ij,ij->", "bij->jb", "...i,...i", "b,b,b->b"),
    )
    operands = []
    for term in equation.partition("->")[0].split(","):
        batch = d.broadcastable((2, lengths["b"])) if "." in term else ()
        operands.append(d.floats((*batch, *(lengths[at] for at in term.strip("."))), finite=True))
    return call(equation, *operands)


def assigning(d):
    shape = d.shape(2, 3)
    picks = d.indices((5,) if shape[0] else (0,), -shape[0], max(shape[0], 1)).tolist()
    mask = d.mask(shape[:2])
    key = d.choice((picks,), np.s_[..., ::-2], (picks, None, slice(1)), (mask,), np.s_[None, 1:])
    values = d.floats(d.broadcastable(np.zeros(shape)[key].shape))
    return call(d.floats(shape), d.choice(values, values, 0.5), key=key)


def assigned(x, values, key):
    result = x.astype(np.result_type(x, values))
    result[key] = values
    return result


def added(x, values, key):
    result = x.astype(np.result_type(x, values))
    np.add.at(result, key, values)
    return result


def at(method):
    def run(x, values, key):
        return getattr(dx.Tensor.at.fget(x)[key], method)(values)

    run.__name__ = f"at.{method}"
    return run


RECORDS = [
    Op(dx.prod, np.prod, multiplying, 1, product_scale, terms=64),
    Op(
        dx.cumulative_sum,
        lambda x, axis, **options: np.cumulative_sum(x, axis=axis, **options),
        lambda d: call(*along_an_axis(d), include_initial=d.flag()),
        SUM_ULPS,
        lambda result, x, axis, **options: np.cumulative_sum(abs(x), axis=axis, **options),
    ),
    Op(dx.argsort, order, sorting, differentiable=False),
    Op(dx.sort, sort, sorting, kinked=True),
    Op(dx.top_k, top_k, ranking, kinked=True, run=lambda *a, **k: dx.top_k(*a, **k).values),
    Op(dx.split, some_parts(np.split, np), splitting, run=some_parts(dx.split, dx)),
    Op(
        dx.unstack,
        some_parts(lambda x, axis: np.unstack(x, axis=axis), np),
        lambda d: call(*along_an_axis(d)),
        run=some_parts(dx.unstack, dx),
    ),
    Op(dx.moveaxis, np.moveaxis, moving),
    Op(dx.swapaxes, np.swapaxes, swapping),
    Op(dx.flip, np.flip, flipping),
    Op(dx.roll, np.roll, rolling),
    Op(dx.pad, np.pad, padding),
    Op(dx.repeat, np.repeat, repeating),
    Op(dx.tile, np.tile, lambda d: call(d.floats(d.shape(most=3)), d.choice(2, (2, 1, 3), (0, 2)))),
    Op(dx.tril, np.tril, triangular),
    Op(dx.triu, np.triu, triangular),
    Op(dx.outer, np.outer, lambda d: call(d.floats(d.shape(1, 1)), d.floats((d.choice(3, 17),)))),
    Op(dx.einsum, np.einsum, summing, SUM_ULPS, magnitudes(np.einsum)),
    Op(at("set"), assigned, assigning),
    Op(at("add"), added, assigning, SUM_ULPS, magnitudes(added)),
]
