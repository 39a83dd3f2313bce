"""Comparisons in a dtype's own units. Exact values are numpy long doubles."""

import numpy as np

import dfdx_py as dx

EXACT = np.longdouble
ORACLE_EPS = np.finfo(EXACT).eps
HALVES = [dx.bf16, dx.f16]
WIDE = [dx.f64, dx.f32]


@np.errstate(all="ignore")
def exact(values):
    """A tensor, an array or numbers as long doubles, with nothing lost."""
    with dx.no_grad():
        values = np.asarray(values)
    return (values.astype(np.float32) if values.dtype == dx.bf16.numpy else values).astype(EXACT)


def ulp(values, dtype):
    """The spacing of `dtype` at each value."""
    sizes = np.fmin(np.fmax(np.abs(exact(values)), dtype.smallest_normal), dtype.max)
    return np.ldexp(EXACT(dtype.eps), np.frexp(sizes)[1] - 1)


def smallest(dtype):
    return dtype.smallest_normal * dtype.eps


@np.errstate(all="ignore")
def rounded(values, dtype):
    """The nearest values of `dtype`, ties to even, found without any library's cast."""
    values, step = exact(values), ulp(values, dtype)
    nearest = np.rint(values / step) * step
    return np.where(np.abs(nearest) > dtype.max, np.copysign(np.inf, values), nearest)


def tensor(values, dtype, device):
    """`values`, rounded by the oracle."""
    return dx.array(rounded(values, dtype).astype(np.float64), dtype=dtype, device=device)


@np.errstate(all="ignore")
def assert_within(actual, expected, allowed, *, dtype=None, at=None):
    """That each error is at most `allowed`. NaN and infinities match only themselves.

    Given a `dtype`, its infinity also stands for finite values beyond its range. `at` holds the
    inputs, for the report.
    """
    __tracebackhide__ = True
    actual, expected = exact(actual), exact(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    end = np.inf if dtype is None else dtype.max + ulp(dtype.max, dtype)
    error = np.abs(np.clip(actual, -end, end) - np.clip(expected, -end, end))
    close = np.isfinite(expected) & np.isfinite(allowed) & (error <= allowed)
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if wrong.any():
        allowed = np.broadcast_to(allowed, wrong.shape)
        excess = np.where(wrong, np.nan_to_num(error / allowed, nan=np.inf), -1)
        worst = tuple(map(int, np.unravel_index(excess.argmax(), wrong.shape)))
        inputs = "" if at is None else f", for the input {np.asarray(at)[worst]!s}"
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values are wrong. The worst is at {worst}{inputs}: "
            f"{actual[worst]!s} for {expected[worst]!s}, "
            f"off by {float(error[worst]):.3g} where {float(allowed[worst]):.3g} is allowed."
        )


def assert_same(actual, expected, *, at=None):
    """Equality, down to the sign of each zero."""
    __tracebackhide__ = True
    assert_within(actual, expected, 0, at=at)
    assert_zero_signs(actual, expected, at=at)


def assert_zero_signs(actual, expected, *, at=None):
    __tracebackhide__ = True
    zeros = exact(expected) == 0
    signs = (np.where(zeros, np.copysign(1, exact(each)), 0) for each in (actual, expected))
    assert_within(*signs, 0, at=at)


def allowance(expected, dtype, ulps, scale=None):
    """`ulps` of the compute type at `scale`, and the one rounding to `dtype`."""
    scale = np.abs(exact(expected) if scale is None else scale)
    scale = np.fmax(scale, np.abs(exact(expected)))
    rounding = ulp(expected, dtype) / 2 if dtype in HALVES or not ulps else 0
    return rounding + ulp(scale, dtype.compute) * (ulps + 2 * ORACLE_EPS / dtype.compute.eps)


def assert_close(actual, expected, *, ulps, scale=None):
    """That a tensor is `expected` but for `ulps` of its compute type and one rounding."""
    __tracebackhide__ = True
    allowed = allowance(expected, actual.dtype, ulps, scale)
    assert_within(actual, expected, allowed, dtype=actual.dtype)
