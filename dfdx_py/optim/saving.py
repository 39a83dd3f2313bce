"""State dicts of optimizers and schedules: their version, their checks and their files."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from dfdx_py import io
from dfdx_py.atomic import FilePath
from dfdx_py.dtypes import DType
from dfdx_py.errors import ArgumentError, DTypeError, FileFormatError
from dfdx_py.io.stored import Contents, read_all
from dfdx_py.kernels.array import Array, Shape, dense
from dfdx_py.kernels.composed import basics
from dfdx_py.kernels.devices import Cpu
from dfdx_py.kernels.traits import Device
from dfdx_py.optim import outline
from dfdx_py.tensor import Tensor, checks

_VERSION = 1
_METADATA_KEY = "dfdx_py.optim"

Check = Callable[[Any], str | None]
"""Says what is wrong with a value, if anything is."""


class TensorOf(NamedTuple):
    """The check of a tensor."""

    dtype: type[DType]
    shape: Shape

    def __call__(self, value: object) -> str | None:
        if isinstance(value, Tensor) and (value.dtype, value.shape) == self:
            return None
        got = checks.summary(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
        return f"is {got}, here it is {self.dtype} {self.shape}"


def is_count(value: object) -> str | None:
    return None if type(value) is int and value >= 0 else f"is {value!r}, not a count"


def is_size(value: object) -> str | None:
    fits = isinstance(value, int | float) and 0 <= value < math.inf
    return None if fits else f"is {value!r}, not a finite number of at least 0"


def faults(value: Any, form: Any, path: str = "") -> Iterator[str]:
    """How `value` departs from `form`: nested dicts and lists of checks and of exact values."""
    inside = f"{path}." if path else ""
    if isinstance(form, dict) and isinstance(value, Mapping):
        yield from (f"missing: {inside}{key}" for key in form if key not in value)
        yield from (f"unexpected: {inside}{key}" for key in value if key not in form)
        for key in filter(value.__contains__, form):
            yield from faults(value[key], form[key], f"{inside}{key}")
    elif isinstance(form, list) and isinstance(value, list | tuple):
        if len(value) != len(form):
            yield f"{path} has {len(value)} entries, here it has {len(form)}"
        for position, (each, its_form) in enumerate(zip(value, form, strict=False)):
            yield from faults(each, its_form, f"{inside}{position}")
    elif isinstance(form, dict | list):
        yield f"{path} is a {type(value).__name__}, not a {type(form).__name__}"
    elif callable(form):
        if fault := form(value):
            yield f"{path} {fault}"
    elif type(value) is not type(form) or value != form:
        yield f"{path} is {value!r}, here it is {form!r}"


def peek(value: Any, *path: str | int) -> Any:
    """An entry of a state that is not checked yet, or None."""
    for key in path:
        if isinstance(value, list | tuple):
            value = value[key] if isinstance(key, int) and key < len(value) else None
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
    return value


def own_copy(x: Tensor, device: Device) -> Array:
    return basics.write(device, x.to(device)._array, device.empty(dense(x.shape, x.dtype)))


class Resumable(ABC):
    """Something whose state is nested dicts and lists of numbers, strings and tensors."""

    __slots__ = ("__weakref__",)

    @abstractmethod
    def _state(self) -> dict[str, Any]: ...

    @abstractmethod
    def _form(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What `state` must look like, in the terms of `faults`."""

    @abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> None:
        """Takes on a state that has no faults."""

    def state_dict(self) -> dict[str, Any]:
        """A snapshot that later steps leave unchanged."""
        return {"version": _VERSION, "kind": type(self).__name__, **self._state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes on all of `state`, or raises an error that lists every fault."""
        kind = type(self).__name__
        op = f"{kind}.load_state_dict"
        if not isinstance(state, Mapping):
            raise DTypeError(
                f"{op}: needs a dict, got {type(state).__name__}. For a file, use load."
            )
        _refuse_newer(op, state, ArgumentError)
        form = {"version": _VERSION, "kind": kind}
        # The state of something else would differ everywhere, which hides the reason.
        found = list(faults({key: state[key] for key in form if key in state}, form))
        found = found or list(faults(state, form | self._form(state)))
        if found:
            heading = f"{op}: the state does not fit this {kind}; nothing changed."
            raise ArgumentError("\n  ".join([heading, *found]))
        self._restore(state)

    def save(self, path: FilePath) -> None:
        """Writes the state dict as a safetensors file, whole or not at all."""
        text, tensors = outline.split(self.state_dict())
        io.save(tensors, path, metadata={_METADATA_KEY: text})

    def load(self, path: FilePath) -> Self:
        """Takes on the state that `save` wrote."""
        failure = f"cannot load {os.fspath(path)}"

        def state_in(contents: Contents) -> Any:
            if (text := contents.metadata().get(_METADATA_KEY)) is not None:
                return outline.joined(text, read_all(contents, Cpu()))
            raise FileFormatError(
                f"{failure}: no optimizer or schedule saved it. For weights, use model.load."
            )

        state = io.files.read(path, state_in)
        if not isinstance(state, dict):
            raise FileFormatError(f"{failure}: its metadata is damaged. Save or copy it again.")
        _refuse_newer(failure, state, FileFormatError)
        self.load_state_dict(state)
        return self


def _refuse_newer(heading: str, state: Mapping[str, Any], error: type[Exception]) -> None:
    version = state.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise error(
            f"{heading}: the state has format {version}, and this dfdx_py reads up to {_VERSION}. "
            "Upgrade dfdx_py."
        )
