"""The simulated targets, against ml_dtypes and plain loops."""

import ml_dtypes
import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import f16, nn, precision
from dfdx_py.nn import functional as F
from dfdx_py.precision.formats import as_format
from tests.precision.planted import Step, batch, healthy, relative_error


@pytest.mark.parametrize(
    ("format", "kind"),
    [(precision.fp8_e4m3, ml_dtypes.float8_e4m3fn), (precision.fp8_e5m2, ml_dtypes.float8_e5m2)],
)
def test_fp8_rounds_every_f16_value_as_ml_dtypes_does(device, format, kind):
    with np.errstate(all="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        expected = values.astype(kind).astype(np.float32)
    # e4m3 has no infinity and overflows to NaN. The simulation shows an overflow as one.
    expected = np.where(
        np.isnan(expected) & ~np.isnan(values), np.copysign(np.inf, values), expected
    )
    found = format.stored(dx.array(values, device=device)).numpy()
    np.testing.assert_array_equal(found, expected)


def test_fp8_rounds_weights_inputs_and_results():
    def rounded(values):
        return np.asarray(values).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)

    layer, x = nn.Linear(16, 4, bias=False), batch()
    narrow = precision.Plan("e4m3").apply(layer)
    weight = rounded(layer.weight.numpy())
    np.testing.assert_array_equal(narrow.weight.numpy(), weight)
    np.testing.assert_array_equal(narrow(x).numpy(), rounded(rounded(x) @ weight.T))
    assert narrow(x).sum().backward()[narrow.weight].shape == (4, 16)


def test_tf32_rounds_only_the_factors_of_products():
    x = dx.array([[1 + 2**-10 + 2**-11 + 2**-20, 1e30]])
    assert precision.Plan("tf32").apply(Step(lambda x: x * 1))(x).tolist() == x.tolist()
    product = precision.Plan("tf32").apply(Step(lambda x: x @ dx.eye(2)))(x)
    assert product.tolist()[0] == [1 + 2**-9, pytest.approx(1e30, rel=2**-11)]


def test_f16_accumulation_rounds_the_running_sum():
    a, b = (np.random.default_rng(0).integers(0, 30, s) for s in ((3, 100), (100, 2)))
    expected = np.zeros((3, 2), np.float16)
    for start in range(0, 100, 16):
        expected = (expected + a[:, start : start + 16] @ b[start : start + 16]).astype(np.float16)
    assert (expected != (a @ b).astype(np.float16)).any()
    right = dx.array(b, dtype=f16)
    for product in (lambda x: x @ right, lambda x: F.linear(x, weight=right.T)):
        found = precision.Plan(precision.f16_accumulation).apply(Step(product))(
            dx.array(a, dtype=f16)
        )
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d])
def test_f16_accumulation_in_grouped_convolutions(kind):
    layer = kind(40, 6, 3, padding=1, groups=2)
    x = dx.random.uniform((2, 40, 5, 5)[: layer.weight.ndim])
    plain, summed = (precision.Plan(each).apply(layer) for each in ("f16", "f16_accumulation"))
    assert relative_error(plain(x), layer(x)) < relative_error(summed(x), layer(x)) < 3e-3
    assert summed(x[0]).tolist() == summed(x)[0].tolist()


def test_a_running_sum_that_overflows_is_named():
    weight = dx.array(np.repeat([100.0, -99.0], 32))
    model, x = Step(lambda x: x @ weight.to(x.dtype)), dx.full((2, 64), 100.0)
    assert precision.compare(model, x).meets_tolerance
    (finding,) = precision.compare(model, x, dtype="f16_accumulation").findings
    assert (finding.cause, finding.op) == ("overflow", "matmul")
    assert "running sum" in finding.message


def test_errors_follow_the_significant_bits():
    model, x = healthy(2), batch()
    names = "f32", "TF32", "bfloat16", "float8_e4m3fn", "fp8-e5m2"
    for name in names:
        unit = as_format("", name).unit
        assert unit / 4 < precision.compare(model, x, dtype=name).output_error < 4 * unit
