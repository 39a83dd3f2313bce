"""Comparisons, masks and bits."""

from __future__ import annotations

from functools import partial
from typing import Any

import dfdx_py as dx
from dfdx_py.interop.aten.registry import Translation, aten, here, like, promoting, table
from dfdx_py.tensor import Tensor

_PLACES = [*(2**bit for bit in range(63)), -(2**63)]
"""What each bit of an i64 is worth."""


def _mask(x: Any) -> Any:
    return bool(x) if not isinstance(x, Tensor) else x if x.dtype is dx.bool else x != 0


def _bitwise(logical: Translation) -> Translation:
    def on_integers(x: Tensor, y: Any) -> Tensor:
        places = dx.array(_PLACES, device=x.device)

        def bits(z: Tensor) -> Tensor:
            z = z.to(dx.i64)[..., None]
            return dx.concat([z // places[:-1] % 2 == 1, z < 0], -1)

        both = logical(bits(x), bits(y if isinstance(y, Tensor) else dx.full_like(x, y)))
        return dx.where(both, places, 0).sum(-1).to(x.dtype)

    promoted = promoting(on_integers)

    def run(x: Any, y: Any) -> Any:
        if all(type(z) is bool or getattr(z, "dtype", None) is dx.bool for z in (x, y)):
            return logical(x, y)
        return promoted(x, y) if isinstance(x, Tensor) else promoted(y, x)

    return run


@aten("bitwise_not")
def _inverted(x: Tensor) -> Tensor:
    return ~x if x.dtype is dx.bool else (255 if x.dtype is dx.u8 else -1) - x


def _shifted(x: Tensor, bits: int, by: Translation) -> Any:
    """In steps whose factor the dtype holds. A shift by its width or more leaves only the sign."""
    x = x.to(dx.i64) if x.dtype is dx.bool else x
    width = 8 * x.dtype.itemsize
    bits = bits if 0 <= bits < width else width
    while bits > width - 2:
        x, bits = by(x, 4), bits - 2
    return by(x, 2**bits)


_greater = promoting(dx.greater)

table(
    {
        "eq": promoting(dx.equal),
        "ne not_equal": promoting(dx.not_equal),
        "lt less": promoting(dx.less),
        "le less_equal": promoting(dx.less_equal),
        "gt greater": _greater,
        "ge greater_equal": promoting(dx.greater_equal),
        "isnan": dx.isnan,
        "isinf": dx.isinf,
        "isfinite": dx.isfinite,
        "isposinf": lambda x: dx.isinf(x) & _greater(x, 0),
        "isneginf": lambda x: dx.isinf(x) & ~_greater(x, 0),
        "logical_and": lambda x, y: _mask(x) & _mask(y),
        "logical_or": lambda x, y: _mask(x) | _mask(y),
        "logical_xor": lambda x, y: _mask(x) ^ _mask(y),
        "logical_not": lambda x: ~_mask(x),
        "bitwise_and __and__": _bitwise(dx.logical_and),
        "bitwise_or __or__": _bitwise(dx.logical_or),
        "bitwise_xor __xor__": _bitwise(dx.logical_xor),
        "__lshift__.Scalar bitwise_left_shift.Tensor_Scalar": partial(_shifted, by=dx.multiply),
        "__rshift__.Scalar bitwise_right_shift.Tensor_Scalar": partial(
            _shifted, by=dx.floor_divide
        ),
    }
)


@aten("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def _where(condition: Tensor, x: Any, y: Any) -> Any:
    if not (isinstance(x, Tensor) or isinstance(y, Tensor)):
        dtype = here.dtype if float in (type(x), type(y)) else dx.array([x, y]).dtype
        x = dx.full((), x, dtype=dtype, device=condition.device)
    return promoting(lambda a, b: dx.where(condition, a, b), "where")(x, y)


@aten("masked_fill")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    return dx.where(mask, like(x, value), x)
