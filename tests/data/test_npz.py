import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dfdx_py import data
from dfdx_py.errors import FileFormatError
from tests.data.files import (
    ARRAYS,
    X_TEST,
    X_TRAIN,
    Y_TRAIN,
    assert_is_the_sample_set,
    write_npz,
)


def load_changed(folder, inputs=np.asarray, labels=np.asarray, **extra):
    changed = {key: (inputs if key[0] == "x" else labels)(ARRAYS[key]) for key in ARRAYS}
    return data.load(write_npz(folder, **changed, **extra))


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_test Y_test",
        "trainX trainY testX testY",
        "train_images train_labels test_images test_labels",
        "train_data train_targets test_data test_targets",
        "x_train y_train x_val y_val",
        "x y x_test y_test",
        "x_train y_train x_eval y_eval",
        "x_train y_train devX devY",
        "X_tr y_tr X_te y_te",
        "images labels holdout_images holdout_labels",
    ],
)
def test_usual_keys(tmp_path, keys):
    arrays = dict(zip(keys.split(), ARRAYS.values(), strict=True))
    assert_is_the_sample_set(data.load(write_npz(tmp_path, **arrays)))


def test_compressed_with_other_arrays_beside(tmp_path):
    others = {"x_val": X_TRAIN[:4], "y_val": Y_TRAIN[:4], "notes": np.array([{}], dtype=object)}
    np.savez_compressed(tmp_path / "set.npz", **ARRAYS, **others, data=X_TRAIN.reshape(30, -1))
    with pytest.warns(UserWarning, match="not used .*: 'x_val', 'y_val', 'notes', 'data'"):
        assert_is_the_sample_set(data.load(tmp_path / "set.npz"))


def test_arrays_that_hold_no_samples_are_named_and_do_not_stop_the_split(tmp_path):
    others = {"target_names": ["a", "b", "c"], "mean": X_TRAIN[:1], "data": X_TRAIN.reshape(30, -1)}
    with pytest.warns(UserWarning, match="'target_names', 'mean', 'data'"):
        dataset = data.load(write_npz(tmp_path, images=X_TRAIN, target=Y_TRAIN, **others))
    assert len(dataset.test.labels) == 6


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({"x_other": X_TEST, "y_other": Y_TRAIN[:9]}, "'x_other' looks like more samples"),
        ({"Xt": X_TEST.reshape(9, -1), "yt": Y_TRAIN[:9]}, "'Xt' looks like more samples"),
        ({"query": X_TEST[:, 1:]}, "'query' looks like more samples"),
        ({"data": X_TRAIN[::-1]}, "'data' looks like more samples"),
        (ARRAYS | {"x_train2": X_TRAIN[:5]}, "'x_train2' looks like more samples"),
        ({"test_idx": [0, 1]}, "'test_idx' may define one"),
        ({"isTrain": Y_TRAIN > 0}, "'isTrain' may define one"),
        ({"split": ["train"] * 30}, "'split' may define one"),
        ({"x_val": X_TEST, "x_eval": X_TEST}, "'x_val' and 'x_eval' could be the same"),
    ],
)
def test_an_array_that_may_change_the_sets_is_refused(tmp_path, others, cause):
    with pytest.raises(FileFormatError, match=f"{cause}.*x_test and y_test"):
        data.load(write_npz(tmp_path, **{"x_train": X_TRAIN, "y_train": Y_TRAIN} | others))


@pytest.mark.parametrize(
    "keys", ["images labels", "X y", "data target", "x_train y_train", "arr_0 arr_1"]
)
def test_without_a_test_set_a_fifth_of_each_class_is_held_out(tmp_path, keys):
    rows, labels = np.arange(100).reshape(100, 1), np.repeat([0, 1, 2], [50, 40, 10])
    path = write_npz(tmp_path, **dict(zip(keys.split(), (rows, labels), strict=True)))
    dataset = data.load(path)
    assert np.bincount(dataset.test.labels).tolist() == [10, 8, 2]
    assert sorted([*dataset.train.inputs[:, 0], *dataset.test.inputs[:, 0]]) == list(range(100))
    for split in (dataset.train, dataset.test):
        np.testing.assert_array_equal(split.labels, labels[split.inputs[:, 0]])
    np.testing.assert_array_equal(data.load(path).test.inputs, dataset.test.inputs)


INPUT_FORMS = {
    "channel first": lambda x: x[:, None],
    "channel last": lambda x: x[..., None],
    "Fortran order": np.asfortranarray,
    "Fortran order, channel last": lambda x: np.asfortranarray(x[..., None]),
    **{kind: lambda x, kind=kind: x.astype(kind) for kind in ("f2", "f4", ">f8", ">u2", "i8")},
}
LABEL_FORMS = {
    "column": lambda y: y[:, None],
    "row": lambda y: y[None],
    "one-hot": lambda y: np.eye(3)[y],
    **{kind: lambda y, kind=kind: y.astype(kind) for kind in ("i1", ">i4", "u8", "f2", ">f8")},
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_forms_of_inputs(tmp_path, form):
    assert_is_the_sample_set(load_changed(tmp_path, inputs=INPUT_FORMS[form]))


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_forms_of_labels(tmp_path, form):
    assert_is_the_sample_set(load_changed(tmp_path, labels=LABEL_FORMS[form]))


def test_flat_rows_and_bools(tmp_path):
    dataset = load_changed(tmp_path, lambda x: x.reshape(-1, 42) > 59, lambda y: y > 0)
    np.testing.assert_array_equal(dataset.train.inputs, X_TRAIN.reshape(30, 42) > 59)
    assert dataset.train.labels.tolist() == [0, 1, 1] * 10
    assert dataset.classes == 2


def test_a_class_that_only_the_test_set_has_is_counted(tmp_path):
    assert data.load(write_npz(tmp_path, **ARRAYS | {"y_test": np.arange(9)})).classes == 9


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "is_plain"),
    [
        *[(shape, True) for shape in [(3, 5, 7), (3, 4, 4), (1, 2, 2), (16, 8, 8), (6, 9, 9)]],
        *[(shape, False) for shape in [(3, 3, 3), (6, 7, 8)]],
    ],
)
def test_the_channel_axis_is_found_or_asked_for(tmp_path, shape, is_plain, is_last):
    images = np.random.default_rng(0).random((2, *shape))
    saved = images.transpose(0, 2, 3, 1) if is_last else images
    arrays = {"x_train": saved, "y_train": [0, 1], "x_test": saved, "y_test": [0, 1]}
    if not is_plain:
        with pytest.raises(FileFormatError, match=r"first or last.*channel_axis=1"):
            data.load(write_npz(tmp_path, **arrays))
        arrays["channel_axis"] = -1 if is_last else 1
    np.testing.assert_array_equal(data.load(write_npz(tmp_path, **arrays)).train.inputs, images)


def with_fourth(values, value, kind):
    changed = values.astype(kind)
    changed[3] = value
    return changed


BAD_ARRAYS = {
    "NaN": ("x_train", with_fourth(X_TRAIN, np.nan, "f4"), r"sample 3 holds NaN.*\(1 of 30"),
    "infinity": ("x_test", with_fourth(X_TEST, -np.inf, "f2"), "sample 3 holds NaN or infinity"),
    "complex": ("x_train", X_TRAIN * 1j, "needs real numbers"),
    "empty": ("x_test", X_TEST[:0], "holds no values"),
    "scalar": ("x_train", 1.0, "images or rows of features"),
    "fewer": ("x_train", X_TRAIN[1:], "29 samples.*'y_train' has 30 labels"),
    "other size": ("x_test", X_TEST[:, 1:], r"\(5, 7\).*\(6, 7, 1\)"),
    "negative": ("y_train", with_fourth(Y_TRAIN, -1, "i1"), "sample 3 is -1, which is negative"),
    "huge": ("y_train", with_fourth(Y_TRAIN, 2**64 - 1, "u8"), f"{2**64 - 1}, which is too large"),
    "large": ("y_test", np.full(9, 10_000), "too large"),
    "infinite label": ("y_train", with_fourth(Y_TRAIN, np.inf, "f4"), "inf, which is too large"),
    "fraction": ("y_train", with_fourth(Y_TRAIN, 0.5, "f4"), "0.5, which is not a whole number"),
    "NaN label": ("y_train", with_fourth(Y_TRAIN, np.nan, "f8"), "nan, which is not a whole"),
    "names": ("y_train", np.array(["cat", "dog"] * 15), "numpy.unique"),
    "several labels": ("y_train", np.ones((30, 3)), "one-hot row for each sample"),
    "one class": ("y_train", np.full(30, 2), "every label is 2"),
    "channel axis": ("channel_axis", 2, "must be 1 for channels first"),
}


@pytest.mark.parametrize("case", BAD_ARRAYS)
def test_a_bad_array_is_named_with_the_cause(tmp_path, case):
    key, values, cause = BAD_ARRAYS[case]
    arrays = ARRAYS | {"x_train": X_TRAIN[..., None]} | {key: values}
    with pytest.raises(FileFormatError, match=f"set.npz, array '{key}': .*{cause}"):
        data.load(write_npz(tmp_path, **arrays))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("", "no training inputs"),
        ("a b", r"no training inputs.*\['a', 'b'\]"),
        ("arr_0 arr_1 arr_2 arr_3", "no training inputs"),
        ("x_train", "'x_train' has no labels"),
        ("x_train y_train y_test", "'y_test' has no inputs"),
        ("x_train y_train images", "'x_train' and 'images' could be the same"),
    ],
)
def test_keys_that_do_not_say_what_is_what(tmp_path, keys, cause):
    with pytest.raises(FileFormatError, match=f"set.npz: .*{cause}"):
        data.load(write_npz(tmp_path, **dict.fromkeys(keys.split(), X_TRAIN)))


def test_too_few_samples_to_split(tmp_path):
    with pytest.raises(FileFormatError, match="4 samples are too few"):
        data.load(write_npz(tmp_path, x=X_TRAIN[:4], y=Y_TRAIN[:4]))


def test_nothing_is_unpickled(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    with pytest.raises(FileFormatError, match="'x': it holds pickled"):
        data.load(write_npz(tmp_path, x=np.array([MakesAFolder()]), y=[0]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shape", [(10**6, 10**4, 10**4), (10**30, 2)])
def test_what_a_header_claims_is_not_allocated(tmp_path, shape):
    header, path = io.BytesIO(), write_npz(tmp_path, y=Y_TRAIN)
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_2_0(header, fields)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(80))
    with pytest.raises(FileFormatError, match=r"'x': the header promises .* truncated after 80"):
        data.load(path)


@pytest.mark.parametrize("content", [b"", b"label,pixel\n1,2\n", b"\x93NUMPY\x01\x00"])
def test_a_foreign_file(tmp_path, content):
    (tmp_path / "set.npz").write_bytes(content)
    with pytest.raises(FileFormatError, match=r"set\.npz: not an \.npz file"):
        data.load(tmp_path / "set.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@settings(max_examples=100)
@given(draws=st.data())
def test_damage_is_reported_or_harmless(tmp_path, save, draws):
    path = tmp_path / "set.npz"
    save(whole := io.BytesIO(), **ARRAYS)
    content = bytearray(whole.getvalue())
    place = draws.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:place])
    with pytest.raises(FileFormatError, match=r"set\.npz: (.*truncated|not an \.npz)"):
        data.load(path)

    content[place] ^= draws.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        dataset = data.load(path)
    except FileFormatError:
        return
    assert_is_the_sample_set(dataset)


@pytest.mark.parametrize(
    ("name", "distance"), [(b"y_train.npy", 14), (b"x_test.npy", 18)], ids=["comment", "name"]
)
def test_a_wrong_length_in_the_directory_does_not_hide_the_test_set(tmp_path, name, distance):
    path = write_npz(tmp_path, **ARRAYS)
    content = bytearray(path.read_bytes())
    content[content.rindex(name) - distance] = 138
    path.write_bytes(content)
    with pytest.raises(FileFormatError, match="damaged"):
        data.load(path)
