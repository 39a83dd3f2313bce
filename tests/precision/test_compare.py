"""What a comparison measures, and what it blames."""

import gc
import json
import math
from dataclasses import dataclass

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, f64, nn, precision
from dfdx_py.errors import ArgumentError, DTypeError, ShapeError
from tests.precision.planted import (
    FAULTS,
    WIDTH,
    Step,
    batch,
    healthy,
    linear,
    planted,
    relative_error,
)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_the_top_finding(name, seed):
    model, path = planted(name, seed)
    report = precision.compare(model, batch(seed), dtype=f16)
    assert (report.findings[0].path, report.findings[0].cause) == (path, FAULTS[name][0])
    assert not report.meets_tolerance


@pytest.mark.dtypes([f32, bf16, f16])
def test_a_healthy_model_has_no_finding(dtype, device):
    model, x = healthy(2).to(f64).to(device), batch().to(f64).to(device)
    report = precision.compare(model, x, dtype=dtype)
    assert report.output_error == pytest.approx(
        relative_error(model.to(dtype)(x.to(dtype)), model(x))
    )
    assert report.floor == pytest.approx(relative_error(model(x).to(dtype), model(x)))
    assert (report.findings, report.tolerance, report.meets_tolerance) == ((), 2 * dtype.eps, True)
    assert report.module("").total_error == pytest.approx(report.output_error)


def test_own_error_is_kept_apart_from_inherited_error():
    model = nn.Sequential(Step(lambda x: x + 500 - 500), linear(1)).to(f64)
    x = batch().to(f64)
    report, (first, second), (narrow_first, narrow_second) = (
        precision.compare(model, x),
        model,
        model.to(f16),
    )
    found = report.module("1")
    assert found.own_error == pytest.approx(
        relative_error(narrow_second(first(x).to(f16)), model(x))
    )
    assert found.inherited_error == pytest.approx(relative_error(narrow_first(x.to(f16)), first(x)))
    assert found.own_error < 1e-3 < 0.03 < found.inherited_error
    assert found.largest == abs(second(first(x))).max().item()
    assert (found.headroom, found.parameters) == (65504 / found.largest, WIDTH**2)


def test_shares_of_values_out_of_range():
    factors = dx.array([1e6, 1e-9, 1e-9, 1, 1, 1, 0, 1e-6])
    found = precision.compare(Step(lambda x: x * factors), dx.ones(8)).module("")
    assert (found.overflow_share, found.underflow_share) == (1 / 8, 2 / 8)


def test_the_first_overflow_ranks_above_its_heirs_and_a_harmless_one_last():
    def masked(x):
        return x + dx.where(x > 100, dx.full_like(x, -1e9), dx.zeros_like(x)) + 0

    class Masks(nn.Module):
        def forward(self, x):
            return x, dx.full_like(x, -1e9)

    class Applies(nn.Module):
        def forward(self, pair):
            return dx.maximum(*pair)

    layers = Masks(), Applies(), Step(lambda x: x * 1e6), Step(lambda x: x * 2), Step(masked)
    findings = precision.compare(nn.Sequential(*layers), batch()).findings
    assert [(each.path, each.source) for each in findings] == [
        ("2", None),
        ("3", "2"),
        ("4", "2"),
        ("0", None),
    ]
    assert findings[0].impact == math.inf
    assert findings[-1].impact < 1e-3


def test_spread_rounding_is_blamed_when_nothing_else_is():
    report = precision.compare(healthy(), batch(), tolerance=1e-5)
    assert {finding.cause for finding in report.findings} <= {"rounding", "cancellation"}
    impacts = [finding.impact for finding in report.findings]
    assert impacts == sorted(impacts, reverse=True)
    assert impacts[-1] > 0


def test_the_other_figures_for_logits_with_a_large_mean():
    x = dx.array(np.random.default_rng(0).normal(-66, 0.3, (50, 40)))
    exact, rounded = x.numpy(), x.numpy().astype(np.float16).astype(np.float64)
    report = precision.compare(Step(lambda x: x * 1), x, metric="centered")
    ours, theirs = (v - v.mean(1, keepdims=True) for v in (rounded, exact))
    assert report.error == report.centered_error
    assert report.error == pytest.approx(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    assert report.centered_error > 100 * report.output_error
    p, q = (np.exp(v) / np.exp(v).sum(1, keepdims=True) for v in (exact, rounded))
    assert report.kl == pytest.approx((p * np.log(p / q)).sum(1).mean())
    assert report.top1_agreement == (exact.argmax(1) == rounded.argmax(1)).mean() < 1

    def largest(reference, output):
        return abs(reference - output).max()

    own = precision.compare(Step(lambda x: x * 1), x, metric=largest)
    assert (own.metric, own.error) == ("largest", abs(exact - rounded).max())


@dataclass(frozen=True)
class Output:
    logits: dx.Tensor
    extras: dict


class Busy(nn.Module):
    """Keyword inputs, nested outputs, randomness, running statistics and a data-dependent shape."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout()
        self.calls = nn.Buffer(dx.zeros((), dtype=dx.i64))

    def forward(self, x, *, scale=1.0, mask=None):
        self.calls.assign(self.calls + 1)
        y = self.drop(self.norm(x)) * scale * self.calls.to(x.dtype)
        y = y + dx.random.uniform(x.shape, dtype=x.dtype)
        y = y if mask is None else dx.where(mask, y, -math.inf)
        return Output(y, {"pair": (x[x > 0].sum(), x.argmax(1)), "note": "text"})


def test_any_module_is_compared_on_the_same_draws_and_left_alone():
    model = Busy()
    before = {key: value.tolist() for key, value in model.state_dict().items()}
    dx.manual_seed(3)
    batches = [batch(1), (batch(2),), {"x": batch(3)}, precision.Batch(batch(4), mask=batch() > -1)]
    with precision.autocast(bf16):
        report = precision.compare(model, batches=iter(batches), scale=2.0)
    assert (report.batches, report.findings) == (4, ())
    assert 0 < report.module("drop").own_error < 1e-3
    assert 0 < report.output_error < 1e-3
    assert before == {key: value.tolist() for key, value in model.state_dict().items()}
    drawn = dx.random.uniform(1).item()
    dx.manual_seed(3)
    assert drawn == dx.random.uniform(1).item()


def test_a_mask_that_rounding_flips():
    report = precision.compare(Step(lambda x: x[x > 1].sum()), dx.array([1.0001, 3, 0.5]))
    assert report.findings[0].message == "Rounding flips a mask: getitem gives 1 values, not 2."


def test_the_worst_batch_counts():
    model = Step(lambda x: x * 1e4)
    report = precision.compare(model, batches=[batch(), batch() * 10, batch(1)])
    assert (report.output_error, report.findings[0].cause) == (math.inf, "overflow")


def test_a_model_that_autocasts_itself_has_a_true_reference():
    weight = dx.random.normal((WIDTH, WIDTH))
    model = Step(precision.autocast(bf16)(lambda x: x @ weight))
    assert precision.compare(model, batch(), dtype=f32).output_error > 1e-3


def test_a_cast_that_the_author_wrote_is_kept_and_the_reference_ignores_it():
    def careful(x):
        wide = x.to(f32) * 1000
        return ((wide * wide).mean(-1, keepdims=True).sqrt() / 1000).to(x.dtype) * x

    assert precision.compare(Step(careful), batch()).output_error < 1e-3
    third = dx.array([1 / 3, 1], dtype=f64)
    report = precision.compare(Step(lambda x: x.to(f32).to(x.dtype)), third, dtype=f32)
    assert report.output_error == pytest.approx(relative_error(third.to(f32), third))


def test_a_mask_of_the_dtypes_own_limit_is_no_overflow():
    def masked(x):
        return nn.functional.softmax(dx.where(x > 9, x, -x.dtype.max))

    report = precision.compare(Step(masked), batch())
    assert (report.findings, report.module("").total_error) == ((), 0)


def test_activations_are_not_kept():
    def alive(x):
        counts.append(sum(issubclass(type(each), dx.Tensor) for each in gc.get_objects()))
        return x * 1

    counts = []
    layers = Step(alive), *[Step(lambda x: x * 1) for _ in range(50)], Step(alive)
    precision.compare(nn.Sequential(*layers), batch())
    assert max(counts) - min(counts) < 15


def test_a_report_as_text_json_and_html():
    name = '<img src=x onerror="a">\n[b]&'
    report = precision.compare(nn.Sequential({name: Step(lambda x: x * 1e6)}), batch())
    assert '1. overflow in <img src=x onerror="a">\\n[b]&\n' in str(report)
    assert report.table().splitlines()[0].split()[:3] == ["module", "own", "error"]
    saved = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (saved["output_error"], saved["dtype"], saved["meets_tolerance"]) == (
        "inf",
        "f16",
        False,
    )
    assert saved["findings"][0]["path"] == name
    page = report.to_html(precision.Plan(f16, [name]))
    assert "&lt;img src=x" in page
    assert not any(tag in page for tag in ("<img", "<script", "<link", "http", "url("))


@pytest.mark.parametrize(
    ("error", "message", "arguments", "options"),
    [
        (DTypeError, "must be an nn.Module", (abs, batch()), {}),
        (DTypeError, "the target is one of", (linear(1), batch()), {"dtype": dx.i32}),
        (ArgumentError, "f64 is the reference", (linear(1), batch()), {"dtype": "double"}),
        (ArgumentError, "metric is one of", (linear(1), batch()), {"metric": "mse"}),
        (ArgumentError, "needs logits", (Step(dx.sum), batch()), {"metric": "kl"}),
        (ArgumentError, "tolerance", (linear(1), batch()), {"tolerance": -1}),
        (ArgumentError, "batches is empty", (linear(1),), {"batches": []}),
        (ArgumentError, "one batch, or", (linear(1), batch()), {"batches": [batch()]}),
        (ArgumentError, "need a loss", (linear(1), batch()), {"targets": batch()}),
        (ArgumentError, "even in f64", (Step(dx.log), batch()), {}),
        (DTypeError, "no tensor in it", (Step(lambda x: 1.0), batch()), {}),
        (ShapeError, "does not fit the weight", (linear(1), batch()[:, :3]), {}),
    ],
)
def test_errors(error, message, arguments, options):
    with pytest.raises(error, match=message):
        precision.compare(*arguments, **options)
    assert (dx.ones(1) * 2).dtype is f32


@pytest.mark.parametrize(
    ("spelling", "name"), [("Top_1", "top1"), (" top 1", "top1"), ("CENTRED", "centered")]
)
def test_the_usual_spellings_of_a_metric(spelling, name):
    assert precision.metrics.as_measure("compare", spelling)[0] == name
