"""Data sets from `numpy.savez`: which array is what."""

import re
from pathlib import Path

import numpy as np

from dfdx_py.data.stored import TEST, TRAIN, VALIDATION, Pair, Stored, check_shape, report_unused
from dfdx_py.errors import FileFormatError
from dfdx_py.io import numpy_files, raw

# A later group counts only if no key matches an earlier one: "data" is often a flat copy.
_INPUTS = ("x|images?|imgs?|features|inputs?", "data|arr0")
_LABELS = ("y|labels?|targets?", "arr1")
_SPLIT_WORD = re.compile(
    f"{TRAIN}|{TEST}|{VALIDATION}|splits?|folds?|partition|subset", re.IGNORECASE
)


def read_archive(path: Path) -> tuple[Pair, Pair | None, Stored | None]:
    """The training arrays and, where present, the test arrays and `channel_axis`."""
    with path.open("rb") as file:
        start = file.read(6)
    if not start.startswith(b"PK"):
        raise FileFormatError(
            f"{path}: not an .npz file: {raw.describe_start(start)}. Save inputs and "
            "labels together with numpy.savez, or for IDX files give their folder."
        )
    with numpy_files.opened(path) as archive:
        roles = _Roles(archive)
        found = roles.read()
    report_unused(path, roles.unused)
    return found


class _Roles:
    def __init__(self, archive: numpy_files.Archive) -> None:
        self.archive, self.keys = archive, archive.keys
        self.unused = list(self.keys)

    def read(self) -> tuple[Pair, Pair | None, Stored | None]:
        train = self.pair(f"{TRAIN}|")
        # Four unnamed arrays could be in any order.
        if train is None or "arr_2" in self.keys:
            raise self.key_error("found no training inputs and labels by name")
        channel_axis = self.array("channel_axis") if "channel_axis" in self.keys else None
        test = self.pair(TEST) or self.pair(VALIDATION)
        for key in self.unused:
            self.check_unneeded(key, train[0], test)
        return train, test, channel_axis

    def check_unneeded(self, key: str, inputs: Stored, test: Pair | None) -> None:
        """Refuses an array that may be meant to change what is trained or tested on."""
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)
        if test is None and any(map(_SPLIT_WORD.fullmatch, words)):
            raise self.key_error(f"there is no test set by name, but {key!r} may define one")
        if any(_joins(key, VALIDATION, role) for role in (*_INPUTS, *_LABELS)):
            return
        try:
            values = self.archive.read(key)
        except FileFormatError:  # Text or objects, such as the names of the classes.
            return
        samples = inputs.values
        if values.ndim < 2 or len(values) < 2 or samples.ndim < 2:
            return
        # With the same number of axes they may also be samples in another size or crop.
        is_alike = values[0].size == samples[0].size or values.ndim == samples.ndim > 2
        if is_alike and not np.array_equal(values.ravel(), samples.ravel()):
            raise self.key_error(f"{key!r} looks like more samples, for training or for testing")

    def pair(self, part: str) -> Pair | None:
        inputs, labels = self.key(part, _INPUTS), self.key(part, _LABELS)
        if inputs and labels:
            return self.array(inputs), self.array(labels)
        if inputs or labels:
            raise self.key_error(f"{inputs or labels!r} has no {'labels' if inputs else 'inputs'}")
        return None

    def key(self, part: str, roles: tuple[str, ...]) -> str | None:
        for role in roles:
            found = [key for key in self.keys if _joins(key, part, role)]
            if len(found) > 1:
                raise self.key_error(f"{found[0]!r} and {found[1]!r} could be the same thing")
            if found:
                return found[0]
        return None

    def key_error(self, cause: str) -> FileFormatError:
        return FileFormatError(
            f"{self.archive.path}: {cause}. Its arrays are {self.keys}; save them as x_train, "
            "y_train, x_test and y_test, or as images and labels, and leave out other samples."
        )

    def array(self, key: str) -> Stored:
        stored = Stored(self.archive.origin(key), self.archive.read(key))
        self.unused.remove(key)
        check_shape(stored.origin, stored.values.shape)
        return stored


def _joins(key: str, part: str, role: str) -> bool:
    """Whether the key is a part and a role, in either order and whatever its case."""
    pattern = f"({part})({role})|({role})({part})"
    return bool(re.fullmatch(pattern, re.sub("[-_. ]", "", key), re.IGNORECASE))
