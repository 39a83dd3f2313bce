"""Unchecked convolution. It and its two adjoints are one another's gradients, to any order."""

from __future__ import annotations

from dfdx_py.kernels.formulas import elementwise
from dfdx_py.kernels.window import Window
from dfdx_py.tensor.core import Tensor
from dfdx_py.tensor.dispatch import record
from dfdx_py.tensor.primitives import cast, reshape, sum_to, widen


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, wide: bool = False
) -> Tensor:
    """If it is `wide`, the result has the compute type, and so has the gradient that arrives."""
    offsets = None if bias is None else bias._array
    kernel = x._device.wide_conv2d if wide else x._device.conv2d
    return record(
        "conv2d",
        x._device,
        kernel(x._array, weight._array, offsets, window, groups),
        (x, lambda grad: convolve_transposed(grad, cast(weight, grad.dtype), None, window, groups)),
        (weight, lambda grad: _weight_grad(grad, cast(x, grad.dtype), window, groups)),
        (bias, _bias_grad),
    )


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    """The adjoint of `convolve` in its input, plus a bias."""
    device = x._device
    if bias is None:
        array = device.conv2d_input_grad(x._array, weight._array, window, groups)
    else:
        # The kernel takes no bias, so its sums must stay wide until that is added.
        sums = device.conv2d_input_grad(widen(x)._array, widen(weight)._array, window, groups)
        offsets = reshape(bias, (bias.size, 1, 1))._array
        (array,) = device.map(elementwise.add, (sums, offsets), sums.dtype, (x.dtype,))
    return record(
        "conv2d",
        device,
        array,
        (x, lambda grad: convolve(grad, weight, None, window, groups)),
        (weight, lambda grad: _weight_grad(x, grad, window, groups)),
        (bias, _bias_grad),
    )


def _weight_grad(upstream: Tensor, x: Tensor, window: Window, groups: int) -> Tensor:
    return record(
        "conv2d",
        upstream._device,
        upstream._device.conv2d_weight_grad(upstream._array, x._array, window, groups),
        (upstream, lambda grad: convolve(x, grad, None, window, groups)),
        (x, lambda grad: convolve_transposed(upstream, grad, None, window, groups)),
    )


def _bias_grad(upstream: Tensor) -> Tensor:
    channels = upstream.shape[1]
    return reshape(sum_to(upstream, (channels, 1, 1)), (channels,))
