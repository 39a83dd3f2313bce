"""Reductions in numpy."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dfdx_py.dtypes import DType, i64
from dfdx_py.kernels.array import Array, Operand, Shape
from dfdx_py.kernels.formulas import Formula, Reducer
from dfdx_py.kernels.loops import broadcast_shapes, reduced_shape
from dfdx_py.kernels.numpy.elementwise import evaluate
from dfdx_py.kernels.numpy.memory import Values, adopt, view, widened
from dfdx_py.kernels.traits import DTypes

_BLOCK = 2**17
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def first_extreme(values: Values, largest: bool, allowed: Values | None = None) -> Values:
    """Positions along the last axis, with NaN beyond either end and -0 below +0."""
    if values.dtype.kind != "f":
        return np.asarray(values.argmax(-1) if largest else values.argmin(-1))
    bits = values.view(f"i{values.itemsize}")
    limits = np.iinfo(bits.dtype)
    ranks = np.where(bits < 0, bits ^ limits.max, bits)
    ranks = np.where(np.isnan(values), limits.max, ranks if largest else ~ranks)
    if allowed is not None:
        ranks = np.where(allowed, ranks, limits.min)
    return np.asarray(ranks.argmax(-1))


def pick(values: Values, positions: Values) -> Values:
    return np.take_along_axis(values, positions[..., None], -1)[..., 0]


def sum_last_axis(values: Values) -> Values:
    # numpy sums pairwise only along a contiguous axis.
    return np.asarray(np.ascontiguousarray(values).sum(-1, dtype=values.dtype))


def _reduce_rows(rows: Values, reducer: Reducer) -> Values:
    if reducer == "sum":
        return sum_last_axis(rows)
    if rows.shape[1]:
        return pick(rows, first_extreme(rows, reducer == "max"))
    if rows.dtype.kind == "f":
        return np.full(len(rows), -np.inf if reducer == "max" else np.inf, rows.dtype)
    limits = np.iinfo(rows.dtype)
    return np.full(len(rows), limits.min if reducer == "max" else limits.max, rows.dtype)


@np.errstate(all="ignore")
def reduce(
    formula: Formula,
    operands: Sequence[Operand],
    compute: type[DType],
    dtypes: DTypes,
    reducers: tuple[Reducer, ...],
    axes: Shape,
) -> Sequence[Array]:
    shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Array)))
    if not compute.is_float and math.prod(shape) > _BLOCK:
        return _reduce_in_blocks(formula, operands, compute, dtypes, reducers, axes)
    kept_shape = reduced_shape(shape, axes)
    order = [axis for axis in range(len(shape)) if axis not in axes] + list(axes)
    as_rows = (math.prod(kept_shape), math.prod(shape[axis] for axis in axes))
    results = []
    terms = evaluate(formula, operands, compute)
    for values, reducer, dtype in zip(terms, reducers, dtypes, strict=True):
        rows = np.broadcast_to(values, shape).transpose(order).reshape(as_rows)
        results.append(adopt(_reduce_rows(rows, reducer).reshape(kept_shape), dtype))
    return results


def _reduce_in_blocks(
    formula: Formula,
    operands: Sequence[Operand],
    compute: type[DType],
    dtypes: DTypes,
    reducers: tuple[Reducer, ...],
    axes: Shape,
) -> Sequence[Array]:
    """For integers, where order does not matter. Only one block at a time is widened or copied."""
    shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Array)))
    operands = [x.broadcast_to(shape) if isinstance(x, Array) else x for x in operands]
    limits = np.iinfo(compute.numpy)
    starts = {"sum": 0, "max": limits.min, "min": limits.max}
    totals = [np.full(reduced_shape(shape, axes), starts[r], compute.numpy) for r in reducers]
    for ranges in _blocks(shape):
        part = [x.select(ranges) if isinstance(x, Array) else x for x in operands]
        results = reduce(formula, part, compute, (compute,) * len(dtypes), reducers, axes)
        place = tuple(
            slice(None) if at in axes else slice(r.start, r.stop) for at, r in enumerate(ranges)
        )
        for total, result, reducer in zip(totals, results, reducers, strict=True):
            _COMBINE[reducer](total[place], view(result), out=total[place])
    return [adopt(total, dtype) for total, dtype in zip(totals, dtypes, strict=True)]


def _blocks(shape: Shape) -> Iterator[tuple[range, ...]]:
    pieces, room = [], _BLOCK
    for length in reversed(shape):
        step = min(length, room)
        pieces.append([range(length)[start : start + step] for start in range(0, length, step)])
        room //= step
    return itertools.product(*reversed(pieces))


def arg_extreme(x: Array, axis: int, largest: bool) -> Array:
    positions = first_extreme(np.moveaxis(widened(x), axis, -1), largest)
    return adopt(np.expand_dims(positions, axis), i64)
