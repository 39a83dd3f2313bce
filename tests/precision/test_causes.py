"""Each kind of fault gets its own cause, at the place where it arises."""

import math
import threading

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, f64, nn, precision
from dfdx_py.errors import DTypeError
from dfdx_py.nn import functional as F
from tests.precision.planted import WIDTH, Holder, Step, batch, healthy, linear, relative_error


@pytest.fixture(autouse=True)
def _seeded():
    dx.manual_seed(0)


def top(report):
    return report.findings[0].path, report.findings[0].cause


# A rounded input


def sinusoid(angles):
    rates = dx.exp(dx.arange(WIDTH // 2, dtype=angles.dtype) * -1.15)
    return dx.concat([dx.sin(angles * rates), dx.cos(angles * rates)], -1)


@pytest.mark.dtypes([bf16, f16])
@pytest.mark.parametrize(
    "embed",
    [
        lambda t: sinusoid(t.to(f32)[:, None]).to(t.dtype),
        lambda t: sinusoid(t[:, None].to(f32)).to(t.dtype),
        lambda t: sinusoid((t.to(f32) / 8 * 9)[:, None]).to(t.dtype),
    ],
)
def test_the_rounding_of_an_input_comes_first(embed, dtype):
    model = nn.Sequential(Step(embed), linear(1), nn.SiLU(), linear(1))
    steps = dx.array([993.3, 941, 829.7, 611.1])
    report = precision.compare(model, steps, dtype=dtype)
    first, wide = report.findings[0], model.to(f64)
    assert (first.stage, first.path, first.cause) == ("input", "0", "rounding")
    rounded = relative_error(wide(steps.to(dtype).to(f64)), wide(steps.to(f64)))
    assert first.impact == pytest.approx(rounded, rel=0.01)
    assert not any(finding.harmless for finding in report.findings)


@pytest.mark.parametrize(("scale", "cause"), [(1e6, "overflow"), (1e-8, "underflow")])
def test_only_the_input_that_does_not_fit_is_named(scale, cause):
    class Two(nn.Module):
        def forward(self, x, extra):
            return x + (extra.to(f32) / scale).to(x.dtype)

    findings = precision.compare(Two(), batch(), extra=batch(1) * scale).findings
    assert (findings[0].subject, findings[0].cause) == ("extra", cause)
    assert "x" not in {finding.subject for finding in findings}


# Masks


def lowest(x, hidden):
    return dx.where(hidden, -x.dtype.max, dx.zeros_like(x))


class Mask(nn.Module):
    def forward(self, x, hidden):
        return lowest(x, hidden)


@pytest.mark.parametrize(
    "attend",
    [
        lambda self, x, hidden: F.softmax(x - 20 + lowest(x, hidden)),
        lambda self, x, hidden: F.softmax(x - 20 - hidden.to(x.dtype) * x.dtype.max),
        lambda self, x, hidden: F.softmax(x - 20 + hidden.to(x.dtype) * -65504.0),
        lambda self, x, hidden: F.log_softmax(lowest(x, hidden) + (x - 40)),
        lambda self, x, hidden: self.softmax(x - 20 + self.mask(x, hidden)),
    ],
)
def test_a_mask_that_overflows_when_it_is_added(attend):
    model = Holder(attend, mask=Mask(), softmax=nn.Softmax(-1))
    hidden = (batch(1) > 0).at[0].set(True)
    assert dx.isnan(model.to(f16)(batch().to(f16), hidden)).any()
    report = precision.compare(model, batch(), hidden)
    assert top(report) == ("", "overflow")
    assert report.findings[0].op in ("add", "subtract")


def test_a_mask_that_overflows_harmlessly_is_not_blamed_for_a_cancellation():
    model = Holder(lambda self, x, hidden: F.softmax(x - 500 + lowest(x, hidden)))
    assert top(precision.compare(model, batch(), batch(1) > 1)) == ("", "cancellation")


def test_small_values_are_not_blamed_for_a_cancellation():
    model = Step(lambda x: ((x / 1e5 + 1) - 1) * 1e4)
    assert top(precision.compare(model, batch())) == ("", "cancellation")


# Choices

CHOOSERS = {
    "argmin": lambda x: (x[:, None] - x[:WIDTH, ::-1] / 50).square().sum(-1).argmin(-1),
    "top_k": lambda x: dx.top_k(dx.sigmoid(x) + 8, 2).indices,
    "argsort": lambda x: dx.argsort(x + 60)[:, 3],
    "greater": lambda x: (x + 100 > 100.2).to(dx.i64),
    "to": lambda x: (dx.sigmoid(x) * 8 + 100).to(dx.i64) - 100,
    "round": lambda x: dx.round(dx.sigmoid(x) * 8 + 60).to(dx.i64) - 60,
}


@pytest.mark.parametrize("op", CHOOSERS)
@pytest.mark.parametrize("is_split", [False, True])
def test_a_changed_choice_is_blamed_where_it_is_made(op, is_split):
    choose, table = CHOOSERS[op], nn.Embedding(WIDTH, 4)
    model = Holder(lambda self, x: dx.take(self.table.weight, choose(x).flatten(), 0), table=table)
    if is_split:
        model = nn.Sequential(Step(choose), table)
    report = precision.compare(model, batch(rows=64), dtype=bf16)
    assert (*top(report), report.findings[0].op) == ("0" if is_split else "", "choice", op)
    assert not any("steep" in finding.message for finding in report.findings)


def test_a_quantizer_makes_a_choice_too():
    report = precision.compare(Step(lambda x: dx.floor(x + 40) - 40), batch(), dtype=bf16)
    assert (*top(report), report.findings[0].op) == ("", "choice", "floor")


def test_a_choice_that_only_earlier_errors_change():
    blur = [Step(lambda x: x * 1.7 / 1.7 * 1.3 / 1.3 * 1.1 / 1.1) for _ in range(3)]
    model = nn.Sequential(*blur, Step(lambda x: x.argmax(-1)), nn.Embedding(2, 4))
    values = 1 + np.arange(127) / 128
    x = dx.array(np.stack([values, values + 1 / 128], 1), dtype=f32)
    assert top(precision.compare(model, x, dtype=bf16)) == ("3", "choice")


def test_a_choice_among_infinities_is_an_overflow():
    model = nn.Sequential(Step(lambda x: (abs(x) * 1e6).argmax(-1)), nn.Embedding(WIDTH, 4))
    assert top(precision.compare(model, batch())) == ("0", "overflow")


# State


def stateful(update, start, times=1, **options):
    def forward(self, x):
        for _ in range(times):
            self.kept.assign(update(self.kept, abs(x).mean(0) + 2))
        return x * 1

    kept = nn.Buffer(dx.full(WIDTH, float(start)), **options)
    return nn.Sequential(linear(1), Holder(forward, kept=kept))


def average(old, new):
    return 0.999 * old + 0.001 * new


@pytest.mark.parametrize(
    ("update", "start", "times"),
    [
        (average, 1, 1),
        (average, 0, 1),
        (average, 1, 300),
        (lambda old, new: (old + (new - old) / 500).detach(), 1, 1),
        (lambda old, new: old + 1, 0, 1),
        (lambda old, new: old.at[:2].add(new[:2]), 0, 1),
        (lambda old, new: old * 0.9995, 1, 1),
    ],
)
def test_state_that_stalls_is_found_from_one_call(update, start, times):
    report = precision.compare(stateful(update, start, times), batch(), dtype=bf16)
    assert [(f.stage, f.path, f.subject) for f in report.findings] == [("state", "1", "1.kept")]
    assert not report.meets_tolerance


@pytest.mark.parametrize(
    ("update", "target", "wide"),
    [
        (lambda old, new: new, bf16, False),
        (lambda old, new: (old + new) / 2, bf16, False),
        (lambda old, new: 0.9 * old + 0.1 * new, f16, False),
        (lambda old, new: dx.maximum(old, new.at[:12].set(0)), bf16, False),
        (lambda old, new: old.at[:2].set(new[:2]), bf16, False),
        (lambda old, new: dx.concat([old[1:], new[:1]]), bf16, False),
        (lambda old, new: old + 1, f32, False),
        (lambda old, new: average(old, new.to(old.dtype)), bf16, True),
    ],
)
def test_state_that_keeps_up_is_no_finding(update, target, wide):
    assert precision.compare(stateful(update, 1, wide=wide), batch(), dtype=target).findings == ()


def test_an_average_moves_under_its_plan():
    model, x = stateful(average, 1), batch()
    models = model.to(f64), model.to(bf16), precision.plan(model, x, dtype=bf16).apply(model)
    for each, dtype in zip(models, (f64, bf16, bf16), strict=True):
        for _ in range(300):
            each(x.to(dtype))
    exact, narrow, planned = (each[1].kept for each in models)
    assert relative_error(planned, exact) < 2e-3 < 0.2 < relative_error(narrow, exact)


def test_the_module_that_computes_an_update_is_named():
    def forward(self, x):
        self.kept.assign(self.blend(self.kept))
        return x * 1

    model = Holder(forward, kept=nn.Buffer(dx.ones(2)), blend=Step(lambda old: average(old, 2)))
    findings = precision.compare(model, batch(), dtype=bf16).findings
    assert [(each.path, each.subject) for each in findings] == [("blend", "kept")]


# Dtypes that `to` does not reach

OUTSIDE = dx.ones(WIDTH)


@pytest.mark.parametrize(
    ("forward", "op", "subject", "advice"),
    [
        (lambda self, x: x + dx.random.normal(x.shape), "normal", None, "dtype=x.dtype"),
        (lambda self, x: self.layer(dx.ones(x.shape) * 2), "ones", None, "dtype=x.dtype"),
        (lambda self, x: x * self.scale, None, "1.scale", "nn.Buffer"),
        (lambda self, x: x * self.tables["a"][None].exp(), None, "1.tables.a", "nn.Buffer"),
        (lambda self, x: x * OUTSIDE, None, None, "nn.Buffer"),
        (lambda self, x: x * (x > 0).to(f32), "to", None, ".to(x.dtype)"),
        (lambda self, x: self.kept.assign(dx.zeros(2)) or x, "zeros", None, "dtype=x.dtype"),
    ],
)
def test_a_tensor_that_stays_f32_is_named(forward, op, subject, advice):
    held = {"scale": dx.ones(WIDTH), "tables": {"a": dx.zeros(WIDTH)}, "layer": linear(1)}
    model = nn.Sequential(linear(1), Holder(forward, kept=nn.Buffer(dx.ones(2)), **held))
    with pytest.raises(DTypeError):
        model.to(f16)(batch().to(f16))
    (finding,) = precision.compare(model, batch()).findings
    assert (finding.path, finding.cause, finding.op, finding.subject) == ("1", "dtype", op, subject)
    assert advice in finding.remedy


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + dx.random.normal(x.shape).to(x.dtype),
        lambda self, x: (x.to(f32) * self.scale).to(x.dtype),
        lambda self, x: x.to(f32) + dx.ones(WIDTH),
    ],
)
def test_values_that_are_wide_on_purpose_are_no_finding(forward):
    model = nn.Sequential(linear(1), Holder(forward, scale=dx.ones(WIDTH)))
    model.to(f16)(batch().to(f16))
    assert precision.compare(model, batch()).findings == ()


def test_every_such_tensor_is_named_on_any_branch():
    def forward(self, x, noisy=None):
        return x * self.scale + (dx.random.uniform(x.shape) if noisy else 0)

    batches = [batch(), (batch(), True)]
    findings = precision.compare(Holder(forward, scale=dx.ones(1)), batches=batches).findings
    assert {each.subject or each.op for each in findings} == {"scale", "uniform"}


# Autocast inside the model


@pytest.mark.parametrize("inner", [bf16, f16])
@pytest.mark.parametrize("in_child", [False, True])
def test_an_autocast_in_forward_is_measured_against_a_wide_reference(inner, in_child):
    def forward(self, x):
        with precision.autocast(inner):
            y = self.layer(x) if in_child else x @ self.layer.weight.T
        return y.to(x.dtype)

    model, x = Holder(forward, layer=linear(1)), batch()
    exact = dx.array(x.to(f64).numpy() @ model.layer.weight.to(f64).numpy().T)
    for dtype in (f16, f32):
        report = precision.compare(model, x, dtype=dtype)
        real = relative_error(model.to(dtype)(x.to(dtype)), exact)
        assert report.output_error == pytest.approx(real)
        assert report.module("").total_error == pytest.approx(real)
    assert top(report) == ("layer" if in_child else "", "rounding")
    assert f"itself runs in {inner}" in report.findings[0].message


def test_an_overflow_under_the_models_autocast():
    model = Step(precision.autocast(f16)(lambda x: (x * 300) @ (x.T * 300)))
    assert top(precision.compare(model, batch(), dtype=f32)) == ("", "overflow")


# Harmless faults


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + 2500 - 2500, "cancellation"),
        (lambda x: dx.sin(x * 2000), "rounding"),
        (lambda x: x * 1e-7, "underflow"),
        (lambda x: (x + 2500 > 2500).to(x.dtype), "choice"),
    ],
)
@pytest.mark.parametrize("count", [1, 12])
def test_a_large_own_error_with_a_small_effect_is_marked_harmless(function, cause, count):
    def forward(self, x):
        return x + dx.stack([each(x) for each in self.sides]).sum(0) * 2e-5

    model = Holder(forward, sides=[Step(function) for _ in range(count)])
    report = precision.compare(model, batch())
    assert report.meets_tolerance
    assert report.module("sides.0").own_error > 0.1
    found = {(each.path, each.cause, each.harmless) for each in report.findings if each.path}
    assert found == {(f"sides.{n}", cause, True) for n in range(count)}


def test_a_fault_is_not_harmless_if_another_batch_feels_it():
    model = Holder(
        lambda self, x, gain: 1 + self.side(x) * gain, side=Step(lambda x: x + 500 - 500)
    )
    report = precision.compare(model, batches=[(batch() / 10, 1e-4), (batch(), 1.0)])
    assert (*top(report), report.findings[0].harmless) == ("side", "cancellation", False)


# Costs and side effects


def test_the_number_of_runs_does_not_grow_with_depth():
    def runs(depth):
        calls = []
        faulty = [Step(lambda x: x + 2500 - 2500) for _ in range(depth)]
        layers = [layer for each in faulty for layer in (each, Step(lambda x: x + 0.9))]
        precision.compare(nn.Sequential(Step(lambda x: calls.append(1) or x), *layers), batch())
        return len(calls)

    assert runs(10) == runs(30)


def test_other_threads_keep_their_random_draws():
    def draw():
        drawn.append(dx.random.uniform(1, dtype=f64).item())

    def meanwhile(x):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return F.dropout(x + 500 - 500) + dx.random.normal(x.shape, dtype=x.dtype)

    drawn, model = [], nn.Sequential(healthy(1), Step(meanwhile))
    dx.manual_seed(1)
    assert math.isfinite(precision.compare(model, batch(), loss=dx.sum).error)
    draw()
    dx.manual_seed(1)
    assert drawn == dx.random.uniform(len(drawn), dtype=f64).tolist()
