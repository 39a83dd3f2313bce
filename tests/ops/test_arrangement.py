"""What the records leave out for sorts, running sums, assignment, einsum and random integers."""

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from tests.support.compare import HALVES, assert_close, assert_same, exact, rounded, tensor

X = dx.zeros((2, 3))


def test_a_long_running_sum_does_not_stall(dtype, device):
    sums = dx.cumulative_sum(dx.full(4000, 0.75, dtype=dtype, device=device))
    assert_same(sums, rounded(np.arange(1, 4001) * 0.75, dtype))
    tenths = dx.full(20_000, 0.1, dtype=dtype, device=device)
    assert_close(dx.cumulative_sum(tenths), np.arange(1, 20_001) * exact(tenths), ulps=8)


@pytest.mark.dtypes(HALVES)
def test_halves_are_rounded_only_at_the_end(dtype, device):
    x = tensor([1024, 1024, 2**-10, 2**-10], dtype, device)
    assert dx.prod(x).item() == 1
    large, small = x[:2].reshape(1, 2), x[2:].reshape(2, 1)
    assert dx.einsum("ij,ij,ki->", large, large, small).item() == 4096
    picks = [0] * 1000
    assert x.at[picks].add(0.25)[0].item() == rounded(1274, dtype)
    corner = x[:1].reshape(1, 1).traced()
    grad = dx.pad(corner, ((0, 300), (0, 2)), "edge").sum().backward()[corner]
    assert grad.item() == rounded(903, dtype)


def test_the_gradient_of_a_product_with_zeros(dtype, device):
    x = tensor([[2, 0, 3], [0, 0, 5], [2, 4, 3]], dtype, device).traced()
    assert x.prod(1).sum().backward()[x].tolist() == [[0, 6, 0], [0, 0, 0], [12, 6, 8]]


def test_sorting_is_stable_and_puts_nan_last(dtype, device):
    x = tensor([np.nan, 0.0, 2, -0.0, -np.inf, 2, -np.nan, np.inf], dtype, device)
    assert dx.argsort(x).tolist() == [4, 1, 3, 2, 5, 7, 0, 6]
    assert dx.argsort(x, descending=True).tolist() == [0, 6, 7, 2, 5, 1, 3, 4]
    assert dx.top_k(x, 3, largest=False).indices.tolist() == [4, 1, 3]
    long = tensor(np.random.default_rng(0).integers(0, 50, (2, 1025)), dtype, device)
    assert dx.argsort(long).tolist() == np.argsort(exact(long), kind="stable").tolist()


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8, np.bool_])
def test_integers_and_masks(device, kind):
    values = np.array([[3, 0, 200], [250, 7, 7]]).astype(kind)
    x = dx.array(values, device=device)
    for name, options in (
        *(("sort", {}), ("prod", {"axis": 1}), ("cumulative_sum", {"axis": 1})),
        *(("flip", {}), ("tril", {}), ("roll", {"shift": 1})),
    ):
        assert (
            getattr(dx, name)(x, **options).tolist()
            == getattr(np, name)(values, **options).tolist()
        )
    for mode in ("constant", "reflect"):
        assert dx.pad(x, 1, mode).tolist() == np.pad(values, 1, mode).tolist()
    values[[1, 1], [0, 2]] = 1
    assert x.at[[1, 1], [0, 2]].set(1).tolist() == values.tolist()


def test_adding_at_is_exact_for_integers_and_keeps_other_zeros(device):
    large = dx.array([2**60 + 1, 2**60 + 3, -5], device=device)
    assert large.at[[2, 0, 2]].add(large).tolist() == [2**61 + 4, 2**60 + 3, 2**60 - 9]
    assert dx.array([250], dtype=dx.u8, device=device).at[[0, 0]].add(4).tolist() == [2]
    assert_same(dx.array([-0.0, 1], device=device).at[[1]].add(2), [-0.0, 3])


def test_setting_twice_keeps_the_last_and_its_gradient(dtype, device):
    x, values = (tensor(each, dtype, device).traced() for each in ([1, np.nan, 3], [np.nan, 5]))
    result = x.at[[1, -2]].set(values)
    grads = result.sum().backward()
    assert (result.tolist(), x.tolist()[0]) == ([1, 5, 3], 1)
    assert (grads[x].tolist(), grads[values].tolist()) == ([1, 0, 1], [0, 1])


def test_the_gradients_of_parts_are_joined_once(monkeypatch):
    x = dx.ones((200, 3), device=dx.device("numpy")).traced()
    total = dx.stack(dx.unstack(x)).sum()
    made, empty = [], x.device.empty
    monkeypatch.setattr(x.device, "empty", lambda layout: made.append(layout.size) or empty(layout))
    assert total.backward()[x].tolist() == x.tolist()
    assert sum(made) < 3 * x.size


def test_einsum_takes_the_cheap_order():
    a, v = dx.ones((100_000, 2)), dx.ones(100_000)
    assert dx.einsum("ij,kj,k->i", a, a, v)[0].item() == 200_000


def test_linspace_hits_its_ends_and_is_symmetric(dtype, device):
    x = dx.linspace(-dtype.max, dtype.max, 101, dtype=dtype, device=device)
    assert_same(x[::50], [-dtype.max, 0, dtype.max])
    assert x.tolist() == (-x[::-1]).tolist()


def test_categorical_follows_the_softmax(dtype, device):
    logits = tensor([0, -np.inf, np.log(3), -40], dtype, device) + 8
    picks = dx.random.categorical(dx.broadcast_to(logits, (4000, 4)))
    counts = np.bincount(picks.numpy(), minlength=4)
    assert counts[1] == counts[3] == 0
    assert abs(counts[0] - 1000) < 4 * (4000 * 3 / 16) ** 0.5 + 30
    huge = dx.full((200, 2), dtype.max, dtype=dtype, device=device)
    assert 70 < dx.random.categorical(huge).sum().item() < 130


def test_integers_reach_both_ends_of_a_dtype(device):
    drawn = dx.random.integers(5000, high=256, dtype=dx.u8, device=device)
    assert (drawn.dtype, set(drawn.tolist())) == (dx.u8, set(range(256)))
    highest = dx.random.integers(50, low=2**63 - 2, high=2**63, device=device)
    assert set(highest.tolist()) == {2**63 - 2, 2**63 - 1}


@pytest.mark.parametrize(
    ("error", "message", "act"),
    [
        (DTypeError, r"x\.at\[key\]\.set", lambda: X.__setitem__(0, 1)),
        (OutOfRangeError, r"at\.set: index 2", lambda: X.at[[2]].set(1)),
        (ShapeError, "do not fit the place", lambda: X.at[0].set(X)),
        (DTypeError, "dtypes differ", lambda: X.at[:].add(X.to(dx.f64))),
        (DTypeError, "masks are not numbers", lambda: (X > 0).at[0].add(True)),
        (ShapeError, "2 equal pieces", lambda: dx.split(X, 2, 1)),
        (ArgumentError, "not lengths", lambda: dx.split(X, [2, 0], 1)),
        (ArgumentError, "which axis", lambda: dx.cumulative_sum(X)),
        (OutOfRangeError, "k=4", lambda: dx.top_k(X, 4)),
        (ArgumentError, "at least 0", lambda: dx.pad(X, -1)),
        (ShapeError, "pair or 2", lambda: dx.pad(X, [(1, 1)] * 3)),
        (ArgumentError, "mode is one of", lambda: dx.pad(X, 1, "circular")),
        (ShapeError, "empty axis", lambda: dx.pad(X[:0], 1, "edge")),
        (ShapeError, "one count or 2", lambda: dx.repeat(X, [1, 2, 3], 0)),
        (ShapeError, "more elements", lambda: dx.tile(X, (2**40, 2**40))),
        (ArgumentError, "one for each axis", lambda: dx.roll(X, (1, 2), 0)),
        (ShapeError, "at least 2 axes", lambda: dx.tril(X[0])),
        (ArgumentError, "as many axes", lambda: dx.moveaxis(X, (0, 1), 0)),
        (ArgumentError, "takes 2 tensors", lambda: dx.einsum("ij,jk", X)),
        (ShapeError, "'j' in", lambda: dx.einsum("ij,jk", X, X)),
        (ShapeError, "'i' in", lambda: dx.einsum("ii", X[:1])),
        (ShapeError, "does not fit the shape", lambda: dx.einsum("ijk", X)),
        (ArgumentError, "only letters", lambda: dx.einsum("i1", X)),
        (ArgumentError, "after ->", lambda: dx.einsum("ij->ik", X)),
        (ShapeError, "two vectors", lambda: dx.outer(X, X)),
        (OutOfRangeError, "index -1", lambda: dx.one_hot(dx.array([0, -1]), 3)),
        (DTypeError, "float dtype", lambda: dx.linspace(0, 1, 3, dtype=dx.i64)),
        (ArgumentError, "which u8 holds", lambda: dx.random.integers(1, high=257, dtype=dx.u8)),
        (ArgumentError, "low=3", lambda: dx.random.integers(1, low=3, high=3)),
        (ShapeError, "nothing to choose", lambda: dx.random.categorical(X[:, :0])),
    ],
)
def test_errors(error, message, act):
    with pytest.raises(error, match=message):
        act()


@pytest.mark.parametrize("listed", [[4, 4, 4], [4, 8], [8, 2, 2], [12], [0, 12]])
def test_a_list_that_may_hold_lengths_or_positions_must_say_which(listed):
    x = dx.arange(12)
    with pytest.raises(ArgumentError, match=r"Write sizes=.* or indices="):
        dx.split(x, listed)
    pieces = dx.split(x, sizes=listed)
    assert ([*map(len, pieces)], dx.concat(pieces).tolist()) == (listed, x.tolist())
    if listed == sorted(listed):
        expected = [part.tolist() for part in np.split(np.arange(12), listed)]
        assert [part.tolist() for part in dx.split(x, indices=listed)] == expected


def test_split_by_one_length():
    x = dx.arange(5)[None]
    assert [part.tolist() for part in dx.split(x, sizes=2, axis=1)] == [[[0, 1]], [[2, 3]], [[4]]]
    with pytest.raises(ShapeError, match="add up to the axis's 5"):
        dx.split(x, sizes=[2, 2], axis=1)
    with pytest.raises(ArgumentError, match="just one of"):
        dx.split(x, 1, sizes=1)


def test_pytorchs_second_argument_is_not_taken_for_an_axis():
    x = dx.ones((2, 2))
    with pytest.raises(TypeError, match="1 positional argument"):
        dx.linalg.vector_norm(x, 1)
    for flag in True, False:
        with pytest.raises(TypeError, match="Pass a flag by name"):
            x.std(flag)


@pytest.mark.parametrize(
    ("row", "text"), [([0, np.nan], "NaN"), ([0, np.inf], r"\+inf"), ([-np.inf] * 2, "nothing but")]
)
def test_categorical_refuses_logits_without_a_softmax(row, text, dtype, device):
    with pytest.raises(ArgumentError, match=f"row 1 of the logits holds {text}"):
        dx.random.categorical(dx.array([[0, -np.inf], row], dtype=dtype, device=device))
