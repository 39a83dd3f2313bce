"""Data sets by path, and the one that ships with the package."""

import os
from importlib import resources

import numpy as np

from dfdx_py.atomic import expanded
from dfdx_py.data.idx import read_folder
from dfdx_py.data.npz import read_archive
from dfdx_py.data.splits import Splits, assemble
from dfdx_py.data.stored import Stored


def load(path: str | os.PathLike[str]) -> Splits:
    """A folder of MNIST-style IDX files, gzipped or not, or an .npz file.

    If it has no test set, a fixed fifth of each class becomes one. Nothing is unpickled. What
    could be more samples under another name is an error, and a warning names all else that is left.
    """
    source = expanded(path)
    return assemble(*read_folder(source)) if source.is_dir() else assemble(*read_archive(source))


def load_digits() -> Splits:
    """Handwritten digits of 8 x 8 pixels from 0 to 16: 1,438 to train on and 359 to test on.

    From Optical Recognition of Handwritten Digits by E. Alpaydin and C. Kaynak, UCI Machine
    Learning Repository, under CC BY 4.0.
    """
    with resources.as_file(resources.files("dfdx_py.data") / "digits.csv.gz") as path:
        rows = np.loadtxt(path, dtype=np.uint8, delimiter=",")
    images, labels = rows[:, :-1].reshape(-1, 8, 8), rows[:, -1]
    return assemble((Stored(path.name, images), Stored(path.name, labels)), None)
