"""Ops whose weight, other operands and result differ in dtype, without whole converted copies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from dfdx_py.dtypes import Float
from dfdx_py.kernels.array import dense
from dfdx_py.kernels.composed import basics
from dfdx_py.nn import functional as F
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.dispatch import Call
from dfdx_py.tensor.graph import modes
from dfdx_py.tensor.primitives import cast

_LINEAR, _EMBEDDING = inspect.unwrap(F.linear), inspect.unwrap(F.embedding)
_BLOCK = 1 << 21
"""The elements of a weight that are widened at a time."""


def with_wide_result(op: Callable[..., Any], dtype: type[Float]) -> Callable[..., Any] | None:
    """A version of the op that takes halves and leaves its accumulator as the result."""
    return None


def with_narrow_weight(call: Call, dtype: type[Float]) -> Callable[[], Tensor] | None:
    """The call in `dtype`, if it has a large weight that is stored narrower."""
    if call.run not in (_LINEAR, _EMBEDDING) or call.kwargs or len(call.args) < 2:
        return None
    x, weight, *rest = call.args
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and weight.ndim == 2):
        return None
    stored = weight._array.dtype
    if not stored.is_float or stored.itemsize >= dtype.itemsize or weight.size <= _BLOCK:
        return None
    if modes.recording and any(isinstance(each, Tensor) and each.is_traced for each in call.args):
        return None
    weight = weight.detach()
    if call.run is _EMBEDDING:
        return lambda: cast(_EMBEDDING(x, weight, *rest), dtype)
    bias = rest[0] if rest else None
    if bias is not None and getattr(bias, "shape", None) != weight.shape[:1]:
        return None
    if not x.dtype.is_float or x.shape[-1:] != weight.shape[1:]:
        return None
    return functools.partial(_linear_in_blocks, cast(x, dtype), weight, bias)


def _linear_in_blocks(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    device, (features, depth) = x._device, weight.shape
    result = device.empty(dense((*x.shape[:-1], features), x.dtype))
    step = max(_BLOCK // depth, 1)
    for start in range(0, features, step):
        block = slice(start, start + step)
        offsets = None if bias is None else cast(bias.detach()[block], x.dtype)
        part = _LINEAR(x, cast(weight[block], x.dtype), offsets)
        columns = [*map(range, x.shape[:-1]), range(features)[block]]
        basics.write(device, part._array, result.select(columns))
    return Tensor(result, device)
