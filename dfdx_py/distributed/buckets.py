"""Tensors in groups that travel as one message, since each message has a fixed cost."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dfdx_py.dtypes import DType
from dfdx_py.tensor import Tensor

BUCKET_BYTES = 16 << 20


def buckets(tensors: Sequence[Tensor], sent_as: Callable[[Tensor], type[DType]]) -> list[list[int]]:
    """Places in `tensors`. A bucket has one dtype and device, and is small or holds one tensor."""
    found: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for place, tensor in enumerate(tensors):
        dtype = sent_as(tensor)
        kind, nbytes = (dtype, tensor.device), tensor.size * dtype.itemsize
        bucket, held = filling.get(kind, ([], 0))
        if not bucket or held + nbytes > BUCKET_BYTES:
            found.append(bucket := [])
            held = 0
        bucket.append(place)
        filling[kind] = bucket, held + nbytes
    return found


def fingerprint(tensors: Sequence[Tensor]) -> bytes:
    """Equal on ranks whose buckets will match. Each rank may have devices of its own."""
    devices: dict[object, int] = {}
    kinds = [
        (x.dtype.name, x.shape, x.is_traced, devices.setdefault(x.device, len(devices)))
        for x in tensors
    ]
    return hashlib.sha256(repr(kinds).encode()).digest()


def checksum(tensors: Iterable[Tensor]) -> bytes:
    """Equal on ranks whose tensors have the same bits."""
    digest = hashlib.sha256()
    for x in tensors:
        digest.update(np.ravel(x.device.to_numpy(x._array)).view(np.uint8).data)
    return digest.digest()
