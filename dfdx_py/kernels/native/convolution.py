"""Convolution on the GEMM, which reads each window straight from a padded, channels-last image."""

from __future__ import annotations

from dfdx_py.dtypes import DType
from dfdx_py.kernels import contraction
from dfdx_py.kernels.array import CHANNELS_LAST, Array, Layout, Shape, dense
from dfdx_py.kernels.composed.basics import full, in_order, write
from dfdx_py.kernels.memo import memoize
from dfdx_py.kernels.native.buffers import empty
from dfdx_py.kernels.native.gemm import MOST_ROWS, Gemm, operand_type
from dfdx_py.kernels.traits import Device
from dfdx_py.kernels.window import Window

_OUTPUTS_LAST = (2, 3, 1, 0)
_INPUTS_LAST = (2, 3, 0, 1)
_FEWEST_PAIRED_CHANNELS = 8


def _framed(device: Device, images: Array, groups: int, before: Shape, lengths: Shape) -> Array:
    """`images` as the GEMM's A: a view `before` rows and columns into a field of zeros."""
    channels = images.shape[1] // groups
    # Pairs of terms repay only where they are found side by side, in runs of some length.
    has_pairs = channels % 2 == 0 and channels >= _FEWEST_PAIRED_CHANNELS
    operand = operand_type(images.dtype) if has_pairs else images.dtype.compute
    layout = dense((*images.shape[:2], *lengths), operand, CHANNELS_LAST)
    if images.layout is layout:
        return images
    field = empty(layout)
    planes = [range(length) for length in images.shape[:2]]
    rows, columns = (range(at, at + n) for at, n in zip(before, images.shape[2:], strict=True))
    height, width = lengths
    for border in (
        (range(rows.start), range(width)),
        (range(rows.stop, height), range(width)),
        (rows, range(columns.start)),
        (rows, range(columns.stop, width)),
    ):
        if all(border):
            write(device, 0, field.select((*planes, *border)))
    inside = write(device, images, field.select((*planes, rows, columns)))
    # The whole field's layout, because an axis of length 1 would lose its stride.
    return Array(field.buffer, inside.address, layout)


def _padded(device: Device, x: Array, window: Window, groups: int) -> Array:
    before = tuple(axis.padding for axis in window)
    return _framed(device, x, groups, before, tuple(axis.padded_length for axis in window))


@memoize(512)
def _plan_forward(
    x: Layout, weight: Layout, window: Window, groups: int, dtype: type[DType]
) -> tuple[Gemm, Layout]:
    result = dense((x.shape[0], weight.shape[0], *window.output_shape), dtype, CHANNELS_LAST)
    problem = contraction.conv2d(x, weight, result, window, groups)
    # In the weight's own order, which makes the depth one run.
    problem = problem._replace(depth=sorted(problem.depth, key=lambda axis: -axis.b))
    return Gemm(x.dtype, weight.dtype, problem, x.strides[2:], dtype), result


def conv2d(
    device: Device, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    return _forward(device, x, weight, bias, window, groups, x.dtype)


def wide_conv2d(
    device: Device, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    return _forward(device, x, weight, bias, window, groups, x.dtype.compute)


def _forward(
    device: Device,
    x: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    dtype: type[DType],
) -> Array:
    # A transposed weight packs faster, which repays the copy only if it is packed several times.
    pixels = x.shape[0] * window.rows.stops * window.columns.stops
    order = _OUTPUTS_LAST if pixels > 2 * MOST_ROWS or weight.shape[0] == groups else None
    x, weight = _padded(device, x, window, groups), in_order(device, weight, order)
    gemm, layout = _plan_forward(x.layout, weight.layout, window, groups, dtype)
    result = empty(layout)
    gemm(device, x, weight, result, bias and in_order(device, bias))
    return result


@memoize(512)
def _plan_weight_grad(x: Layout, grad: Layout, window: Window, groups: int) -> tuple[Gemm, Layout]:
    result = dense((grad.shape[1], x.shape[1] // groups, *window.shape), grad.dtype, _OUTPUTS_LAST)
    problem = contraction.conv2d_weight_grad(x, grad, result, window, groups)
    return Gemm(x.dtype, grad.dtype, problem, x.strides[2:]), result


def conv2d_weight_grad(device: Device, grad: Array, x: Array, window: Window, groups: int) -> Array:
    x, grad = _padded(device, x, window, groups), in_order(device, grad, CHANNELS_LAST)
    gemm, layout = _plan_weight_grad(x.layout, grad.layout, window, groups)
    result = empty(layout)
    gemm(device, x, grad, result)
    return result


@memoize(512)
def _frame_for_stops(window: Window) -> tuple[Shape, Shape]:
    """The padding before, and the total lengths, that hold every stop that a phase reads."""
    before, lengths = [], []
    for axis in window:
        phases = contraction.phases(axis)
        before.append(max([0, *(-min(phase.stops) for phase in phases)]))
        ends = (max(phase.stops) + len(phase.positions) for phase in phases)
        lengths.append(before[-1] + max([axis.stops, *ends]))
    return tuple(before), tuple(lengths)


@memoize(512)
def _plan_input_grad(
    grad: Layout, weight: Layout, window: Window, groups: int
) -> tuple[list[Gemm], Layout]:
    shape = (grad.shape[0], weight.shape[1] * groups, *window.input_shape)
    result = dense(shape, weight.dtype, CHANNELS_LAST)
    problems = contraction.conv2d_input_grad(grad, weight, result, window, groups)
    gemms = [Gemm(grad.dtype, weight.dtype, problem, grad.strides[2:]) for problem in problems]
    return gemms, result


def conv2d_input_grad(
    device: Device, grad: Array, weight: Array, window: Window, groups: int
) -> Array:
    grad = _framed(device, grad, groups, *_frame_for_stops(window))
    weight = in_order(device, weight, _INPUTS_LAST)
    gemms, layout = _plan_input_grad(grad.layout, weight.layout, window, groups)
    result = empty(layout) if contraction.phases_cover(window) else full(device, layout, 0)
    for gemm in gemms:
        gemm(device, grad, weight, result)
    return result
