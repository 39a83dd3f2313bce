"""An array as a file holds it. What both formats share."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dfdx_py.errors import FileFormatError

TRAIN = "train|training|trn|tr"
TEST = "test|testing|tst|te|t10k"
VALIDATION = "val|valid|validation|eval|evaluation|dev|holdout|heldout"
"""Patterns for the names of a data set's parts. The last is the test set if there is no other."""

_MOST_AXES = 4


class UnusedDataWarning(UserWarning):
    """A file holds something beside the training and test sets."""


class Stored(NamedTuple):
    origin: str
    """The file, and the key if it has one, for messages."""
    values: NDArray[Any]

    def error(self, cause: str) -> FileFormatError:
        return FileFormatError(f"{self.origin}: {cause}")


Pair = tuple[Stored, Stored]
"""Inputs and their labels."""


def check_shape(origin: str, shape: tuple[int, ...]) -> None:
    if len(shape) > _MOST_AXES:
        raise FileFormatError(
            f"{origin}: shape {shape} has too many axes. Images have at most {_MOST_AXES}."
        )
    if 0 in shape:
        raise FileFormatError(f"{origin}: it holds no values, as its shape is {shape}.")


def report_unused(source: Path, unused: Sequence[str]) -> None:
    if unused:
        names = ", ".join(map(repr, unused))
        message = f"{source}: not used for training or testing: {names}."
        warnings.warn(message, UnusedDataWarning, stacklevel=4)
