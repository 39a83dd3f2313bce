"""Tensors in an open file, whose values are read only when they are asked for."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

from numpy.typing import NDArray

from dfdx_py.errors import DTypeError, FileFormatError, OutOfRangeError
from dfdx_py.io import raw
from dfdx_py.kernels.traits import Device
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.ops.creation import array

CHUNK_SIZE = 2**17


class StoredTensor(ABC):
    def __init__(self, origin: str, shape: tuple[int, ...]) -> None:
        self.origin, self.shape, self.size = origin, shape, math.prod(shape)

    @abstractmethod
    def values(self) -> NDArray[Any]:
        """All of them, in the file's dtype."""

    @abstractmethod
    def chunks(self) -> Iterator[NDArray[Any]]:
        """The values in row-major order, `CHUNK_SIZE` at a time."""

    def read(self, device: Device) -> Tensor:
        return as_tensor(self.values(), self.origin, device)


class Contents(Protocol):
    """One version of a file, or of a set of shards, whatever is saved there meanwhile."""

    def metadata(self) -> dict[str, str]: ...

    def tensors(self) -> dict[str, StoredTensor]:
        """Tied names give the same object."""


def read_all(contents: Contents, device: Device) -> dict[str, Tensor]:
    stored = contents.tensors()
    tensors = {each: each.read(device) for each in dict.fromkeys(stored.values())}
    return {name: tensors[stored[name]] for name in sorted(stored)}


def as_tensor(values: NDArray[Any], origin: str, device: Device) -> Tensor:
    try:
        return array(values, device=device)
    except MemoryError:
        raise raw.too_large(origin, values.nbytes) from None
    except (DTypeError, OutOfRangeError):
        raise FileFormatError(
            f"{origin}: no dtype of dfdx_py holds its {values.dtype} values. Save them as float64."
        ) from None
