"""Published models, ported to f16."""

import json

import pytest

import dfdx_py as dx
from benchmarks.prompts import prompts
from dfdx_py import bf16, f16, f32, f64, models, precision
from dfdx_py.cli import main
from dfdx_py.models.sources import NoAnswerError
from tests.precision.planted import relative_error

pytestmark = pytest.mark.hub


def published(name):
    try:
        model = models.load(name)
        return model, models.example_inputs(name, model)
    except NoAnswerError as error:
        pytest.skip(str(error))


def on_unseen_prompts(name, model, mixed, count):
    """The share of top tokens that agree. Every logit must be finite."""
    agreed = []
    with dx.no_grad():
        for text in prompts(count, seed=1):
            inputs = models.example_inputs(name, model, text)
            logits = mixed(**inputs)
            assert dx.isfinite(logits).all()
            agreed.append((logits.argmax(-1) == model(**inputs).argmax(-1)).flatten())
    return dx.concat(agreed).to(f32).mean().item()


def test_a_plan_for_flan_t5_holds_on_prompts_that_it_never_saw(tmp_path, capsys):
    """It is found on one sentence, which overflows only in the last two blocks."""
    name, saved = "google/flan-t5-small", tmp_path / "mixed.safetensors"
    model, inputs = published(name)
    text = "translate English to German: The garden is beautiful in spring."
    assert main(["port", name, "--text", text, "--json", "--save", str(saved)]) == 0
    first = json.loads(capsys.readouterr().out)["report"]["findings"][0]
    assert (first["path"], first["cause"]) == (
        "encoder.block.6.layer.1.DenseReluDense.wo",
        "overflow",
    )
    plan = precision.Plan.load(saved)
    assert (plan.ranges, plan.proved_length, plan.narrow_work) == ("proved", 512, 1)
    mixed = plan.apply(model).load(saved)
    assert {each.dtype for each in mixed.parameters()} == {f16}
    assert relative_error(mixed(**inputs), model.to(f64)(**inputs)) <= 1e-3
    ids = inputs["input_ids"]
    assert mixed.generate(ids, 8).tolist() == model.generate(ids, 8).tolist()
    assert on_unseen_prompts(name, model, mixed, 20) >= 0.99


def test_distilgpt2_in_bf16_keeps_its_top_tokens_without_wide_weights():
    name = "distilbert/distilgpt2"
    model, inputs = published(name)
    plan = precision.plan(model, **inputs, dtype=bf16)
    assert (plan.meets_tolerance, plan.wide_share) == (True, 0)
    assert on_unseen_prompts(name, model, plan.apply(model), 20) >= 0.95


@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_a_model_that_fits_gets_no_overflow_and_no_wide_weight(name):
    model, inputs = published(name)
    plan = precision.plan(model, **inputs, dtype=f16, tolerance=1e-3)
    assert "overflow" not in {finding.cause for finding in plan.report.findings}
    assert (plan.wide_share, plan.ranges, plan.meets_tolerance) == (0, "proved", True)
