"""Matmul on the GEMM."""

from collections.abc import Callable

from dfdx_py.dtypes import DType
from dfdx_py.kernels import contraction
from dfdx_py.kernels.array import Array, Layout, dense
from dfdx_py.kernels.composed import products
from dfdx_py.kernels.composed.basics import in_order
from dfdx_py.kernels.memo import memoize
from dfdx_py.kernels.native import gemv
from dfdx_py.kernels.native.buffers import empty
from dfdx_py.kernels.native.gemm import Gemm, operand_type
from dfdx_py.kernels.traits import Device

Product = Callable[[Device, Array, Array, Array, Array | None], None]


@memoize(1024)
def _gemm(a: Layout, b: Layout, c: Layout) -> Gemm:
    return Gemm(a.dtype, b.dtype, contraction.matmul(a, b, c), result=c.dtype)


def _is_scattered(b: Layout) -> bool:
    return 1 not in b.strides[-2:] and 1 not in b.shape[-2:]


def _after_copies(device: Device, a: Array, b: Array, c: Array, bias: Array | None) -> None:
    a = products.widened(device, a, operand_type(a.dtype))
    if _is_scattered(b.layout):
        b = in_order(device, b)
    _gemm(a.layout, b.layout, c.layout)(device, a, b, c, bias)


@memoize(1024)
def _plan(a: Layout, b: Layout, result: type[DType]) -> tuple[Product, Layout]:
    c = dense((*a.shape[:-1], b.shape[-1]), result)
    if launch := gemv.plan(a, b, result):
        return lambda _, a, b, c, bias: launch(a, b, c, bias.address if bias else 0), c
    if a.dtype is not operand_type(a.dtype) or _is_scattered(b):
        return _after_copies, c
    return _gemm(a, b, c).__call__, c


def matmul(device: Device, a: Array, b: Array, bias: Array | None = None) -> Array:
    return _product(device, a, b, bias, b.layout.dtype)


def _product(device: Device, a: Array, b: Array, bias: Array | None, result: type[DType]) -> Array:
    multiply, layout = _plan(a.layout, b.layout, result)
    c = empty(layout)
    multiply(device, a, b, c, bias and in_order(device, bias))
    return c


def wide_matmul(device: Device, a: Array, b: Array, bias: Array | None = None) -> Array:
    """B is widened as it is read, so an A in the compute type needs no copy of it."""
    wide, stored = a.dtype.compute, b.dtype
    if stored.compute is wide and a.dtype in (stored, wide) and (bias or b).dtype is stored:
        return _product(device, a, b, bias, wide)
    return products.wide_matmul(device, a, b, bias)
