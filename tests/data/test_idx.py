import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from dfdx_py import data
from dfdx_py.errors import FileFormatError
from tests.data.files import (
    IDX_CODES,
    IDX_NAMES,
    X_TEST,
    X_TRAIN,
    Y_TRAIN,
    assert_is_the_sample_set,
    idx_bytes,
    write_idx,
)

IMAGES, LABELS, TEST_IMAGES, TEST_LABELS = IDX_NAMES
GZIPPED = [f"{name}.gz" for name in IDX_NAMES]
GOOD = idx_bytes(X_TRAIN)


@pytest.mark.parametrize(
    "names",
    [
        IDX_NAMES,
        GZIPPED,
        [*GZIPPED[:1], *IDX_NAMES[1:]],
        [name.replace("-idx", ".idx") for name in IDX_NAMES],
        [name.replace("-", "_") for name in GZIPPED],
        [name.upper() for name in IDX_NAMES],
        ["emnist-digits-" + name.replace("t10k", "test") for name in GZIPPED],
        [name.replace("t10k", "eval") for name in IDX_NAMES],
        ["train-images.idx", "train-labels.idx", "test-images", "test-labels.gz"],
    ],
    ids=lambda names: names[0],
)
def test_usual_names(tmp_path, names):
    assert_is_the_sample_set(data.load(str(write_idx(tmp_path, names))))


def test_unpacked_copies_and_clutter_change_nothing(tmp_path):
    write_idx(write_idx(tmp_path), GZIPPED)
    for name in ("README", f"._{IMAGES}", f"{IMAGES}.gz.md5"):
        (tmp_path / name).write_text("other")
    (tmp_path / "train-images.idx3-ubyte").mkdir()
    assert_is_the_sample_set(data.load(tmp_path))


def test_idx_files_of_an_unknown_part_are_refused_or_named(tmp_path):
    write_idx(tmp_path, [name.replace("t10k", "other") for name in IDX_NAMES])
    with pytest.raises(FileFormatError, match="no test set by name, but other-images-idx3-ubyte"):
        data.load(tmp_path)
    with pytest.warns(UserWarning, match="not used .*'other-images-idx3-ubyte', 'other-labels"):
        assert_is_the_sample_set(data.load(write_idx(tmp_path)))


def test_content_decides_whether_a_file_is_gzipped(tmp_path):
    write_idx(tmp_path)
    (tmp_path / IMAGES).write_bytes(gzip.compress(GOOD))
    (tmp_path / LABELS).rename(tmp_path / f"{LABELS}.gz")
    assert_is_the_sample_set(data.load(tmp_path))


@pytest.mark.parametrize("kind", IDX_CODES)
def test_every_element_type(tmp_path, kind):
    write_idx(tmp_path)
    (tmp_path / IMAGES).write_bytes(idx_bytes(X_TRAIN.astype(kind)))
    (tmp_path / LABELS).write_bytes(idx_bytes(Y_TRAIN.astype(kind)))
    assert_is_the_sample_set(data.load(tmp_path))


def test_training_files_alone_are_split(tmp_path):
    dataset = data.load(write_idx(tmp_path, IDX_NAMES[:2]))
    assert (len(dataset.train.labels), len(dataset.test.labels)) == (24, 6)


@pytest.mark.parametrize("missing", IDX_NAMES)
def test_a_missing_file_is_named(tmp_path, missing):
    (write_idx(tmp_path) / missing).unlink()
    with pytest.raises(FileFormatError, match=f"no file like {missing}"):
        data.load(tmp_path)


def test_copies_that_differ_are_refused(tmp_path):
    write_idx(write_idx(tmp_path), GZIPPED)
    (tmp_path / IMAGES).write_bytes(idx_bytes(X_TRAIN[::-1]))
    with pytest.raises(FileFormatError, match=f"{IMAGES}: {IMAGES}.gz has the same role"):
        data.load(tmp_path)


BAD_IMAGES = {
    "empty": (b"", "empty or truncated inside its header"),
    "cut header": (GOOD[:9], "truncated inside its header"),
    "cut data": (GOOD[:-1], "promises 1,260 bytes.*truncated after 1,259"),
    "extra data": (GOOD + b"\0", "promises 1,260 bytes.*longer"),
    "web page": (b"<html>Not found</html>", "not an IDX file.*<htm"),
    "gzipped text": (gzip.compress(b"1,2,3\n"), "not an IDX file"),
    "little-endian": (GOOD[3::-1] + GOOD[4:], "not an IDX file"),
    "cut gzip": (gzip.compress(GOOD)[:200], "gzip data is truncated or damaged"),
    "wrong checksum": (gzip.compress(GOOD)[:-8] + bytes(8), "gzip data is truncated or damaged"),
    "many axes": (idx_bytes(X_TRAIN.reshape(30, 1, 1, 6, 7)), "too many axes"),
    "no samples": (idx_bytes(X_TRAIN[:0]), "holds no values"),
    "labels": (idx_bytes(Y_TRAIN), "swapped"),
    "other count": (idx_bytes(X_TRAIN[:20]), f"20 samples.*{LABELS} has 30 labels"),
    "NaN": (idx_bytes(np.where(X_TRAIN[0, 0, 0] == X_TRAIN, np.nan, 1)), "sample 0 holds NaN"),
}


@pytest.mark.parametrize("case", BAD_IMAGES)
def test_a_bad_file_is_named_with_the_cause(tmp_path, case):
    content, cause = BAD_IMAGES[case]
    (write_idx(tmp_path) / IMAGES).write_bytes(content)
    with pytest.raises(FileFormatError, match=f"{IMAGES}: .*{cause}"):
        data.load(tmp_path)


def test_test_images_of_another_size(tmp_path):
    (write_idx(tmp_path) / TEST_IMAGES).write_bytes(idx_bytes(X_TEST[:, :5]))
    with pytest.raises(FileFormatError, match=rf"{TEST_IMAGES}: .*\(5, 7\).*\(6, 7\)"):
        data.load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [1000, 2**32 - 1])
def test_what_a_header_claims_is_not_allocated(tmp_path, pack, length):
    header = GOOD[:4] + struct.pack(">3I", length, length, length)
    (write_idx(tmp_path) / IMAGES).write_bytes(pack(header + GOOD[16:]))
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match=r"truncated after 1,260|cannot unpack"):
            data.load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_one_idx_file_gets_a_hint_to_give_the_folder(tmp_path):
    with pytest.raises(FileFormatError, match="for IDX files give their folder"):
        data.load(write_idx(tmp_path) / IMAGES)
