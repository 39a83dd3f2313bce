"""If the answer fits, it comes out: nothing on the way overflows, underflows or cancels it."""

import mpmath
import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py.nn import functional as F
from tests.support import references as ref
from tests.support.compare import EXACT, assert_close, assert_same, exact, smallest, tensor
from tests.support.differences import slope

either_path = pytest.mark.parametrize("create_graph", [False, True])


def scales(dtype):
    """Powers of two from the subnormals to the top of the range."""
    least, most = np.log2(smallest(dtype)) + 3, np.log2(dtype.max) - 2.5
    return [EXACT(2) ** int(exponent) for exponent in np.linspace(least, most, 13)]


@pytest.mark.parametrize("axis", [0, 1, None])
def test_mean_at_both_ends_of_the_range(axis, dtype, device):
    shares = np.random.default_rng(0).uniform(0.5, 1, (33, 67))
    signs = np.where(np.add.outer(np.arange(33) < 20, np.arange(67) < 40), 1, -1)
    for values in (
        dtype.max + 0 * shares,
        dtype.max * shares * signs,
        9 * smallest(dtype) * shares,
    ):
        x = tensor(values, dtype, device)
        assert_close(x.mean(axis), exact(x).mean(axis), ulps=8, scale=abs(exact(x)).mean(axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_are_not_added_term_by_term(axis, dtype, device):
    count = 50_000
    x = dx.full((count, 2) if axis == 0 else (2, count), 0.1, dtype=dtype, device=device)
    each = np.full(2, exact(x[0, 0]))
    assert_close(x.sum(axis), each * count, ulps=64)
    assert_close(x.mean(axis), each, ulps=64)


def test_a_long_dot_product_is_not_added_term_by_term(dtype, device):
    x = dx.full((2, 50_000), 0.1, dtype=dtype, device=device)
    ones = dx.ones((50_000, 3), dtype=dtype, device=device)
    assert_close(x @ ones, np.full((2, 3), exact(x[0, 0]) * 50_000), ulps=256)


@either_path
def test_the_softmax_family_on_the_largest_logits(create_graph, dtype, device):
    top = dtype.max
    x = tensor([[top, top, -top], [-top, -top, -top], [top, 0, 0]], dtype, device).traced()
    shares = exact([[3, 3, 0], [2, 2, 2], [6, 0, 0]]) / 6
    assert_close(F.softmax(x), shares, ulps=4)
    assert_close(F.log_softmax(x)[:, 0], np.log(shares[:, 0]), ulps=4)
    assert_same(dx.logsumexp(x, 1), [top, -top, top])
    assert_close(dx.logsumexp(x, 1).sum().backward(create_graph=create_graph)[x], shares, ulps=4)
    loss = F.cross_entropy(x, dx.array([0, 0, 0], device=device), reduction="sum")
    assert_close(loss, np.log(EXACT(6)), ulps=4)
    assert_close(loss.backward(create_graph=create_graph)[x], shares - [1, 0, 0], ulps=4)


@either_path
@pytest.mark.parametrize("lead", [8, 20, 60])
def test_a_class_that_takes_nearly_everything(lead, create_graph, dtype, device):
    with mpmath.workprec(300):
        rest = 1 / (1 + mpmath.exp(lead))
        rest, loss = (EXACT(mpmath.nstr(each, 30)) for each in (rest, -mpmath.log(1 - rest)))
    x = tensor([[0, -lead]], dtype, device).traced()
    label, certain = dx.array([0], device=device), tensor([[1, 0]], dtype, device)
    for result, value, pull in (
        (F.cross_entropy(x, label), loss, -rest),
        (F.cross_entropy(x, certain), loss, -rest),
        (F.log_softmax(x)[0, 0], -loss, rest),
        (F.softmax(x)[0, 0], 1 - rest, rest * (1 - rest)),
    ):
        assert_close(result, value, ulps=4 * lead)
        grad = result.backward(create_graph=create_graph)[x]
        assert_close(grad, [[pull, -pull]], ulps=4 * lead)
    assert_close(dx.logsumexp(x), loss, ulps=4 * lead)


@either_path
@pytest.mark.parametrize("classes", [2, 3, 3000])
def test_classes_that_tie_keep_their_small_gradients(classes, create_graph, dtype, device):
    x = tensor(np.zeros(classes), dtype, device).traced()
    upstream = tensor(np.random.default_rng(0).uniform(0, 1, classes) ** 9, dtype, device)
    grad = F.log_softmax(x).backward(upstream, create_graph=create_graph)[x]
    pulls = exact(upstream)
    assert_close(grad, pulls - pulls.mean(), ulps=16, scale=pulls + pulls.mean())


def test_a_mean_loss_whose_sum_would_overflow(dtype, device):
    x = tensor(np.tile([0, dtype.max / 2], (67, 1)), dtype, device)
    labels = dx.zeros(67, dtype=dx.i64, device=device)
    assert_close(F.cross_entropy(x, labels), dtype.max / 2, ulps=8)


@pytest.mark.parametrize("smoothing", [0, 0.25])
def test_the_scale_of_the_class_weights_drops_out_of_a_mean(smoothing, dtype, device):
    rng = np.random.default_rng(0)
    x = tensor(rng.uniform(-9, 9, (33, 3)), dtype, device).traced()
    labels, weights = rng.integers(0, 3, 33), exact([1, 2, 3])
    expected = ref.cross_entropy(exact(x), labels, weights, label_smoothing=smoothing)
    for scale in scales(dtype):
        weight = tensor(weights * scale, dtype, device)
        loss = F.cross_entropy(
            x, dx.array(labels, device=device), weight, label_smoothing=smoothing
        )
        assert_close(loss, expected, ulps=8)
        assert dx.isfinite(loss.backward()[x]).all()


def normalised(x, eps):
    return ref.batch_norm(x, None, None, training=True, eps=eps)


@either_path
@pytest.mark.parametrize("eps", [1e-5, 0])
def test_batch_norm_at_every_scale(eps, create_graph, dtype, device):
    pattern, upstream = exact([[3], [-3], [1], [-1], [2]]), exact([[1], [0], [0.5], [-1], [0]])

    def pulled_back(unit_eps):
        slopes = (slope(lambda t: normalised(t, unit_eps), [pattern], 0, way) for way in ways)
        return np.array([[(upstream * each).sum()] for each in slopes])

    ways = np.eye(5)[:, :, None]
    for scale in scales(dtype):
        x = tensor(pattern * scale, dtype, device).traced()
        y = F.batch_norm(x, None, None, training=True, eps=eps)
        expected = normalised(pattern, eps / scale**2)
        assert_close(y, expected, ulps=4, scale=abs(expected).max())
        grad = y.backward(tensor(upstream, dtype, device), create_graph=create_graph)[x]
        expected = pulled_back(eps / scale**2) / scale
        assert_close(grad, expected, ulps=8, scale=abs(expected).max())


def test_batch_norm_of_values_that_differ_in_their_last_bits(dtype, device):
    steps = exact(np.random.default_rng(0).integers(0, 4, (67, 3)))
    for scale in scales(dtype)[3:]:
        x = tensor((1 + steps * dtype.eps) * scale, dtype, device)
        y = F.batch_norm(x, None, None, training=True, eps=0)
        assert_close(y, normalised(steps, 0), ulps=8, scale=1)


def test_batch_norm_of_a_constant_channel_is_zero(dtype, device):
    x = tensor(np.tile([0.1, dtype.max, -dtype.max, smallest(dtype)], (67, 1)), dtype, device)
    assert not F.batch_norm(x, None, None, training=True).any()


def test_batch_norm_with_statistics_far_from_the_input(dtype, device):
    top = dtype.max
    x, mean, variance = (tensor(v, dtype, device) for v in ([[top]], [-top], [64]))
    assert_close(F.batch_norm(x, mean, variance, eps=0), [[top / 4]], ulps=4)


@pytest.mark.parametrize("momentum", [0.1, 1, 0])
def test_running_statistics_move_in_the_compute_type(momentum, dtype, device):
    x = tensor(np.random.default_rng(0).normal(900, 400, (7, 3, 17)), dtype, device)
    mean, variance = (dx.nn.Buffer(tensor([1, 2, 3], dtype.compute, device)) for _ in range(2))
    F.batch_norm(x, mean, variance, training=True, momentum=momentum)
    kept = exact([1, 2, 3]) * (1 - EXACT(momentum))
    assert (mean.dtype, variance.dtype) == (dtype.compute, dtype.compute)
    assert_close(mean, kept + momentum * exact(x).mean((0, 2)), ulps=8)
    assert_close(variance, kept + momentum * exact(x).var((0, 2), ddof=1), ulps=8)
