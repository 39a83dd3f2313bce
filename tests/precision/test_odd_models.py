"""Models that do more than chain layers."""

import json
import math

import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, models, nn, precision
from dfdx_py.errors import ArgumentError, NonFiniteError
from dfdx_py.nn import functional as F
from tests.precision.planted import WIDTH, Holder, Step, batch, linear, relative_error


def top(report):
    return report.findings[0].path, report.findings[0].cause


def test_a_dtype_taken_from_the_input_is_the_modules_own():
    def positions(x):
        return x + dx.sin(dx.arange(5000, 5000 + WIDTH, dtype=x.dtype))

    for model in (nn.Sequential(Step(positions)), nn.Sequential(linear(1), Step(positions))):
        assert top(precision.compare(model, batch())) == (str(len(model) - 1), "rounding")
    assert relative_error(precision.Plan(f16, ["1"]).apply(model)(batch()), model(batch())) < 1e-3


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: (x + 500 - 500).detach(), "cancellation"),
        (lambda x: x * (1e6 / (x * 1e6).max().item()), "overflow"),
        (lambda x: x if ((x * 0).sum() + 1.0001 > 1).item() else -x, "choice"),
    ],
)
def test_a_fault_that_leaves_its_module_outside_any_op(function, cause):
    model = nn.Sequential(linear(1), Step(function), linear(1))
    assert top(precision.compare(model, batch())) == ("1", cause)


def test_spread_rounding_is_blamed_where_the_output_feels_it():
    """Seven modules have a larger own error than the last, which alone rounds a large mean."""
    layers = [Step(lambda x: x * 1.1 / 1.1 * 1.3 / 1.3) for _ in range(7)]
    model = nn.Sequential(*layers, Step(lambda x: x - 66))
    report = precision.compare(model, batch(), metric="centered")
    assert [finding.path for finding in report.findings] == ["7"]


def test_experts_chosen_by_a_mask_that_rounding_flips():
    def routed(self, x):
        chosen = x[:, 0] > 1
        return x.at[chosen].add(self.expert(x[chosen]))

    x = batch().at[0, 0].set(1.0001).at[1:3, 0].set(2)
    assert top(precision.compare(Holder(routed, expert=linear(1)), x)) == ("", "choice")


def test_no_run_sees_what_another_left_in_an_input_or_the_model():
    def remembering(self, x, past, cache):
        past.append(x)
        self.seen.append(x)
        return dx.concat([*past, *self.seen, *cache.update(x * 1, x * 2)])

    model, past, cache = Holder(remembering, seen=[]), [], nn.KVCache()
    report = precision.compare(model, batches=[(batch(n), past, cache) for n in range(2)])
    assert report.output_error < 1e-3
    assert (past, model.seen, cache.length) == ([], [], 0)


def test_a_forward_pass_that_takes_a_gradient():
    def slope(self, x):
        x = x.traced()
        return dx.tanh(self.layer(x)).sum().backward()[x]

    assert 0 < precision.compare(Holder(slope, layer=linear(1)), batch()).output_error < 2e-3


def test_gradients_through_a_checkpointed_function():
    model = Holder(lambda self, x: dx.checkpoint(dx.tanh, self.layer(x)), layer=linear(1))
    assert 0 < precision.compare(model, batch(), loss=dx.sum).training.gradient_error < 2e-3


def test_a_closure_over_the_original_is_refused():
    layer = linear(1)
    with pytest.raises(ArgumentError, match=r"still uses the original's layer\.weight"):
        precision.plan(Holder(lambda self, x: layer(x), layer=layer), batch())


def test_integer_outputs_as_json():
    report = precision.compare(Step(lambda x: x.argmax(-1)), dx.array([[1, 1.0001], [1, 2]]))
    assert json.loads(report.to_json())["error"] == 0.5


def test_a_model_without_ops_needs_nothing_wide():
    assert precision.plan(nn.Identity(), batch()).meets_tolerance


def test_the_report_of_a_plan_covers_a_held_back_batch_that_failed():
    model = nn.Sequential(linear(1), Step(lambda x: x * 1e3 / 1e3))
    found = precision.plan(model, batches=[batch(), batch(1), batch(2) * 300])
    assert (found.wide, top(found.report)) == (("1",), ("1", "overflow"))


def test_generating_with_the_rotary_embedding_in_another_dtype():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = models.Llama(models.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
    mixed = precision.Plan(f16, ["model.layers.0.self_attn"]).apply(model)
    assert mixed.generate(dx.array([[3, 4]]), 1).shape == (1, 3)


def test_attention_is_a_product_with_or_without_its_weights():
    layer, x = nn.MultiheadAttention(WIDTH, 2), batch()
    with precision.autocast(bf16, wide=["linear"]):
        assert layer(x, x, x, need_weights=True)[1].dtype is bf16


@pytest.mark.parametrize("function", [dx.log, lambda x: dx.log(x) + 1])
def test_an_anomaly_in_a_lambda_has_its_path(function):
    model = nn.Sequential(nn.Lambda(dx.tanh), nn.Lambda(function), nn.Lambda(dx.exp))
    with pytest.raises(NonFiniteError, match="log, in 1, a Lambda"), precision.detect_anomaly():
        model(batch())


def test_a_mask_does_not_excuse_an_overflow_beside_it():
    with precision.detect_anomaly():
        scores = dx.array([-math.inf, 100], dtype=f32) * 2
        assert F.softmax(scores).tolist() == [0, 1]
        with pytest.raises(NonFiniteError, match="exp, outside any module, made an infinity"):
            dx.exp(scores)


def test_a_model_without_a_backward_pass_is_planned():
    def refuse(grad):
        raise NotImplementedError

    double = dx.custom_op(gradient=refuse)(lambda x: (x * 2, ()))
    model = nn.Sequential(linear(1), Step(double), linear(1))
    assert precision.plan(model, batch(), tolerance=4e-4).error <= 4e-4


def test_a_model_that_samples_from_logits_that_overflow_is_still_measured():
    def sample(module, x):
        logits = x * 1e6
        return logits + dx.random.categorical(logits).to(x.dtype)[..., None]

    assert top(precision.compare(Holder(sample), batch(), dtype=f16))[1] == "overflow"
