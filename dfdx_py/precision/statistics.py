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

    def squared(error: Expr) -> Expr:
        return m.where(counts, m.where(m.isnan(error), math.inf, error * error), 0)

    return (
        size,
        m.where(size > 0, size, math.inf),
        size * size,
        squared(own - exact),
        squared(whole - exact),
        m.where(size < smallest_normal, squared(rounded - size), 0),
        rounded > largest,
        (size > 0) & m.equal(rounded, 0),
        (rounded > 0) & m.equal(own, 0),
    )


_REDUCERS: tuple[Reducer, ...] = ("max", "min", "sum", "sum", "sum", "sum", "sum", "sum", "sum")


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
    overflowed, flushed, cancelled = map(int, rest[3:])
    errors = own_error, total_error, underflow
    return Survey(
        exact.size, max(largest, 0), smallest, squares, *errors, overflowed, flushed, cancelled
    )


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
