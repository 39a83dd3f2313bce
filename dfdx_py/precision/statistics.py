"""One pass over a reference tensor and its narrow counterparts, so that none need be kept."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from dfdx_py.dtypes import f64
from dfdx_py.kernels.formulas import Expr, Formula, Reducer
from dfdx_py.kernels.formulas import expression as m
from dfdx_py.precision.formats import Format, nearest
from dfdx_py.tensor import Tensor

# Beyond this a value is a mask's stand-in for infinity, such as -f64.max.
LARGEST_NUMBER = 1e150


@Formula
def _terms(
    exact: Expr, own: Expr, whole: Expr, eps: Expr, smallest_normal: Expr, largest: Expr
) -> tuple[Expr, ...]:
    counts = abs(exact) < LARGEST_NUMBER
    size = m.where(counts, abs(exact), 0)
    rounded = nearest(size, eps, smallest_normal, largest)

    is_limit = ~counts & (abs(exact) < math.inf)

    def squared(error: Expr) -> Expr:
        # Any finite value may stand for a mask's limit, but an infinity may not.
        of_mask = m.where(is_limit & ~(abs(error) < math.inf), math.inf, 0)
        return m.where(counts, m.where(m.isnan(error), math.inf, error * error), of_mask)

    return (
        size,
        m.where(size > 0, size, math.inf),
        size * size,
        squared(own - m.where(counts, exact, 0)),
        squared(whole - m.where(counts, exact, 0)),
        m.where(size < smallest_normal, squared(rounded - size), 0),
        rounded > largest,
        (size > 0) & m.equal(rounded, 0),
        (rounded > 0) & m.equal(own, 0),
        is_limit,
    )


_REDUCERS: tuple[Reducer, ...] = ("max", "min", *("sum",) * 8)


class Survey(NamedTuple):
    """The magnitudes of a reference tensor, and relative L2 errors against it."""

    size: int
    largest: float
    smallest: float
    """Of those that are not 0."""
    squares: float
    own_error: float
    total_error: float
    underflow_error: float
    """From rounding the values that lie below the format's normal range."""
    overflowed: int
    flushed: int
    cancelled: int
    """Values that the format can hold, but that came out as 0."""
    limits: int
    """Masked values: the reference's largest finite number, which stands for the format's."""

    @property
    def typical(self) -> float:
        return math.sqrt(self.squares / max(self.size, 1))


def survey(
    format: Format, exact: Tensor, own: Tensor | None = None, whole: Tensor | None = None
) -> Survey:
    """`own` was computed narrow within one module, and `whole` from the model's input on."""
    own = format.stored(exact) if own is None else own
    arrays, device = (
        (x._array for x in (exact, own, own if whole is None else whole)),
        exact._device,
    )
    dtypes, axes = (f64,) * len(_REDUCERS), tuple(range(exact.ndim))
    found = device.reduce(_terms, (*arrays, *format.limits), f64, dtypes, _REDUCERS, axes)
    largest, smallest, squares, *rest = (device.to_numpy(each).item() for each in found)
    # Against a reference of zeros, any error at all is the whole of the value.
    own_error, total_error, underflow = (
        math.sqrt(error / squares) if squares else error if math.isinf(error) else float(error > 0)
        for error in rest[:3]
    )
    overflowed, flushed, cancelled, limits = map(int, rest[3:])
    errors, counts = (own_error, total_error, underflow), (overflowed, flushed, cancelled, limits)
    return Survey(exact.size, max(largest, 0), smallest, squares, *errors, *counts)


def error_of(format: Format, exact: Tensor, found: Tensor) -> float:
    """The relative L2 error. For integers and masks, the root of the share that differs."""
    if found.shape != exact.shape:
        return math.sqrt(abs(found.size - exact.size) / max(exact.size, found.size, 1))
    if exact.dtype.is_float:
        return survey(format, exact, found).own_error
    return math.sqrt(int((found != exact).sum()) / max(exact.size, 1))


@dataclass
class Range:
    """The magnitudes of many tensors together."""

    size: int = 0
    largest: float = 0
    smallest: float = math.inf
    squares: float = 0
    overflowed: int = 0
    flushed: int = 0

    def include(self, found: Survey) -> None:
        self.size += found.size
        self.largest = max(self.largest, found.largest)
        self.smallest = min(self.smallest, found.smallest)
        self.squares += found.squares
        self.overflowed += found.overflowed
        self.flushed += found.flushed

    def share(self, count: float) -> float:
        return count / max(self.size, 1)
