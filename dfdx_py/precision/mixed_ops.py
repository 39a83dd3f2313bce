"""Ops whose weight, other operands and result differ in dtype, without whole converted copies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from dfdx_py.dtypes import Float
from dfdx_py.nn import Parameter
from dfdx_py.nn import functional as F
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.dispatch import Call
from dfdx_py.tensor.graph import modes
from dfdx_py.tensor.ops.convolution import wide_conv
from dfdx_py.tensor.ops.matmul import matmul, unchecked_linear, wide_linear, wide_matmul
from dfdx_py.tensor.primitives import cast, permute

_LINEAR, _EMBEDDING = inspect.unwrap(F.linear), inspect.unwrap(F.embedding)
_MATMUL = inspect.unwrap(matmul)
_TRANSPOSES = frozenset({"matrix_transpose", "permute_dims"})
_WIDE: dict[Callable[..., Any], Callable[..., Tensor]] = {
    _LINEAR: wide_linear,
    _MATMUL: wide_matmul,
    inspect.unwrap(F.conv1d): functools.partial(wide_conv, 1),
    inspect.unwrap(F.conv2d): functools.partial(wide_conv, 2),
}


def with_wide_result(op: Callable[..., Any]) -> Callable[..., Tensor] | None:
    """A version of the op that takes halves and leaves its accumulator as the result."""
    return _WIDE.get(op)


def with_narrow_weight(call: Call, dtype: type[Float]) -> Callable[[], Tensor] | None:
    """The call in `dtype`, if it has a weight that is stored otherwise and need not be copied."""
    if call.name in _TRANSPOSES and call.args and isinstance(call.args[0], Parameter):
        # As in `linear(x, weight.T)`. The view stays narrow, and the op that takes it widens it.
        is_narrower = call.args[0].dtype.itemsize < dtype.itemsize
        return functools.partial(call.run, *call.args, **call.kwargs) if is_narrower else None
    if call.run not in (_LINEAR, _MATMUL, _EMBEDDING) or call.kwargs or len(call.args) < 2:
        return None
    x, weight, *rest = call.args
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return None
    stored = weight._array.layout.dtype
    if stored is dtype or not stored.is_float:
        return None
    is_narrower = stored.itemsize < dtype.itemsize
    if call.run is _EMBEDDING:
        # A gradient is summed in the table's dtype.
        if is_narrower and modes.recording and weight.is_traced:
            return None
        return lambda: cast(_EMBEDDING(x, weight, *rest), dtype)
    bias = rest[0] if rest else None
    if not is_narrower or len(rest) > 1:
        return None
    for each in (x,) if bias is None else (x, bias):
        if not (isinstance(each, Tensor) and each.dtype.is_float) or each.device != weight.device:
            return None  # The op itself says what is wrong.
    if call.run is _MATMUL:
        if rest or weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
            return None
        weight = permute(weight, (1, 0))
    if bias is not None and bias.dtype is not stored:
        bias = cast(bias, dtype)
    return lambda: unchecked_linear(cast(x, dtype), weight, bias, wide=True)
