"""Searching for a plan, applying it, and keeping it."""

import copy
import itertools
import json
import pickle
from pathlib import Path

import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, f64, nn, optim, precision
from dfdx_py.errors import ArgumentError, FileFormatError
from dfdx_py.nn import functional as F
from dfdx_py.precision import Plan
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

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "steep"])
def test_a_plan_mends_a_planted_fault_and_widens_little(name):
    (model, path), x = planted(name, 0), batch()
    plan = precision.plan(model, x, dtype=f16, tolerance=4e-3)
    assert plan.error == pytest.approx(
        relative_error(plan.apply(model)(x), model.to(f64)(x.to(f64)))
    )
    assert plan.error <= 4e-3
    widened = {*plan.wide, *plan.wide_operands, *plan.wide_results}
    assert path in widened
    assert len(widened) <= 3
    assert plan.wide_share == (0.2 if FAULTS[name][0] == "weight-range" else 0)
    assert plan.meets_tolerance


def test_a_model_that_needs_nothing_gets_the_empty_plan():
    plan = precision.plan(healthy(), batch(), dtype=bf16)
    assert (plan.wide, plan.wide_share, plan.error) == ((), 0, plan.report.output_error)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_is_near_the_best_of_all_plans(seed):
    dx.manual_seed(seed)
    widths = WIDTH, 200, 4, 30, 8, 100, 6
    model = nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths)))
    x = batch(seed, rows=64)
    reference = model.to(f64)(x.to(f64))
    tolerance = 0.6 * relative_error(model.to(f16)(x.to(f16)), reference)
    sizes = [sum(each.size for each in layer.parameters()) for layer in model]
    best = min(
        sum(sizes[at] for at in chosen)
        for count in range(7)
        for chosen in itertools.combinations(range(6), count)
        if relative_error(Plan(f16, [*map(str, chosen)]).apply(model)(x), reference) <= tolerance
    )
    plan = precision.plan(model, x, tolerance=tolerance)
    assert plan.error <= tolerance
    assert plan.wide_share * sum(sizes) <= 1.5 * best


def test_held_back_batches_check_the_plan():
    model = nn.Sequential(linear(1), Step(lambda x: x * 1e3 / 1e3), linear(1))
    calm = precision.plan(model, batches=[batch(seed) for seed in range(6)])
    assert (calm.wide, calm.batches, calm.held_back, calm.report.batches) == ((), 6, 2, 4)
    wild = precision.plan(model, batches=[*map(batch, range(5)), batch() * 500])
    assert (wild.wide, wild.held_back, wild.meets_tolerance) == (("1",), 1, True)


def test_it_says_when_only_the_wide_model_will_do():
    with pytest.warns(UserWarning, match="Nothing short of the f32 model"):
        plan = precision.plan(healthy(2), batch(), tolerance=1e-6)
    assert (plan.wide_share, plan.meets_tolerance) == (1, False)
    with pytest.warns(UserWarning, match="Not even the f32 model"):
        assert precision.plan(healthy(2), batch(), tolerance=1e-10).error > 1e-10


def test_a_port_to_f32_widens_to_f64():
    model = nn.Sequential(Step(lambda x: x + 1e5 - 1e5), linear(1))
    plan = precision.plan(model, batch(), dtype=f32)
    assert (plan.wide, plan.wide_dtype.name) == (("0",), "f64")


def test_planning_against_another_metric():
    model = nn.Sequential(linear(1), Step(lambda x: x - 200))
    assert precision.plan(model, batch()).wide == ()
    assert precision.plan(model, batch(), metric="centered").wide == ("1",)


class Stream(nn.Module):
    """A residual stream that f16 cannot hold, around layers that it can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, WIDTH)
        self.norm, self.layer = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        stream = self.embedding(ids) * 1e5
        branch = self.layer(self.norm(stream))
        self.seen = stream.dtype, branch.dtype
        return self.head(F.rms_norm(dx.concat([stream + branch]), (WIDTH,)))


STREAM_PLAN = Plan(f16, ["", "norm", "head"])


def test_a_plan_covers_a_modules_own_ops_and_not_its_childrens(device):
    model = Stream().to(device)
    mixed = STREAM_PLAN.apply(model)
    ids = dx.arange(10, device=device)
    assert relative_error(mixed(ids), model(ids)) < 1e-3
    assert (mixed.seen, model.seen) == ((f32, f16), (f32, f32))
    assert (mixed.layer.weight.dtype, mixed.layer.dtype, model.layer.weight.dtype) == (
        f16,
        f16,
        f32,
    )
    assert mixed.head.weight is mixed.embedding.weight
    assert mixed.head.weight.dtype is f32
    assert Plan(f16).apply(model).norm.running_var.dtype is f32
    with pytest.raises(dx.errors.DTypeError, match="dtypes differ"):
        mixed(ids) + dx.ones(1, dtype=f16, device=device)


def test_an_applied_plan_trains_copies_saves_and_loads(tmp_path):
    model, ids = Stream(), dx.arange(10)
    mixed, labels = STREAM_PLAN.apply(model), ids[::-1]
    optimizer = optim.Adam(mixed.parameters(), lr=0.1)
    losses = []
    for _ in range(30):
        losses.append(F.cross_entropy(dx.checkpoint(mixed, ids), labels))
        grads = losses[-1].backward()
        optimizer.step(grads)
    assert losses[-1].item() < losses[0].item() / 4
    assert grads[mixed.layer.weight].dtype is f16
    expected, path = mixed.eval()(ids).tolist(), tmp_path / "mixed.safetensors"
    STREAM_PLAN.save_model(mixed, path)
    assert dx.io.load(path)["layer.weight"].dtype is f16
    loaded = Plan.load(path).apply(Stream()).load(path).eval()
    for twin in (loaded, copy.deepcopy(mixed), pickle.loads(pickle.dumps(mixed))):
        assert (twin(ids).tolist(), twin.seen) == (expected, (f32, f16))
    plain = mixed.to(f64)
    assert (plain(ids).dtype, plain.seen) == (f64, (f64, f64))


def test_a_plan_file(tmp_path):
    model, _ = planted("offset", 0)
    plan = precision.plan(model, batch(), tolerance=4e-3)
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    text = (tmp_path / "plan.json").read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "edited").write_text(text, encoding, newline="\r\n")
        assert Plan.load(tmp_path / "edited") == plan
    with pytest.raises(ArgumentError, match="made for another model"):
        Plan(f16, ["0", "missing"]).apply(model)


def test_format_version_1_still_opens():
    plan = Plan.load(FIXTURES / "version_1.json")
    assert (plan.dtype.name, plan.wide, plan.error) == ("f16", ("", "norm", "head"), 2.5e-4)
    assert "With 3 modules in f32 (41% of the parameters)" in str(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade dfdx_py"),
        ({"format": "other"}, "lacks the entries"),
        ({"dtype": "f17"}, "the target is one of"),
        ({"wide": "head", "wyde": []}, "'wide' cannot be 'head'; 'wyde' is unknown"),
        ({"error": 10**400}, "'error' cannot be 1000"),
        ({"tolerance": float("nan"), "wide_share": 2}, "cannot be nan; 'wide_share' cannot be 2"),
        ({"wide": [1]}, "list of module paths"),
        (None, "it is not JSON"),
    ],
)
def test_a_damaged_plan_file(tmp_path, change, message):
    text = (FIXTURES / "version_1.json").read_text()
    (tmp_path / "bad").write_text(json.dumps(json.loads(text) | change) if change else text[:50])
    with pytest.raises(FileFormatError, match=f"bad: .*{message}"):
        Plan.load(tmp_path / "bad")


def test_a_slice_of_a_planned_sequence_keeps_its_dtypes():
    mixed = Plan(f16, ["2"]).apply(healthy(2))
    assert (mixed[:3](batch()).dtype, mixed[:2](batch()).dtype) == (f32, f16)


def test_a_cache_that_is_filled_already():
    class Attends(nn.Module):
        def forward(self, x, cache):
            return F.scaled_dot_product_attention(x, *cache.update(x, x))

    cache = nn.KVCache()
    cache.update(batch(1)[None], batch(2)[None])
    assert 0 < precision.compare(Attends(), batch()[None], cache).output_error < 2e-3
    assert cache.length == len(batch())
