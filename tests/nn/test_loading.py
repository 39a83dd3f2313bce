"""`Module.load`, which streams a file, against `load_state_dict` of all its tensors."""

import os
import tempfile
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import dfdx_py as dx
from dfdx_py import io, nn
from dfdx_py.errors import DfdxError
from dfdx_py.nn import state


def holding(**values):
    model = nn.Stateless()
    for name, value in values.items():
        setattr(model, name, nn.Buffer(value))
    return model


def bits(model):
    return {key: x.numpy().tobytes() for key, x in model.state_dict().items()}


def outcome(load, model):
    try:
        load(model)
    except DfdxError as error:
        return type(error), str(error).splitlines()[1:], bits(model)
    return bits(model)


@pytest.mark.parametrize("target", [dx.f64, dx.f32, dx.bf16, dx.f16, dx.i32, dx.u8, dx.bool])
@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_every_conversion_agrees(target, suffix, tmp_path):
    path, device = tmp_path / f"x{suffix}", dx.device("numpy")
    wide = [1 + 2**-8 + 2**-40, -0.0, np.inf], [1e300, 0, 0], [0, 1, 1], [7e4, 0.5, 1e-9]
    arrays = [np.array(row) for row in wide] + [np.array([0, 1, 7e4], "f4"), np.ones(3, "?")]
    arrays += [np.array([0, 1, last], code) for code, last in (("i1", -1), ("u8", 2**40 + 1))]
    for values in arrays:
        if suffix == ".npz":
            np.savez(path, x=values.astype(values.dtype.newbyteorder(">")))
        else:
            save_file({"x": values}, path)
        models = [holding(x=dx.ones(3, dtype=target, device=device)) for _ in range(2)]
        expected = outcome(lambda model: model.load_state_dict(io.load(path)), models[0])
        assert outcome(lambda model: model.load(path), models[1]) == expected


@pytest.mark.parametrize("order", "CF")
def test_an_archive_of_several_chunks(order, tmp_path):
    values = np.arange(3e5).reshape(3, -1).copy(order)
    np.savez(tmp_path / "x.npz", x=values)
    model = holding(x=dx.zeros(values.shape)).load(tmp_path / "x.npz")
    assert np.array_equal(model.x.numpy(), values)


def test_tied_names_must_agree(tmp_path):
    model = holding(a=dx.zeros(2, dtype=dx.bf16))
    model.b = model.a
    io.save({"a": dx.array([np.nan, 1]), "b": dx.array([np.nan, 1])}, tmp_path / "x")
    assert model.load(tmp_path / "x").a[1].item() == 1
    io.save({"a": dx.array([np.nan, 2]), "b": dx.array([np.nan, 3])}, tmp_path / "x")
    with pytest.raises(DfdxError, match="different here: 'a' and 'b'"):
        model.load(tmp_path / "x")
    assert model.a[1].item() == 1


@pytest.mark.parametrize("has_disk", [True, False])
@pytest.mark.parametrize("fault", ["overflow", "interrupt", "truncation"])
def test_a_late_failure_changes_nothing(fault, has_disk, device, tmp_path, monkeypatch):
    path, rng = tmp_path / "x", np.random.default_rng(0)
    shapes = {"a": (80, 90), "b": (70, 90), "c": (60, 90)}
    model = holding(
        **{
            key: dx.array(rng.normal(size=shape[::-1]), dtype=dx.f16, device=device).T
            for key, shape in shapes.items()
        }
    )
    model.a = nn.Parameter(model.a.detach())
    before, loss = bits(model), (model.a * model.a).sum()
    saved = {key: dx.ones(shape) for key, shape in shapes.items()}
    io.save(saved | ({"c": saved["c"] * 1e6} if fault == "overflow" else {}), path)
    converted = state._converted

    def failing(stored, dtype):
        if stored.shape == shapes["c"] and fault == "interrupt":
            raise KeyboardInterrupt
        if stored.shape == shapes["c"] and fault == "truncation":
            os.truncate(path, path.stat().st_size - 1)
        return converted(stored, dtype)

    monkeypatch.setattr(state, "_converted", failing)
    monkeypatch.setattr(state, "_LEAST_KEPT_BYTES", 0)
    if not has_disk:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else DfdxError):
        model.load(path)
    assert bits(model) == before
    assert loss.backward()[model.a].tolist() == (2 * model.a).tolist()


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_memory_holds_little_beside_the_model(suffix, tmp_path):
    path, count, size, device = tmp_path / f"x{suffix}", 12, 2**20, dx.device("numpy")
    io.save({f"x{n}": dx.ones(size, device=device) for n in range(count)}, path)
    tracemalloc.start()
    try:
        zeros = (dx.zeros(size, dtype=dx.bf16, device=device) for _ in range(count))
        model = holding(**{f"x{n}": x for n, x in enumerate(zeros)}).load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (1.3 * count + 1) * size * 2
    assert all(x.numpy().min() == 1 for x in model.buffers())
