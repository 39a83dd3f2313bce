"""Plans for models of tokens hold on tokens that they never saw."""

import math
import warnings

import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, nn, precision
from tests.precision.planted import WIDTH, Step, linear, relative_error

RARE = 99


def language_model(*between):
    """Only the token RARE lines up with a row of `up`, and makes `down` overflow."""
    dx.manual_seed(0)
    table, up, down = nn.Embedding(100, WIDTH), linear(1), linear(1)
    table.weight.assign(table.weight.at[:, 0].set(0).at[RARE].set(dx.eye(WIDTH)[0]))
    up.weight.assign(up.weight.at[0, 0].set(200))
    down.weight.assign(down.weight.at[0, 0].set(200))
    layers = nn.RMSNorm(WIDTH), up, *between, down, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 100)
    return nn.Sequential(table, *layers)


COMMON, EVERY = dx.arange(12).reshape(2, 6), dx.arange(100)[None]


def test_a_plan_holds_on_a_token_that_its_sample_lacks():
    model = language_model()
    assert dx.isnan(model.to(f16)(EVERY)).any()
    plan = precision.plan(model, COMMON)
    assert plan.report.error < 1e-5
    assert "On other inputs 1 module may overflow" in str(plan.report)
    assert (plan.wide, plan.wide_results, plan.wide_operands) == ((), ("3",), ("4",))
    assert (plan.ranges, plan.proved_length, plan.wide_share, plan.narrow_work) == (
        "proved",
        512,
        0,
        1,
    )
    assert "no f16 value overflows on any input of up to 512 tokens" in plan.verdict
    assert relative_error(plan.apply(model)(EVERY), model(EVERY)) < 2e-3


def test_the_report_has_bounds_beside_measured_ranges():
    model = language_model()
    report = precision.compare(model, COMMON, proof_length=64)
    reached = abs(model[:4](EVERY)).max().item()
    assert report.module("3").largest * 100 < 65504 < reached <= report.module("3").bound
    assert report.module("3").bound < 1.02 * reached
    assert report.table().split()[3:6] == ["inherited", "largest", "bound"]
    assert "up to 64 tokens" in report.to_html()


def test_what_cannot_be_proved_is_wide():
    opaque = dx.custom_op(gradient=lambda grad: grad)(lambda x: (x * 1, ()))
    model = language_model(Step(opaque))
    plan = precision.plan(model, COMMON)
    assert plan.report.module("3").bound == math.inf
    assert (plan.wide, plan.wide_operands, plan.ranges) == (("3",), ("4", "5"), "proved")
    assert plan.narrow_work == (WIDTH + 100) / (2 * WIDTH + 100)
    assert precision.plan(model, COMMON, dtype=bf16).ranges == "unchanged"


def test_a_bound_that_grows_with_the_length():
    def model():
        table = nn.Embedding.from_pretrained(dx.full((20, WIDTH), 500.0))
        return nn.Sequential(table, Step(lambda x: x.sum(1)), nn.RMSNorm(WIDTH))

    assert precision.plan(model(), COMMON, proof_length=100).wide == ()
    assert precision.plan(model(), COMMON, proof_length=200).wide == ("1",)
    with pytest.raises(dx.errors.ArgumentError, match="proof_length"):
        precision.plan(model(), COMMON, proof_length=0)


def test_unscaled_fp8_passes_only_if_it_works():
    model = language_model()
    with warnings.catch_warnings(action="ignore"):
        plan = precision.plan(model, COMMON, dtype="fp8_e4m3")
    assert (plan.metric, plan.tolerance) == ("kl", 5e-3)
    assert dx.isfinite(plan.apply(model)(EVERY)).all()


def _norm(x):
    return dx.linalg.vector_norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "normalise",
    [
        lambda x: x / dx.maximum(_norm(x), 1e-12),
        lambda x: x / (_norm(x) + 1e-8),
        lambda x: x / dx.sqrt((x * x).mean(-1, keepdims=True) + 1e-8),
        lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-8),
    ],
)
def test_an_epsilon_that_f16_lacks_still_guards_a_row_of_zeros(normalise):
    dx.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, WIDTH, padding_idx=0), Step(normalise), linear(1))
    plan = precision.plan(model, COMMON + 1, proof_length=16)
    assert (plan.wide, plan.narrow_work, plan.ranges) == (("1",), 1, "proved")
    assert relative_error(plan.apply(model)(EVERY), model(EVERY)) < 2e-3


class MasksOnlyPadding(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.table, self.length = nn.Embedding(100, WIDTH), length

    def forward(self, ids, mask):
        assert self.length in (None, ids.shape[1])
        x = self.table(ids)
        scores = x @ x.swapaxes(1, 2) / WIDTH
        if not mask.all():
            scores = scores + (1 - mask[:, None].to(scores.dtype)) * -1e9
        return nn.functional.softmax(scores, -1) @ x


@pytest.mark.parametrize("length", [None, 6])
def test_the_proof_takes_the_branch_for_padding_that_its_sample_lacks(length):
    dx.manual_seed(0)
    model = MasksOnlyPadding(length)
    plan = precision.plan(model, COMMON, COMMON >= 0, proof_length=16)
    assert dx.isnan(model.to(f16)(COMMON, COMMON > 7)).any()
    assert relative_error(plan.apply(model)(COMMON, COMMON > 7), model(COMMON, COMMON > 7)) < 2e-3


class TakesAMask(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.table, self.mask_dtype = nn.Embedding(100, WIDTH), dtype
        self.attend = nn.Lambda(
            lambda x, bias: nn.functional.softmax(x @ x.swapaxes(1, 2) / WIDTH + bias, -1) @ x
        )

    def forward(self, ids, mask):
        x = self.table(ids)
        dtype = self.mask_dtype or x.dtype
        return self.attend(x, (1 - mask[:, None].to(dtype)) * -dtype.max)


@pytest.mark.parametrize(("of_mask", "wide"), [(dx.f32, ("", "attend")), (None, ())])
def test_a_mask_of_the_lowest_f32_stays_finite_in_bf16(of_mask, wide):
    dx.manual_seed(0)
    model = TakesAMask(of_mask)
    plan = precision.plan(model, COMMON, COMMON >= 0, dtype=bf16, proof_length=16)
    assert plan.wide == wide
    assert relative_error(plan.apply(model)(COMMON, COMMON > 7), model(COMMON, COMMON > 7)) < 1e-2


def test_a_measured_plan_holds_on_a_wholly_masked_row_that_its_sample_lacks():
    def weights(x, mask):
        return nn.functional.softmax(x + (1 - mask.to(x.dtype)) * -x.dtype.max, -1)

    model, x = nn.Lambda(weights), dx.full((2, 6), -20.0)
    plan = precision.plan(model, x, COMMON % 6 < 4)
    assert dx.isnan(model(x.to(f16), COMMON > 7)).any()
    assert dx.isfinite(plan.apply(model)(x.to(f16), COMMON > 7)).all()
