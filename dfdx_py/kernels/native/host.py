"""What this machine offers the generated code: vector registers and threads."""

import os
import platform
from typing import NamedTuple

from dfdx_py.dtypes import DType
from dfdx_py.errors import DeviceError
from dfdx_py.kernels.memo import memoize
from dfdx_py.kernels.native.cores import allowance
from dfdx_py.kernels.native.interrupts import uninterrupted

MOST_THREADS = 256

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl")


class Host(NamedTuple):
    """The target of code generation. With `vector_bits` of 0 there is none; `summary` says why."""

    summary: str
    vector_bits: int = 0
    registers: int = 0
    cpu: str = ""
    features: str = ""
    is_x86: bool = False
    has_bf16_dot: bool = False


def choose(machine: str, cpu: str, features: dict[str, bool], most_bits: int) -> Host:
    """The widest vectors that a processor has, up to `most_bits`."""
    if most_bits < 128:
        return Host(f"DFDX_MAX_VECTOR_BITS is {most_bits}")
    listed = ",".join(("+" if present else "-") + name for name, present in features.items())
    if machine in ("aarch64", "arm64"):
        return Host("NEON", 128, 32, cpu, listed)
    if machine not in ("x86_64", "amd64"):
        return Host(f"there is no code generator for {machine}")
    if missing := [name for name in _AVX2 if not features.get(name)]:
        return Host(f"this processor lacks {', '.join(missing)}")
    if most_bits >= 512 and all(features.get(name) for name in _AVX512):
        has_dot = features.get("avx512bf16", False)
        return Host("AVX-512", 512, 32, cpu, listed, is_x86=True, has_bf16_dot=has_dot)
    return Host("AVX2", 256 if most_bits >= 256 else 128, 16, "haswell", "", is_x86=True)


def setting(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise DeviceError(f"{name} must be a whole number of at least {least}, got {text!r}.")
    return int(text or default)


def _processor() -> tuple[str, dict[str, bool]]:
    import llvmlite.binding as llvm  # Slow to load, and not needed until a kernel runs.

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features()


@memoize()
def host() -> Host:
    most_bits = setting("DFDX_MAX_VECTOR_BITS", 512, 0)
    machine = platform.machine().lower()
    return choose(machine, *uninterrupted(_processor), most_bits)


@memoize()
def threads() -> int:
    """How many threads run a kernel, the caller included."""
    usable = allowance().threads([])
    # A list, by level of nesting. Like OpenMP, we ignore a value that is not valid.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        usable = min(usable, int(outermost))
    return min(setting("DFDX_NUM_THREADS", usable, 1), MOST_THREADS)


def lanes_of(dtype: type[DType]) -> int:
    """How many elements fill one vector register."""
    return host().vector_bits // (8 * dtype.itemsize)
