"""Folders of IDX files, the format of MNIST."""

import gzip
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from dfdx_py.data.stored import TEST, TRAIN, VALIDATION, Pair, Stored, check_shape, report_unused
from dfdx_py.errors import FileFormatError
from dfdx_py.io import raw

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_PARTS = {"train": TRAIN, "t10k": TEST, "val": VALIDATION}
_NAME = re.compile(
    rf"""
    (.*[-_.])?  # A data set's name.
    (?P<part>{TRAIN}|{TEST}|{VALIDATION})[-_.](?P<role>images|labels)
    ([-_.]idx\d?([-_.][a-z]+)?)?(\.gz)?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_ANY_IDX = re.compile(r"(?!.*\.(md5|sha\d*|txt)$).*(idx\d|ubyte|\.idx)", re.IGNORECASE)


def read_folder(folder: Path) -> tuple[Pair, Pair | None]:
    """The training files, and the test files if there are any."""
    copies: dict[tuple[str, str], list[Path]] = {}
    unknown = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.is_dir():  # Such as the twin that macOS adds.
            continue
        if name := _NAME.fullmatch(path.name):
            part = next(key for key in _PARTS if name["part"].lower() in _PARTS[key].split("|"))
            copies.setdefault((part, name["role"].lower()), []).append(path)
        elif _ANY_IDX.match(path.name):
            unknown.append(path)

    def pair(part: str) -> Pair:
        for role, axes in (("images", 3), ("labels", 1)):
            if (part, role) not in copies:
                raise FileFormatError(
                    f"{folder}: the folder has no file like {part}-{role}-idx{axes}-ubyte, "
                    "gzipped or not. Give the folder that holds the IDX files, or an .npz file."
                )
        return _read_copies(copies.pop((part, "images"))), _read_copies(
            copies.pop((part, "labels"))
        )

    train, parts = pair("train"), {part for part, _ in copies}
    test = next((pair(part) for part in ("t10k", "val") if part in parts), None)
    if unknown and test is None:
        raise FileFormatError(
            f"{folder}: there is no test set by name, but {unknown[0].name} may be part of one. "
            "Name those files like t10k-images-idx3-ubyte, or move them away."
        )
    report_unused(folder, [path.name for paths in (*copies.values(), unknown) for path in paths])
    return train, test


def _read_copies(paths: list[Path]) -> Stored:
    """One array from the files that claim one role, such as a .gz and what it unpacked to."""
    first = _read_file(paths[0])
    for path in paths[1:]:
        if not np.array_equal(first.values, _read_file(path).values, equal_nan=True):
            raise first.error(f"{path.name} has the same role but other values. Move one away.")
    return first


def _read_file(path: Path) -> Stored:
    size = path.stat().st_size
    with path.open("rb") as file:
        # Not by name: a browser may unpack a download and leave it called .gz.
        if not file.peek().startswith(_GZIP_MAGIC):
            return _parse(file, str(path), size)
        try:
            return _parse(gzip.GzipFile(fileobj=file), str(path), size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FileFormatError(
                f"{path}: the gzip data is truncated or damaged ({error}). Download it again."
            ) from None


def _parse(stream: BufferedIOBase, origin: str, bytes_on_disk: int) -> Stored:
    try:
        magic = stream.read(4)
        zeros, code, axes = struct.unpack(">HBB", magic)
        if zeros or code not in _DTYPES:
            raise FileFormatError(
                f"{origin}: not an IDX file: it starts with {magic!r}, where one has two zero "
                "bytes and a type code. Download it again."
            )
        shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
    except struct.error:
        raise FileFormatError(
            f"{origin}: the file is empty or truncated inside its header. Download it again."
        ) from None
    check_shape(origin, shape)
    dtype = np.dtype(_DTYPES[code])
    if not isinstance(stream, gzip.GzipFile):
        raw.check_length(origin, shape, dtype, bytes_on_disk - stream.tell())
    return Stored(origin, raw.read_rest(stream, origin, shape, dtype, bytes_on_disk))
