"""The CPU, with generated code in place of the numpy kernels that matter for speed."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from dfdx_py.kernels.array import Array
from dfdx_py.kernels.composed import products
from dfdx_py.kernels.native import (
    buffers,
    convolution,
    elementwise,
    indexing,
    matmul,
    passes,
    pooling,
    random,
    reduction,
)
from dfdx_py.kernels.native.attention import plans as attention
from dfdx_py.kernels.native.host import host, threads
from dfdx_py.kernels.numpy.device import NumpyCpu
from dfdx_py.kernels.traits import Device

P = ParamSpec("P")
R = TypeVar("R")


def _has_code_for(args: tuple[object, ...]) -> bool:
    """There is none on a host without vectors, nor for an array with no elements."""
    for x in args:
        if type(x) is Array and not x.layout.size:
            return False
    return bool(host().vector_bits)


def _generated(
    kernel: Callable[Concatenate[Device, P], R], plain: Callable[P, R]
) -> Callable[Concatenate[Device, P], R]:
    """`kernel`, or else numpy's `plain`."""

    def run(device: Device, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return kernel(device, *args, **kwargs) if _has_code_for(args) else plain(*args, **kwargs)

    return run


def _fused(
    kernel: Callable[Concatenate[Device, P], R], composed: Callable[Concatenate[Device, P], R]
) -> Callable[Concatenate[Device, P], R]:
    """`kernel`, or else the one that is `composed` of others."""

    def run(device: Device, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (kernel if _has_code_for(args) else composed)(device, *args, **kwargs)

    return run


class Cpu(NumpyCpu):
    """The default device. Each kernel is compiled for this processor when it is first used."""

    name = "cpu"

    def describe(self) -> dict[str, str]:
        target = host()
        if not target.vector_bits:
            return {"numpy": f"all kernels, because {target.summary}"}
        found = {
            "processor": f"{target.summary} ({target.vector_bits} bits), threads: {threads()}",
            "generated code": "in f64, f32, bf16 and f16: elementwise ops, casts, reductions, "
            "matmul, convolution, pooling, batch norm, softmax, cross entropy, attention, "
            "random numbers and optimizer updates",
            "numpy": "index arrays, sorting, argmax and argmin, and arithmetic on integers "
            "and masks",
        }
        if target.has_bf16_dot:
            found["bf16 products"] = "on the dot instruction, or in f32 where values are tiny"
        return found

    empty = staticmethod(buffers.empty)
    from_numpy = staticmethod(buffers.from_numpy)
    map = elementwise.map
    mapper = elementwise.mapper
    run_passes = passes.run_passes
    map_into = staticmethod(elementwise.map_into)
    reduce = staticmethod(reduction.reduce)
    wide_matmul = _fused(matmul.wide_matmul, products.wide_matmul)
    matmul = _generated(matmul.matmul, NumpyCpu.matmul)
    gather = _generated(indexing.gather, NumpyCpu.gather)
    scatter_add = _generated(indexing.scatter_add, NumpyCpu.scatter_add)
    uniform = _generated(random.uniform, NumpyCpu.uniform)
    conv2d = _generated(convolution.conv2d, NumpyCpu.conv2d)
    wide_conv2d = _fused(convolution.wide_conv2d, products.wide_conv2d)
    conv2d_input_grad = _generated(convolution.conv2d_input_grad, NumpyCpu.conv2d_input_grad)
    conv2d_weight_grad = _generated(convolution.conv2d_weight_grad, NumpyCpu.conv2d_weight_grad)
    extreme_pool2d = _generated(pooling.extreme_pool2d, NumpyCpu.extreme_pool2d)
    extreme_pool2d_grad = _generated(pooling.extreme_pool2d_grad, NumpyCpu.extreme_pool2d_grad)
    avg_pool2d = _generated(pooling.avg_pool2d, NumpyCpu.avg_pool2d)
    avg_pool2d_grad = _generated(pooling.avg_pool2d_grad, NumpyCpu.avg_pool2d_grad)
    attention_grad = attention.attention_grad
    attention = attention.attention
