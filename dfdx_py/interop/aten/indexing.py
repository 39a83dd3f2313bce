"""Gathers and scatters, and the writes that stand in for mutation."""

from __future__ import annotations

from typing import Any

import numpy as np

import dfdx_py as dx
from dfdx_py.errors import ArgumentError
from dfdx_py.interop.aten.registry import TRANSLATIONS, aten, like, observable, table
from dfdx_py.interop.aten.shapes import along, slicing
from dfdx_py.precision.casting import current_caster
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.dispatch import record
from dfdx_py.tensor.primitives import cast
from dfdx_py.tensor.variable import Variable


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _corner(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x[tuple(map(slice, shape))]


def _scattered(dim: int, index: Tensor) -> tuple[Any, ...]:
    """The key of the elements that `index` names along an axis."""
    key: list[Any] = list(np.indices(index.shape, sparse=True))
    key[dim] = index
    return tuple(key)


@aten("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    shape = list(index.shape)
    shape[dim] = x.shape[dim]
    return dx.take_along_axis(_corner(x, tuple(shape)), index, dim)


@aten("index_put", "_unsafe_index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Any:
    if len(indices) == 1 and indices[0].dtype is dx.bool and not (values.ndim or accumulate):
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return dx.where(mask, like(x, values), x)
    place = x.at[_key(indices)]
    return (place.add if accumulate else place.set)(like(x, values))


@aten("scatter.src", "scatter.value")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    values = _corner(source, index.shape) if isinstance(source, Tensor) else like(x, source)
    return x.at[_scattered(dim, index)].set(values)


@aten("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.at[_scattered(dim, index)].add(_corner(source, index.shape))


@aten("scatter_reduce")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "mean"):
        raise ArgumentError(f"reduce={reduce!r} is not translated; 'sum' and 'mean' are.")
    key = _scattered(dim, index)
    total = _scatter_add(x if include_self else x.at[key].set(0), dim, index, source)
    if reduce == "sum":
        return total
    counts = dx.full(x.shape, int(include_self), device=x.device).at[key].add(1).clip(1)
    return TRANSLATIONS["aten.div"](total, counts, None if x.dtype.is_float else "floor")


@aten("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return x.at[along(x, dim, index)].add(source if alpha == 1 else source * alpha)


@aten("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = dx.broadcast_to(mask, x.shape)
    return x.at[mask].set(source.reshape(-1)[: int(mask.sum())])


@aten("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    places = np.moveaxis(np.indices(x.shape, np.int64), 0, -1)
    return dx.array(places, device=x.device)[x if x.dtype is dx.bool else x != 0]


@aten("one_hot")
def _one_hot(x: Tensor, classes: int) -> Tensor:
    return dx.one_hot(x, int(x.max()) + 1 if classes < 0 else classes, dtype=dx.i64)


@aten("bucketize.Tensor")
def _bucketize(x: Tensor, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Any:
    passed = TRANSLATIONS["aten.ge" if right else "aten.gt"](x[..., None], edges)
    return passed.sum(-1).to(dx.i32 if out_int32 else dx.i64)


@aten("searchsorted.Tensor")
def _searchsorted(
    edges: Tensor, x: Tensor, *, out_int32: bool = False, right: bool = False, side: str = "left"
) -> Any:
    rows = edges[..., None, :] if edges.ndim > 1 else edges
    return _bucketize(x, rows, out_int32=out_int32, right=right or side == "right")


@aten("copy", "fill")
def _overwritten(x: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return dx.full_like(x, like(x, value))
    return dx.broadcast_to(like(x, value), x.shape)


table(
    {
        "index _unsafe_index": lambda x, indices: x[_key(indices)],
        "index_select": lambda x, dim, index: dx.take(x, index.reshape(-1), dim),
        "take": dx.take,
        "take_along_dim": lambda x, index, dim: (
            dx.take(x, index.reshape(-1)) if dim is None else dx.take_along_axis(x, index, dim)
        ),
        "masked_select": lambda x, mask: x[dx.broadcast_to(mask, x.shape)],
        "index_copy index_fill": lambda x, dim, at, new: x.at[along(x, dim, at)].set(like(x, new)),
        "select_scatter": lambda x, new, dim, index: x.at[along(x, dim, index)].set(new),
        "slice_scatter": lambda x, new, *where: x.at[slicing(x, *where)].set(new),
        "where.default nonzero_numpy": lambda x: dx.unstack(_nonzero(x), 1),
        "zero": dx.zeros_like,
    }
)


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
