""".npy and .npz files. Not read by `numpy.load`, which allocates whatever a header claims."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dfdx_py.atomic import FilePath, replacing
from dfdx_py.dtypes import bf16
from dfdx_py.errors import ArgumentError, DfdxError, DTypeError, FileFormatError
from dfdx_py.io import raw
from dfdx_py.io.stored import CHUNK_SIZE, StoredTensor, as_tensor
from dfdx_py.kernels.traits import Device
from dfdx_py.tensor import Tensor, checks

_LONGEST_HEADER = 2**14
_END_RECORD_BYTES = 22
_DIRECTORY_ENTRY = b"PK\x01\x02"
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")  # With members, and without.
_FINDER_FOLDER = "__MACOSX/"


def write_array(x: Tensor, path: FilePath) -> None:
    _refuse_bf16("save_array", "the tensor", x)
    with replacing(path) as draft, draft.open("wb") as file:
        _write(x, file)


def write_archive(tensors: Mapping[str, Tensor], path: FilePath) -> None:
    for name, tensor in tensors.items():
        _refuse_bf16("save", repr(name), tensor)
        if ZipInfo(name).filename != name or name.startswith(_FINDER_FOLDER):
            raise ArgumentError(f"save: an .npz file cannot hold the name {name!r}. Rename it.")
    with replacing(path) as draft, ZipFile(draft, "w") as members:
        for name, tensor in tensors.items():
            with members.open(f"{name}.npy", "w", force_zip64=True) as stream:
                _write(tensor, stream)


def _refuse_bf16(op: str, role: str, x: Tensor) -> None:
    if x.dtype is bf16:
        raise DTypeError(
            f"{op}: {role} is bf16, which .npy and .npz files cannot carry. Save a .safetensors "
            "file, or convert with .to(f32), which loses nothing."
        )


def _write(x: Tensor, stream: IO[bytes]) -> None:
    # Given a real file, numpy writes through C, and its errors lose their cause.
    writer: Any = SimpleNamespace(write=stream.write)
    npy.write_array(writer, x._device.to_numpy(x._array), allow_pickle=False)


def read_array(path: Path, device: Device) -> Tensor:
    with path.open("rb") as file:
        if not (start := file.read(6)).startswith(npy.MAGIC_PREFIX):
            raise FileFormatError(
                f"{path}: not an .npy file: {raw.describe_start(start)}. For .npz and safetensors "
                "files, use dfdx_py.io.load."
            )
        size = file.seek(0, 2)
        file.seek(0)
        return as_tensor(_read(file, str(path), size, size), str(path), device)


def is_archive(file: IO[bytes]) -> bool:
    """By content. A safetensors file starts with a length, which could be any four bytes."""
    start = file.read(9)
    return start.startswith(_ZIP_STARTS) and start[8:] != b"{"


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    with path.open("rb") as file, _damage_named(path):
        yield archive_in(path, file)


def archive_in(path: Path, file: IO[bytes]) -> Archive:
    with _damage_named(path):
        return Archive(path, ZipFile(file), os.fstat(file.fileno()).st_size)


@contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (DfdxError, MemoryError):
        raise
    except Exception as error:  # zipfile raises a dozen kinds.
        raise FileFormatError(
            f"{path}: the archive is truncated or damaged ({str(error) or 'it ends early'}). "
            "Download or save it again."
        ) from None


class Archive:
    def __init__(self, path: Path, members: ZipFile, size: int) -> None:
        # No checksum covers the directory, where one wrong length hides the later arrays.
        texts = (member.filename.encode() + member.comment for member in members.infolist())
        if any(_DIRECTORY_ENTRY in text for text in texts):
            raise BadZipFile("its directory entries overlap")
        if not members.infolist() and size > _END_RECORD_BYTES + len(members.comment):
            raise BadZipFile("its directory lists none of its content")
        self.path, self._members, self._size = path, members, size
        self._names = [each.filename for each in members.infolist() if not _is_clutter(each)]
        self.keys = [name[:-4] for name in self._names if name.endswith(".npy")]
        if len(set(self.keys)) < len(self.keys):
            raise BadZipFile("two of its arrays have the same name")

    def origin(self, key: str) -> str:
        return f"{self.path}, array {key!r}"

    def metadata(self) -> dict[str, str]:
        return {}

    def tensors(self) -> dict[str, StoredTensor]:
        return {key: _Member(self, key) for key in self.keys}

    def read(self, key: str) -> NDArray[Any]:
        with self.stream(key) as (stream, member):
            bytes_on_disk = min(member.compress_size, self._size)
            return _read(stream, self.origin(key), member.file_size, bytes_on_disk)

    @contextmanager
    def stream(self, key: str) -> Iterator[tuple[IO[bytes], ZipInfo]]:
        member = self._members.getinfo(f"{key}.npy")
        # zipfile unpacks the other methods with no bound on memory.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise FileFormatError(
                f"{self.origin(key)}: it is packed by zip method {member.compress_type}, which "
                "numpy does not use. Save it with numpy.savez or numpy.savez_compressed."
            )
        with _damage_named(self.path), self._members.open(member) as stream:
            yield stream, member

    def refuse_other_members(self) -> None:
        others = [name for name in self._names if not name.endswith(".npy")]
        if any(name.endswith(".pkl") for name in others):
            raise FileFormatError(
                f"{self.path}: it is a zip archive, as torch.save writes, of pickles, which are "
                "never loaded as they can run code. Write its tensors with safetensors.torch."
            )
        if others:
            raise FileFormatError(
                f"{self.path}: not an .npz file: the zip archive holds {others[0]!r}, which is "
                "not an array."
            )


class _Member(StoredTensor):
    def __init__(self, archive: Archive, key: str) -> None:
        self._archive, self._key = archive, key
        with archive.stream(key) as (stream, member):
            shape, _, _ = _header(stream, archive.origin(key), member.file_size)
        super().__init__(archive.origin(key), shape)

    def values(self) -> NDArray[Any]:
        return self._archive.read(self._key)

    def chunks(self) -> Iterator[NDArray[Any]]:
        with self._archive.stream(self._key) as (stream, member):
            _, is_fortran, dtype = _header(stream, self.origin, member.file_size)
            whole = self.values() if is_fortran else None
            for first in range(0, self.size, CHUNK_SIZE):
                count = min(CHUNK_SIZE, self.size - first)
                if whole is None:  # The last read makes zipfile compare the checksum.
                    yield np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)
                else:
                    yield whole.flat[first : first + count]


def _is_clutter(member: ZipInfo) -> bool:
    """What an archiver adds when it zips .npy files."""
    name = member.filename
    is_folder = name.endswith("/") and not member.file_size
    return is_folder or name.startswith(_FINDER_FOLDER) or name.endswith(".DS_Store")


def _read(stream: IO[bytes], origin: str, size: int, bytes_on_disk: int) -> NDArray[Any]:
    """The array in the `size` bytes of an .npy stream."""
    shape, is_fortran, dtype = _header(stream, origin, size)
    return raw.read_rest(stream, origin, shape, dtype, bytes_on_disk, "F" if is_fortran else "C")


def _header(
    stream: IO[bytes], origin: str, size: int
) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""

    # Not read ahead and rewound, as a seek can turn off zipfile's checksum.
    def read_bounded(count: int) -> bytes:
        if count > _LONGEST_HEADER:
            raise ValueError(f"it claims a length of {count:,} bytes")
        return stream.read(count)

    head: Any = SimpleNamespace(read=read_bounded)
    try:
        version = npy.read_magic(head)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"there is no format version {version}")
        parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = parse(head)
    except BadZipFile:
        raise
    except Exception as error:  # The header is parsed as Python, which can fail in many ways.
        raise FileFormatError(
            f"{origin}: the header is truncated or damaged ({str(error)[:100]}). "
            "Download or save the file again."
        ) from None
    if dtype.kind not in "biuf":
        raise FileFormatError(f"{origin}: {_why_not_numbers(dtype)}")
    raw.check_length(origin, shape, dtype, size - stream.tell())
    try:
        shape = checks.shape(origin, shape)
    except DfdxError as error:
        raise FileFormatError(str(error)) from None
    return shape, is_fortran, dtype


def _why_not_numbers(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        return (
            "it holds pickled Python objects, which are never loaded as they can run code. "
            "Save an array of numbers, with rows of one shape."
        )
    if dtype == np.dtype("V2"):
        return (
            "it holds two raw bytes for each value, as numpy writes for bf16, which .npy and "
            ".npz files cannot carry. Save it as float32, or in a .safetensors file."
        )
    advice = " Names become numbers with numpy.unique(names, return_inverse=True)."
    return f"needs real numbers, got values of type {dtype}.{advice * (dtype.kind in 'SU')}"
