"""A checkpoint on disk: safetensors, with the rest of the state and a checksum as metadata."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dfdx_py.errors import FileFormatError
from dfdx_py.io import files, single
from dfdx_py.io.stored import Contents, read_all
from dfdx_py.kernels.devices import Cpu
from dfdx_py.optim import outline
from dfdx_py.tensor import Tensor

_VERSION = 1
_STATE_KEY, _CHECKSUM_KEY = "dfdx_py.checkpoint", "dfdx_py.sha256"


class Content(NamedTuple):
    text: str
    tensors: dict[str, Tensor]
    checksum: str


def packed(state: Mapping[str, Any]) -> Content:
    text, tensors = outline.split({"version": _VERSION, **state})
    return Content(text, tensors, _checksum(text, tensors))


def write(path: Path, content: Content) -> None:
    single.write(content.tensors, path, {_STATE_KEY: content.text, _CHECKSUM_KEY: content.checksum})


def read(path: Path) -> tuple[dict[str, Any], str]:
    """The state, with its "settings", "random" and "parts", and its checksum."""
    return files.read(path, lambda contents: _unpacked(path, contents), is_single=True)


def _unpacked(path: Path, contents: Contents) -> tuple[dict[str, Any], str]:
    metadata = contents.metadata()
    if metadata.keys().isdisjoint((_STATE_KEY, _CHECKSUM_KEY)):
        raise FileFormatError(
            f"cannot load {path}: it is not the checkpoint of a run. For weights, use model.load."
        )
    text = metadata.get(_STATE_KEY, "")
    match outline.joined(text, {}):
        case {"version": int(version)} if version > _VERSION:
            raise FileFormatError(
                f"cannot load {path}: the checkpoint has format {version}, and this dfdx_py reads "
                f"up to {_VERSION}. Upgrade dfdx_py."
            )
        case {"version": 1, "settings": dict(), "random": list(), "parts": dict()}:
            tensors = read_all(contents, Cpu())
            if (checksum := _checksum(text, tensors)) == metadata.get(_CHECKSUM_KEY):
                return outline.joined(text, tensors), checksum
    raise FileFormatError(
        f"cannot load {path}: the file is damaged: it does not match its checksum. Copy it again."
    )


def stored_checksum(path: Path) -> str | None:
    """What the file's header says, or None if it is no checkpoint."""
    if not path.is_file():
        return None
    try:
        return files.read(path, lambda file: file.metadata().get(_CHECKSUM_KEY), is_single=True)
    except FileFormatError:
        return None


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        x = tensors[name]
        digest.update(f"{name} {x.dtype} {x.shape}".encode())
        digest.update(np.ravel(x._device.to_numpy(x._array)).view(np.uint8).data)
    return digest.hexdigest()
