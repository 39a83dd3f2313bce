"""Gathers and scatters, and the writes that stand in for mutation."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

import dfdx_py as dx
from dfdx_py.errors import ArgumentError
from dfdx_py.interop.aten.registry import (
    TRANSLATIONS,
    Translation,
    adapt,
    aten,
    like,
    observable,
    scalars_too,
    table,
)
from dfdx_py.interop.aten.shapes import along, broadcast, slicing
from dfdx_py.precision.casting import current_caster
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.dispatch import record
from dfdx_py.tensor.primitives import cast
from dfdx_py.tensor.variable import Variable


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    """PyTorch takes u8 for a mask."""
    return tuple(slice(None) if x is None else x != 0 if x.dtype is dx.u8 else x for x in indices)


def _line(x: Any) -> Any:
    """PyTorch takes a scalar for a vector of one element, as an index and as what is indexed."""
    return x.reshape(1) if isinstance(x, Tensor) and not x.ndim else x


def _updating(function: Translation) -> Translation:
    """For an op that gives x with other values where an index points along an axis."""

    @functools.wraps(function)
    def run(x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Any:
        if not index.size:
            return x
        result = function(_line(x), dim, _line(index), _line(source), *args, **kwargs)
        return result if x.ndim else result.reshape(())

    return run


def added(x: Tensor, key: Any, values: Tensor) -> Tensor:
    if x.dtype is dx.bool:
        return x.to(dx.i64).at[key].add(values.to(dx.i64)) != 0
    return x.at[key].add(values)


def _corner(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x[tuple(map(slice, shape))]


def _scattered(dim: int, index: Tensor) -> tuple[Any, ...]:
    """The key of the elements that `index` names along an axis."""
    key: list[Any] = list(np.indices(index.shape, sparse=True))
    key[dim] = index
    return tuple(key)


@aten("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:  # Then it need not have x's axes.
        return x.reshape(x.size)[:0].reshape(index.shape)
    x, picks = _line(x), _line(index)
    shape = list(picks.shape)
    shape[dim] = x.shape[dim]
    result = dx.take_along_axis(_corner(x, tuple(shape)), picks, dim)
    return result if index.ndim else result.reshape(())


@aten("index_put", "_unsafe_index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Any:
    if len(indices) == 1 and indices[0].dtype is dx.bool and not (values.ndim or accumulate):
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return dx.where(mask, like(x, values), x)
    key, values = _key(indices), like(x, values)
    return added(x, key, values) if accumulate else x.at[key].set(values)


@aten("scatter.src", "scatter.value")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    values = _corner(source, index.shape) if isinstance(source, Tensor) else like(x, source)
    return x.at[_scattered(dim, index)].set(values)


@aten("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return added(x, _scattered(dim, index), _corner(source, index.shape))


@aten("scatter_reduce")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean"):
        raise ArgumentError(f"reduce={reduce!r} is not translated; 'sum' and 'mean' are.")
    key = _scattered(dim, index)
    total = _scatter_add(x if include_self else x.at[key].set(like(x, 0)), dim, index, source)
    if reduce == "sum":
        return total
    counts = dx.full(x.shape, int(include_self), device=x.device).at[key].add(1).clip(1)
    return like(x, TRANSLATIONS["aten.div"](total, counts, None if x.dtype.is_float else "floor"))


@aten("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    scaled = source if alpha == 1 else TRANSLATIONS["aten.mul"](source, like(x, alpha))
    return added(x, along(x, dim, index), scaled)


@aten("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = broadcast(x, mask)
    return x.at[mask].set(source.reshape(source.size)[: int(mask.sum())])


@aten("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    places = np.moveaxis(np.indices(x.shape, np.int64), 0, -1)
    return dx.array(places, device=x.device)[x if x.dtype is dx.bool else x != 0]


@aten("one_hot")
def _one_hot(x: Tensor, classes: int) -> Tensor:
    return dx.one_hot(x, int(x.max()) + 1 if classes < 0 else classes, dtype=dx.i64)


@aten("searchsorted.Tensor")
def _searchsorted(
    edges: Tensor, x: Tensor, *, out_int32: bool = False, right: bool = False, side: str = "left"
) -> Any:
    """A binary search, in which NaN is before no edge and so ends up after them all."""
    is_before = TRANSLATIONS["aten.lt" if right or side == "right" else "aten.le"]
    values, count = x if edges.ndim > 1 else x.reshape(x.size), edges.shape[-1]
    low = dx.zeros(values.shape, dtype=dx.i64, device=x.device)
    high = low + count
    for _ in range(count.bit_length()):
        middle = (low + high) // 2
        edge = dx.take_along_axis(edges, middle.clip(None, count - 1))
        goes_down = is_before(values, edge) | (low == high)
        low, high = dx.where(goes_down, low, middle + 1), dx.where(goes_down, middle, high)
    return low.reshape(x.shape).to(dx.i32 if out_int32 else dx.i64)


@aten("copy", "fill")
def _overwritten(x: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return dx.full_like(x, like(x, value))
    return dx.broadcast_to(like(x, value), x.shape)


table(
    {
        "index _unsafe_index": lambda x, indices: x[_key(indices)],
        "index_select": scalars_too(lambda x, dim, index: dx.take(x, _line(index), dim)),
        "bucketize.Tensor": lambda x, edges, **options: _searchsorted(edges, x, **options),
        "take": dx.take,
        "take_along_dim": lambda x, index, dim: (
            dx.take(x, index.reshape(index.size))
            if dim is None
            else dx.take_along_axis(x, index, dim)
        ),
        "masked_select": lambda x, mask: operator.getitem(*broadcast(x, mask)),
        "index_copy index_fill": lambda x, dim, at, new: x.at[along(x, dim, at)].set(like(x, new)),
        "select_scatter": lambda x, new, dim, index: x.at[along(x, dim, index)].set(like(x, new)),
        "slice_scatter": lambda x, new, *where: x.at[slicing(x, *where)].set(like(x, new)),
        "where.default nonzero_numpy": lambda x: dx.unstack(_nonzero(_line(x)), 1),
        "zero": dx.zeros_like,
    }
)
adapt(_updating, "scatter.src scatter.value scatter_add scatter_reduce")
adapt(_updating, "index_add index_copy index_fill")


def _assign(variable: Variable, value: Tensor) -> None:
    value = value.detach()
    # A caster converts a float itself, and a report needs to see it unrounded.
    is_cast = value.dtype.is_float and variable.dtype.is_float and current_caster()
    variable.assign(value if is_cast else cast(value, variable.dtype))


def _snapshot(variable: Variable) -> Tensor:
    """Its present value, with its gradient, which a later `assign` leaves alone."""
    result: Tensor = Tensor(variable._array, variable._device)
    result._node = variable._node
    return result


def _with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    """What a write that autograd does not see leaves: the new value, in the old one's graph."""
    return record("copy", new._device, new._array, (old, lambda grad: grad))


TRANSLATIONS.update(
    {
        "write.assign": _assign,
        "write.snapshot": _snapshot,
        "write.unseen": observable("copy", _with_gradient_of),
        "write.positions": lambda x: dx.arange(x.size, device=x.device).reshape(x.shape),
        "write.at": lambda x, at, new: x.reshape(-1).at[at].set(new).reshape(x.shape),
        "write.like": like,
    }
)
