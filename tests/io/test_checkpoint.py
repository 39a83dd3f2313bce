"""Checkpoints, against a reader and a writer made from the safetensors specification."""

import json
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, f64, i32, i64, io, u8
from dfdx_py.errors import ArgumentError, DTypeError, FileFormatError
from tests.support.layouts import LAYOUTS, laid_out

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.safetensors"


def write(path, code="F32", shape=(1,), data=bytes(4), metadata=None):
    header = {"x": {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}}
    text = json.dumps(header | ({"__metadata__": metadata} if metadata else {})).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read(path):
    raw = path.read_bytes()
    end = 8 + struct.unpack("<Q", raw[:8])[0]
    return json.loads(raw[8:end]), raw[end:]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_stored_in_row_major_order(layout, dtype, device, path):
    x = laid_out(np.arange(24.0).reshape(2, 3, 4), layout, dtype, device)
    io.save({"x": x}, path)
    header, data = read(path)
    assert (header["x"]["dtype"], header["x"]["shape"]) == (dtype.name.upper(), [2, 3, 4])
    assert data == np.array(x.tolist(), dtype.numpy).tobytes()
    loaded = io.load(path, device=device)["x"]
    assert (loaded.dtype, loaded.device, loaded.tolist()) == (dtype, device, x.tolist())


def test_a_transpose_comes_back_as_the_transpose(path):
    io.save({"x": dx.array([[1, 2, 3], [4, 5, 6]], dtype=f32).T}, path)
    assert io.load(str(path))["x"].tolist() == [[1, 4], [2, 5], [3, 6]]


def test_every_bit_survives(dtype, device, path):
    special = [np.nan, np.inf, -0.0, dtype.max, dtype.smallest_normal * dtype.eps]
    io.save({"x": dx.array(special, dtype=dtype, device=device).traced()}, path)
    loaded = io.load(path)["x"]
    assert loaded.numpy().tobytes() == np.array(special, dtype.numpy).tobytes()
    assert not loaded.is_traced


@pytest.mark.parametrize("kind", [f32, i64, i32, u8, dx.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_other_dtypes_and_odd_shapes(kind, shape, path):
    io.save({"": dx.ones(shape, dtype=kind)}, path)
    loaded = io.load(path)[""]
    assert (loaded.dtype, loaded.shape, loaded.tolist()) == (kind, shape, np.ones(shape).tolist())


def test_an_empty_dict(path):
    io.save({}, path)
    assert io.load(path) == {}


def test_a_tied_tensor_is_stored_once_and_equal_ones_stay_apart(path):
    tied = dx.ones(2)
    io.save({"b": tied, "a": tied, "équal": dx.ones(2), "view": tied[:1]}, path)
    header, data = read(path)
    assert json.loads(header["__metadata__"]["dfdx_py"])["ties"] == {"a": "b"}
    assert len(data) == 4 * (2 + 2 + 1)
    loaded = io.load(path)
    assert list(loaded) == ["a", "b", "view", "équal"]
    assert loaded["a"] is loaded["b"] is not loaded["équal"]


def test_loaded_tensors_outlive_their_file(path):
    io.save({"x": dx.ones(2000)}, path)
    loaded = io.load(path)["x"]
    path.write_bytes(bytes(path.stat().st_size))
    assert loaded.sum().item() == 2000


def test_a_version_1_file_still_loads():
    loaded = io.load(VERSION_1)
    assert {name: (x.dtype, x.tolist()) for name, x in loaded.items()} == {
        "embedding.weight": (f32, [[1, 2, 3], [4, 5, 6]]),
        "head.weight": (f32, [[1, 2, 3], [4, 5, 6]]),
        "f64": (f64, [0.1]),
        "bf16": (bf16, [1.5, -(2.0**100)]),
        "f16": (f16, [65504, 2.0**-24]),
        "count": (i64, 7),
        "mask": (dx.bool, [True, False]),
    }
    assert loaded["embedding.weight"] is loaded["head.weight"]


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
@pytest.mark.parametrize(
    ("code", "data", "kind", "value"),
    [
        ("BF16", b"\xc0\x3f", bf16, 1.5),
        ("I8", b"\xff", i32, -1),
        ("U16", b"\xff\xff", i32, 65535),
        ("U64", b"\xff" * 7 + b"\x7f", i64, 2**63 - 1),
        ("U32", b"\xff" * 4, i64, 2**32 - 1),
    ],
)
def test_files_from_other_programs_load(code, data, kind, value, metadata, path):
    write(path, code, (1,), data, metadata)
    loaded = io.load(path)["x"]
    assert (loaded.dtype, loaded.tolist()) == (kind, [value])


def test_any_byte_of_a_mask_becomes_0_or_1(path):
    write(path, "BOOL", (3,), b"\x00\x01\x7f")
    assert io.load(path)["x"].numpy().tobytes() == b"\x00\x01\x01"


def assert_refused(path, cause):
    with pytest.raises(FileFormatError, match=cause) as raised:
        io.load(path)
    assert str(path) in str(raised.value)


def test_a_file_cut_at_any_length_is_refused(path):
    whole = VERSION_1.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated" if length > 8 else "first bytes" if length else "empty")


def test_foreign_files_are_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")
    assert_refused(path, "zip archive, as torch.save")
    for content in (pickle.dumps([1.0] * 9), b"version 1\noid sha256:00\nsize 12\n"):
        path.write_bytes(content)
        assert_refused(path, "not a safetensors file")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": (2,)}, "damaged"),
        ({"code": "F8_E4M3", "data": b"\0"}, "'x' has dtype F8_E4M3"),
        ({"shape": (1,) * 70}, "at most 32 axes"),
        ({"shape": (0, 2**62), "data": b""}, "more elements than memory"),
    ],
)
def test_entries_that_cannot_be_read_are_refused(entry, cause, path):
    write(path, **entry)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ('{"version": 2}', "format 2, and this dfdx_py reads up to 1. Upgrade"),
        ('{"version": 1, "ties": {"y": "absent"}}', "metadata is damaged"),
        ('{"version": 1, "ties": {"x": "x"}}', "metadata is damaged"),
        ('{"version": 1, "ties": {"y": []}}', "metadata is damaged"),
        ('{"version": "1"}', "metadata is damaged"),
        ("{", "metadata is damaged"),
    ],
)
def test_newer_or_damaged_metadata_is_refused(entry, cause, path):
    write(path, metadata={"dfdx_py": entry})
    assert_refused(path, cause)
    with pytest.raises(FileFormatError, match=cause):
        io.load_metadata(path)


def test_a_missing_file_gives_the_usual_error(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        io.load(path)


def test_what_is_not_a_dict_of_tensors_is_not_saved(path):
    with pytest.raises(DTypeError, match="and then a path"):
        io.save(path, {"x": dx.ones(1)})
    with pytest.raises(DTypeError, match="'x' must be a Tensor, got ndarray"):
        io.save({"x": np.ones(1)}, path)
    for name in (0, "__metadata__"):
        with pytest.raises(ArgumentError, match="a name is any string"):
            io.save({name: dx.ones(1)}, path)
    assert not path.exists()


def test_metadata_comes_back_without_the_entry_of_the_format(path):
    io.save({"x": dx.ones(1)}, path, metadata={"step": "7", "é": ""})
    assert read(path)[0]["__metadata__"]["step"] == "7"
    assert io.load_metadata(path) == {"step": "7", "é": ""}
    write(path)
    assert io.load_metadata(path) == {}


@pytest.mark.parametrize("metadata", [{"step": 7}, {7: "step"}, {"dfdx_py": "mine"}])
def test_metadata_is_text(metadata, path):
    with pytest.raises(ArgumentError, match="metadata maps strings"):
        io.save({}, path, metadata=metadata)


@pytest.mark.parametrize("given", [{}, {"step": "7"}, {"format": "pt"}, {"format": "mlx"}])
def test_a_file_names_its_format_for_transformers_unless_the_user_does(given, path):
    io.save({"x": dx.ones(1)}, path, metadata=given)
    assert read(path)[0]["__metadata__"]["format"] == given.get("format", "pt")
    assert io.load_metadata(path) == given


def test_the_format_in_a_file_without_added_keys_is_the_users(path):
    write(path, metadata={"format": "pt", "dfdx_py": '{"version": 1, "ties": {}}'})
    assert io.load_metadata(path) == {"format": "pt"}
