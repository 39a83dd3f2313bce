"""Statistics and norms at the ends of the range, at their kinks, and on bad arguments."""

import math
from functools import partial

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import f16, std, var
from dfdx_py.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from dfdx_py.linalg import vector_norm
from dfdx_py.nn import functional as F
from tests.ops.test_range import scales
from tests.support import norms as ref
from tests.support.compare import (
    EXACT,
    WIDE,
    assert_close,
    assert_same,
    assert_within,
    exact,
    smallest,
    tensor,
)
from tests.support.differences import SECOND_DIFFERENCE_ERROR, curvature, slope

PATTERN, UPSTREAM = exact([3, -3, 1, -1, 2]), exact([1, 0, 0.5, -1, 0])


def pulled_back(function, x, upstream=1):
    return np.array([(upstream * slope(function, [x], 0, way)).sum() for way in np.eye(len(x))])


def assert_gradient(result, x, expected, upstream=None, scale=None):
    __tracebackhide__ = True
    grad = result.backward(upstream)[x]
    assert_close(grad, expected, ulps=8, scale=abs(expected).max() if scale is None else scale)


@pytest.mark.parametrize(
    ("function", "reference", "degree"), [(var, ref.var, 2), (std, ref.std, 1)]
)
def test_dispersion_at_every_scale(function, reference, degree, dtype, device):
    for scale in scales(dtype):
        x = tensor(PATTERN * scale, dtype, device).traced()
        result = function(x)
        assert_close(result, reference(PATTERN) * scale**degree, ulps=4)
        assert_gradient(result, x, pulled_back(reference, PATTERN) * scale ** (degree - 1))


@pytest.mark.parametrize("order", [2, 1, 3, 40, 0.5, -2, math.inf])
def test_vector_norm_at_every_scale(order, dtype, device):
    def reference(x):
        return ref.vector_norm(x, ord=order)

    for scale in scales(dtype):
        x = tensor(PATTERN * scale, dtype, device).traced()
        result = vector_norm(x, ord=order)
        assert_close(result, reference(PATTERN) * scale, ulps=8)
        assert_gradient(result, x, pulled_back(reference, PATTERN))


@pytest.mark.parametrize("eps", [1e-5, 0])
@pytest.mark.parametrize(
    ("function", "reference", "option", "degree"),
    [
        (F.layer_norm, ref.layer_norm, (5,), 2),
        (F.rms_norm, ref.rms_norm, (5,), 2),
        (
            lambda x, p, eps: F.normalize(x, p, 0, eps),
            lambda x, p, eps: ref.normalize(x, p, 0, eps),
            2,
            1,
        ),
    ],
    ids=["layer_norm", "rms_norm", "normalize"],
)
def test_norms_at_every_scale(function, reference, option, degree, eps, dtype, device):
    for scale in scales(dtype):

        def unscaled(x, scale=scale):
            return reference(x, option, eps=eps / scale**degree)

        x = tensor(PATTERN * scale, dtype, device).traced()
        result, expected = function(x, option, eps=eps), unscaled(PATTERN)
        assert_close(result, expected, ulps=4, scale=abs(expected).max())
        expected = pulled_back(unscaled, PATTERN, UPSTREAM) / scale
        assert_gradient(result, x, expected, tensor(UPSTREAM, dtype, device))


@pytest.mark.dtypes(WIDE)
@pytest.mark.parametrize(
    ("function", "options"), [(std, {}), (vector_norm, {}), (vector_norm, {"ord": 3})]
)
def test_second_gradients_where_squares_are_out_of_range(function, options, dtype, device):
    reference = partial(getattr(ref, function.__name__), **options)
    plain = np.array([curvature(reference, [PATTERN], 0, way, 0, UPSTREAM) for way in np.eye(5)])
    allowed = (16 * dtype.eps + SECOND_DIFFERENCE_ERROR) * abs(plain).max()
    for scale in scales(dtype)[2], scales(dtype)[-2]:
        x = tensor(PATTERN * scale, dtype, device).traced()
        grad = function(x, **options).backward(create_graph=True)[x]
        bent = grad.backward(tensor(UPSTREAM, dtype, device))[x]
        assert_within(bent, plain / scale, allowed / scale)


def test_values_that_span_the_whole_range(dtype, device):
    x = tensor([dtype.max, -dtype.max, -dtype.max, dtype.max], dtype, device)
    assert_close(std(x), dtype.max, ulps=2)
    assert_close(F.layer_norm(x, 4), [1, -1, -1, 1], ulps=2)
    assert_close(F.group_norm(x[None], 2), [[1, -1, -1, 1]], ulps=2)
    assert_close(F.rms_norm(x, 4), [1, -1, -1, 1], ulps=2)
    assert_close(F.normalize(x, dim=0), [0.5, -0.5, -0.5, 0.5], ulps=2)
    assert_close(F.normalize(x, 1, 0), [0.25, -0.25, -0.25, 0.25], ulps=2)
    assert vector_norm(x).item() == math.inf


def test_a_small_element_beside_one_whose_square_overflows(dtype, device):
    large = EXACT(2) ** (np.log2(dtype.max) // 2 + 2)
    x = tensor([large, 1.1 / large**0.75], dtype, device).traced()
    assert_close(F.rms_norm(x, 2), ref.rms_norm(exact(x), (2,)), ulps=4)
    assert_close(vector_norm(x).backward()[x], exact(x) / large, ulps=4)


def test_a_small_order_counts_elements_far_below_the_largest(dtype, device):
    top = EXACT(2) ** (np.log2(dtype.max) * 0.75)
    x = tensor([top, 1 / top], dtype, device)
    order = 2.0 ** -np.ceil(np.log2(np.log2(dtype.max)) - 2)
    assert_close(vector_norm(x, ord=order), ref.vector_norm(exact(x), ord=order), ulps=2 / order)


@pytest.mark.parametrize("odd_one", [0, 700])
@pytest.mark.parametrize("step", [1, -1])
def test_one_value_in_thousands_that_differs_in_its_last_bit(step, odd_one, dtype, device):
    steps = exact(np.arange(3001) == odd_one) * step
    x = tensor((1.7 // dtype.eps + steps) * 4, dtype, device)
    assert_close(var(x), ref.var(steps) * 16, ulps=4)
    assert_close(F.layer_norm(x, 3001, eps=0), ref.layer_norm(steps, (3001,), eps=0), ulps=4)


def test_equal_values_have_no_deviation_and_no_gradient(dtype, device):
    x = tensor(np.tile([[0.1], [dtype.max], [0], [smallest(dtype)]], 67), dtype, device).traced()
    assert not F.layer_norm(x, 67).any()
    for function in var, std:
        result = function(x, 1)
        assert not result.any()
        assert not result.sum().backward()[x].any()


@pytest.mark.parametrize("order", [2, 1, 3, 0.5, -1, 0, math.inf, -math.inf])
def test_the_zero_vector_has_norm_and_gradients_zero(order, dtype, device):
    x = dx.zeros(5, dtype=dtype, device=device).traced()
    result = vector_norm(x, ord=order)
    grad = result.backward(create_graph=True)[x]
    assert (result.item(), grad.tolist()) == (0, [0] * 5)
    assert order == 0 or grad.sum().backward()[x].tolist() == [0] * 5


def test_a_row_that_is_left_out_gets_no_gradient(dtype, device):
    x = tensor([[1, np.nan, 2], [1, 2, 4]], dtype, device).traced()
    for result in var(x, 1), std(x, 1), vector_norm(x, axis=1), vector_norm(x, axis=1, ord=3):
        assert np.isnan(result[0].item())
        assert result[1].backward()[x][0].tolist() == [0] * 3


def test_without_a_degree_of_freedom_the_variance_is_nan(dtype, device):
    x = tensor([1, 2], dtype, device)
    for result in var(x, correction=2), std(x, correction=3), var(x[:0]), std(x[:1], correction=1):
        assert np.isnan(result.item())


def test_known_cases(dtype, device):
    assert std(tensor([-400, 400], dtype, device)).item() == 400
    x = tensor([300, -400], dtype, device)
    assert_close(F.rms_norm(x, 2), exact(x) / np.sqrt(125000 + EXACT(1e-6)), ulps=4)
    zeros = dx.zeros((1, 2), dtype=dtype, device=device)
    assert_same(F.normalize(zeros), [[0, 0]])
    huge = EXACT(2) ** {f16: 10, dx.f64: 600}.get(dtype, 70)
    assert_same(vector_norm(tensor([3 * huge, 4 * huge], dtype, device)), 5 * huge)
    x = tensor(PATTERN[:4] * huge, dtype, device)
    assert_close(F.layer_norm(x, 4), PATTERN[:4] / np.sqrt(EXACT(5)), ulps=4)


def test_the_gradient_of_a_weight_is_summed_in_the_compute_type(dtype, device):
    x = tensor(np.tile([-1, 1], (3000, 1)), dtype, device)
    weight, bias = (dx.ones(2, dtype=dtype, device=device).traced() for _ in range(2))
    grads = F.layer_norm(x, 2, weight, bias, eps=0).backward(dx.ones_like(x))
    assert_close(grads[weight], [-3000, 3000], ulps=0)
    assert_close(grads[bias], [3000, 3000], ulps=0)
    grads = F.rms_norm(x, 2, weight, eps=0).backward(dx.ones_like(x))
    assert_close(grads[weight], [-3000, 3000], ulps=0)


X = dx.ones((2, 6))


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: var(X.to(dx.i64)), DTypeError, "var: the input must have a float dtype"),
        (lambda: std(X, 2), OutOfRangeError, "std: axis 2 is out of range"),
        (lambda: var(X, correction=-1), ArgumentError, "correction must be finite and at least 0"),
        (lambda: vector_norm(X, ord="fro"), DTypeError, "ord.* must be a number"),
        (lambda: vector_norm(X, ord=math.nan), ArgumentError, "ord.* must be finite"),
        (lambda: F.normalize(X, p=0), ArgumentError, "p must be positive"),
        (lambda: F.layer_norm(X, 2), ShapeError, r"must end in normalized_shape=\(2,\), got"),
        (lambda: F.layer_norm(X, (1, 2, 6)), ShapeError, "must end in normalized_shape"),
        (lambda: F.layer_norm(X, ()), ShapeError, "at least one axis"),
        (lambda: F.layer_norm(X, 6, None, X), ShapeError, r"the bias must have shape \(6,\)"),
        (lambda: F.layer_norm(X, 6, eps=-1), ArgumentError, "eps must be finite and at least 0"),
        (lambda: F.rms_norm(X, 6, X[0].to(f16)), DTypeError, "rms_norm: dtypes differ"),
        (lambda: F.group_norm(X, 4), ArgumentError, "num_groups=4 must divide the 6 channels"),
        (lambda: F.group_norm(X, 0), ArgumentError, "num_groups must be at least 1"),
        (lambda: F.group_norm(X[0], 1), ShapeError, r"must be \(batch, channels"),
        (lambda: F.group_norm(X, 2, X[:, 0]), ShapeError, "one for each channel"),
    ],
)
def test_bad_arguments_are_refused(run, error, message):
    with pytest.raises(error, match=message):
        run()
