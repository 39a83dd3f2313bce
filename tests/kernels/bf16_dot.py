"""A pytest plugin that runs the GEMM's bf16 dot path on any host, on a model of VDPBF16PS.

    pytest -p tests.kernels.bf16_dot --dtype bf16 --device cpu -k "matmul or linear or conv"

The model follows Intel's manual: two FMAs that round to nearest even, the odd terms first, with
subnormal inputs taken as zero and subnormal results flushed.
"""

import ctypes
import functools

from dfdx_py.kernels.native import host
from dfdx_py.kernels.native.builder import Builder
from dfdx_py.kernels.native.values import Pointer, Type

INTRINSIC, SUMS = "llvm.x86.avx512bf16.dpbf16ps.512", Type("float", 16)
was_run = ctypes.c_int64()


def flushed(x):
    return x.k.select(abs(x) < 2.0**-126, (x.bits() & -(2**31)).as_float(), x)


@functools.cache
def model():
    k = Builder("vdpbf16ps", SUMS, SUMS, SUMS)
    total, *pairs = k.parameters
    for term in (lambda bits: bits & -0x10000), (lambda bits: bits << 16):
        left, right = (flushed(term(pair.bits()).as_float()) for pair in pairs)
        total = flushed(k.fma(left, right, flushed(total)))
    flag = Pointer(k.address(ctypes.addressof(was_run)), "i64")
    with k.when(flag[0].equals(0)):
        flag[0] = 1
    k.leave(total)
    return k.compile(SUMS)


def install():
    """Before the first kernel runs."""
    choose, call = host.choose, Builder.call

    def call_model(k, function, result, *args, **options):
        if isinstance(function, str) and function == INTRINSIC:
            function, args = model(), [arg.seen_as(*SUMS) for arg in args]
        return call(k, function, result, *args, **options)

    host.choose = lambda *machine: choose(*machine)._replace(
        vector_bits=512, registers=32, has_bf16_dot=True
    )
    host.host.cache_clear()
    Builder.call = call_model


def pytest_configure():
    install()
