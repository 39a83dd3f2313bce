"""Integer and bool tensors, against numpy's. No value may pass through a float."""

import tracemalloc

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py.dtypes import INTEGERS
from dfdx_py.nn import functional as F
from tests.support.layouts import LAYOUTS, laid_out

integer_kinds = pytest.mark.parametrize("kind", INTEGERS, ids=repr)
all_kinds = pytest.mark.parametrize("kind", [*INTEGERS, dx.bool], ids=repr)


def drawn(kind, seed):
    """Values over the whole range, with both ends, zeros and ties."""
    rng = np.random.default_rng(seed)
    if kind is dx.bool:
        return rng.random((3, 67)) < [[0], [0.5], [1]]
    limits = np.iinfo(kind.numpy)
    values = rng.integers(limits.min, limits.max, (3, 67), kind.numpy, endpoint=True)
    values[:, ::5] = rng.choice([limits.min, limits.max, limits.max - 1, 0, 1], (3, 14))
    return values


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@integer_kinds
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum", "minimum"])
def test_arithmetic_wraps(name, kind, device):
    x, y = (dx.array(drawn(kind, seed), device=device) for seed in (0, 1))
    ours, theirs, number = getattr(dx, name), getattr(np, name), np.iinfo(kind.numpy).max - 2
    assert_equal(ours(x, y), theirs(x.numpy(), y.numpy()))
    assert_equal(ours(number, x), theirs(number, x.numpy()))


@integer_kinds
def test_functions(kind, device):
    values = drawn(kind, 0)
    x = dx.array(values, device=device)
    assert_equal(-x, -values)
    assert_equal(abs(x), abs(values))
    assert_equal(x**2, values * values)
    assert_equal(x**3, values * values * values)
    assert_equal(F.relu(x), np.maximum(values, 0))
    assert_equal(dx.clip(x, 3), np.maximum(values, 3))
    assert_equal(dx.clip(x, max=100), np.minimum(values, 100))


@integer_kinds
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
@np.errstate(all="ignore")
def test_division_rounds_down_and_never_traps(name, kind, device):
    """Among the pairs are divisors of 0, and the lowest value over -1."""
    values = np.append(drawn(kind, 0)[0], np.arange(-7, 8).astype(kind.numpy))
    values[1] = np.iinfo(kind.numpy).min
    x, ours, theirs = dx.array(values, device=device), getattr(dx, name), getattr(np, name)
    assert_equal(ours(x[:, None], x), theirs(values[:, None], values))
    assert_equal(ours(x, 0), np.zeros_like(values))
    assert_equal(ours(100, x), theirs(100, values))


@integer_kinds
def test_rounding_changes_nothing(kind, device):
    x = dx.array(drawn(kind, 0), device=device)
    for function in (dx.floor, dx.ceil, dx.trunc, dx.round, dx.nan_to_num):
        assert_equal(function(x), x.numpy())


@all_kinds
def test_every_value_is_finite(kind, device):
    x = dx.array(drawn(kind, 0), device=device)
    for name in ("isnan", "isinf", "isfinite"):
        assert_equal(getattr(dx, name)(x), getattr(np, name)(x.numpy()))


@all_kinds
@pytest.mark.parametrize(
    "name", ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
)
def test_comparisons(name, kind, device):
    x, y = (dx.array(drawn(kind, seed), device=device) for seed in (0, 1))
    ours, theirs, number = getattr(dx, name), getattr(np, name), x.numpy().max().item()
    assert_equal(ours(x, y), theirs(x.numpy(), y.numpy()))
    assert_equal(ours(x, number), theirs(x.numpy(), number))


@all_kinds
@pytest.mark.parametrize("name", ["sum", "max", "min", "argmax", "argmin", "any", "all"])
def test_reductions(name, kind, device):
    options = {"dtype": np.int64} if name == "sum" else {}
    for layout in ("dense", "stepped"):
        x = laid_out(drawn(kind, 0), layout, kind, device)
        for axis in (0, 1, None):
            assert_equal(getattr(dx, name)(x, axis), getattr(np, name)(x.numpy(), axis, **options))


@all_kinds
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rearranging(layout, kind, device):
    x = laid_out(drawn(kind, 0), layout, kind, device)
    values, mask = x.numpy(), drawn(dx.bool, 1)
    picks = np.array([[0, 66], [5, 5], [-1, 2]])
    assert_equal(dx.concat([x, x[::-1]], 1), np.concatenate([values, values[::-1]], 1))
    assert_equal(x.T.flatten(), values.T.flatten())
    assert_equal(x[:, picks], values[:, picks])
    assert_equal(x[mask], values[mask])
    assert_equal(
        dx.where(dx.array(mask, device=device), x, x[0]), np.where(mask, values, values[0])
    )
    assert_equal(
        dx.take_along_axis(x[:1], dx.array(picks, device=device)),
        np.take_along_axis(values[:1], picks, -1),
    )


@integer_kinds
def test_indices_and_labels_may_be_any_integer_dtype(kind, device):
    x = dx.arange(600, dtype=dx.f32, device=device).reshape(2, 300)
    labels = dx.array([255, 0], dtype=kind, device=device)
    assert x[dx.array([1, 1], dtype=kind, device=device), labels].tolist() == [555, 300]
    losses = F.cross_entropy(x * 1000, labels, reduction="none")
    assert losses.tolist() == [44_000, 299_000]


def test_the_operators_on_masks(device):
    left, right = drawn(dx.bool, 0), drawn(dx.bool, 1)[::-1]
    x, y = dx.array(left, device=device), dx.array(right, device=device)
    assert_equal(x & y, left & right)
    assert_equal(x | y, left | right)
    assert_equal(x ^ y, left ^ right)
    assert_equal(~x, ~left)


@pytest.mark.parametrize("axis", [None, 0, 1, (0, 2)])
def test_large_integer_reductions(axis, device):
    values = np.random.default_rng(0).integers(0, 128, (3, 301, 500), np.uint8) * 2 + 1
    x = dx.array(values, device=device).permute(0, 2, 1)
    for name in "sum", "prod", "max", "min":
        expected = getattr(np, name)(values.transpose(0, 2, 1).astype(np.int64), axis)
        assert np.array_equal(getattr(dx, name)(x, axis).numpy(), expected)


@pytest.mark.parametrize("kind", [np.uint8, np.bool_, np.int32])
@pytest.mark.parametrize("reduction", [dx.sum, dx.prod])
def test_an_integer_reduction_does_not_widen_its_whole_input(reduction, kind):
    x = dx.array(np.ones((2**11, 2**11), kind), device=dx.device("numpy"))
    tracemalloc.start()
    try:
        reduction(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.size
