"""What one run of the reference shows of a model: its ranges, its work and what it writes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from dfdx_py.dtypes import f64
from dfdx_py.kernels.formulas import Formula
from dfdx_py.kernels.formulas import expression as m
from dfdx_py.precision.casting import Caster
from dfdx_py.precision.choices import Extent
from dfdx_py.precision.formats import MOVES, PRODUCTS
from dfdx_py.precision.statistics import LARGEST_NUMBER
from dfdx_py.tensor import Tensor, nesting
from dfdx_py.tensor.dispatch import Call
from dfdx_py.tensor.variable import Variable

_size = Formula(lambda x: m.where(abs(x) < LARGEST_NUMBER, abs(x), 0))


def largest(tensors: Iterable[Tensor]) -> float:
    """The largest magnitude, leaving out the infinities and limits that masks use."""
    found = 0.0
    for x in tensors:
        if x.size:
            axes, device = tuple(range(x.ndim)), x._device
            (peak,) = device.reduce(_size, (x._array,), f64, (f64,), ("max",), axes)
            found = max(found, device.to_numpy(peak).item())
    return found


def _multiplications(op: str, operands: list[Tensor], result: Tensor) -> int:
    """Those of one of the `PRODUCTS`."""
    first, second = operands[0], operands[1] if len(operands) > 1 else operands[0]
    if op in ("linear", "matmul"):
        return result.size * math.prod(first.shape[-1:])
    if op.startswith("conv"):
        per_value = math.prod(second.shape[1:])
        return (first.size if "transpose" in op else result.size) * per_value
    if "attention" in op:
        return (first.size + result.size) * second.shape[-2]
    if op == "recur":
        return math.prod(first.shape[:-1]) * sum(x.size for x in operands[1:] if x.ndim == 2)
    # An einsum: this is exact for a product of two matrices.
    return math.isqrt(first.size * second.size * result.size)


class Usage:
    """By the path of the module whose own ops they are."""

    def __init__(self) -> None:
        self.extents: dict[str, Extent] = defaultdict(Extent)
        """Without the weights, whose values are known."""
        self.work: dict[str, int] = defaultdict(int)
        """The multiplications in products."""
        self.written: dict[int, str] = {}
        """By the id of a parameter or buffer, the module that assigns to it."""
        self.readers: dict[int, set[str]] = defaultdict(set)
        """Likewise the modules whose ops take it."""
        self.tables: set[tuple[int, ...]] = set()
        """The shapes of the embeddings."""

    def see(self, call: Call, caster: Caster) -> Any:
        path, result = caster.path or "", caster.run(call)
        operands, results = nesting.floats_in((call.args, call.kwargs)), nesting.floats_in(result)
        if call.name == "assigned" and results:
            self.written[id(call.args[0])] = path
        if call.name == "embedding" and operands:
            self.tables.add(operands[0].shape)
        if call.name in PRODUCTS and operands and results:
            self.work[path] += _multiplications(call.name, operands, results[0])
        values = [x for x in operands if not isinstance(x, Variable)]
        for x in operands:
            if isinstance(x, Variable):
                self.readers[id(x)].add(path)
        taken = largest(values)
        if values or call.name not in MOVES:
            given = taken if call.name in MOVES else largest(results)
            if operands or results:
                self.extents[path] = self.extents[path].including(Extent(taken, given))
        return result
