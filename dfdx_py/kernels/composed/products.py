"""Products with a wide result, from a device's plain ones on widened operands."""

from dfdx_py.dtypes import DType
from dfdx_py.kernels.array import Array, dense
from dfdx_py.kernels.composed.basics import write
from dfdx_py.kernels.formulas.elementwise import identity
from dfdx_py.kernels.traits import Device
from dfdx_py.kernels.window import Window

_BLOCK = 1 << 21
"""The elements of a matrix that are widened at a time."""


def widened(device: Device, x: Array, dtype: type[DType]) -> Array:
    """`x` in `dtype`. The repeats that broadcasting added are not stored."""
    if x.dtype is dtype:
        return x
    lengths = tuple(n if step else min(n, 1) for n, step in zip(x.shape, x.strides, strict=True))
    (wide,) = device.map(identity, (x.view(lengths, x.strides),), dtype, (dtype,))
    return wide.broadcast_to(x.shape)


def wide_matmul(device: Device, a: Array, b: Array, bias: Array | None = None) -> Array:
    wide, (depth, columns) = a.dtype.compute, b.shape[-2:]
    a, bias = widened(device, a, wide), bias and widened(device, bias, wide)
    if depth * columns <= _BLOCK:
        return device.matmul(a, widened(device, b, wide), bias)
    result = device.empty(dense((*a.shape[:-1], columns), wide))
    step = max(_BLOCK // depth, 1)
    for start in range(0, columns, step):
        block = range(columns)[start : start + step]
        right = widened(device, b.select([*map(range, b.shape[:-1]), block]), wide)
        part = device.matmul(a, right, bias and bias.select([block]))
        write(device, part, result.select([*map(range, a.shape[:-1]), block]))
    return result


def wide_conv2d(
    device: Device, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    wide = x.dtype.compute
    x, weight = widened(device, x, wide), widened(device, weight, wide)
    return device.conv2d(x, weight, bias and widened(device, bias, wide), window, groups)
