"""The causes in a report on an imported model, held to what PyTorch really does."""

import copy

import pytest
import torch
from torch import nn

import dfdx_py as dx
from dfdx_py import bf16, f16, interop, precision
from tests.interop.peer import Fn, error, fn, normal


def compared(module, *inputs, **options):
    ours = [dx.array(x.numpy()) for x in inputs]
    return precision.compare(interop.from_torch(module, *inputs), *ours, **options)


def top(report):
    return report.findings[0].path, report.findings[0].cause


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("widen", [lambda t: t.float()[:, None], lambda t: t[:, None].float()])
def test_the_rounding_of_timesteps_comes_first(widen):
    def embed(t):
        angles = widen(t) * torch.exp(torch.arange(8).float() * -1.15)
        return torch.cat([angles.sin(), angles.cos()], -1).to(t.dtype)

    module = nn.Sequential(fn(embed), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 4))
    steps = torch.tensor([993.3, 941, 829.7, 611.1])
    first = compared(module, steps, dtype=bf16).findings[0]
    assert (first.stage, first.path) == ("input", "0")
    real = error(module(steps.bfloat16().float()), module(steps))
    assert first.impact == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize(
    "mask",
    [
        lambda x, hidden: hidden.to(x.dtype) * torch.finfo(x.dtype).min,
        lambda x, hidden: torch.zeros_like(x).masked_fill(hidden, torch.finfo(x.dtype).min),
    ],
)
def test_a_mask_that_overflows_when_it_is_added(mask):
    module = Fn(lambda self, x, hidden: (x - 20 + self.mask(x, hidden)).softmax(-1), mask=fn(mask))
    x, hidden = normal(4, 8), torch.ones(4, 8).triu().bool()
    assert module(x.half(), hidden).isnan().any()
    assert top(compared(module, x, hidden)) == ("", "overflow")


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: (x[:, None] - x[:16].flip(1) / 50).square().sum(-1).argmin(-1),
        lambda x: (x.sigmoid() + 8).topk(2).indices,
        lambda x: (x + 60).sort().indices,
    ],
)
def test_a_changed_choice(choose):
    module = nn.Sequential(fn(choose), nn.Embedding(16, 4))
    assert top(compared(module, normal(64, 16), dtype=bf16)) == ("0", "choice")


class Average(nn.Module):
    def __init__(self, update, start):
        super().__init__()
        self.update = update
        self.register_buffer("kept", torch.full((4,), start))

    def forward(self, x):
        self.update(self.kept, x.abs().mean(0).detach() + 2)
        return x * 1


@pytest.mark.parametrize(
    ("update", "start"),
    [
        (lambda old, new: old.copy_(0.999 * old + 0.001 * new), 1.0),
        (lambda old, new: old.mul_(0.999).add_(new, alpha=0.001), 0.0),
        (lambda old, new: old.lerp_(new, 0.001), 1.0),
        (lambda old, new: old.add_(1), 0.0),
    ],
)
def test_state_that_stalls(update, start):
    module = nn.Sequential(nn.Linear(4, 4), Average(update, start), nn.BatchNorm1d(4))
    findings = compared(module, normal(8, 4), dtype=bf16).findings
    assert [(f.stage, f.path, f.subject) for f in findings] == [("state", "1", "1.kept")]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda d: (d.exp() - d - 1).clamp(max=10), "overflow"),
        (lambda d: torch.where(d > 5, d, d.exp().log1p()), "overflow"),
        (lambda d: (d.abs() ** 5).clamp(max=10), "overflow"),
        (lambda d: (d * d * d * d * d).clamp(-10, 10), "overflow"),
        (lambda d: (-d).exp().log().clamp(min=-5), "underflow"),
        (lambda d: d.clamp(max=2).exp() - d - 1, None),
        (lambda d: (d * 1e4).clamp(-10, 10), None),
        (lambda d: d.square().clamp(max=10), None),
    ],
)
def test_a_gradient_that_is_nan_only_in_pytorch(function, cause):
    module = nn.Sequential(Fn(lambda self, x: x + self.shift, shift=nn.Parameter(torch.zeros(8))))
    module.append(fn(function))
    d = torch.linspace(-2, 27, 8)
    half = copy.deepcopy(module).half()
    half(d.half()).float().mean().backward()
    assert bool(half[0].shift.grad.isnan().any()) == (cause is not None)
    findings = compared(module, d, dtype=f16, loss=dx.mean).findings
    found = [(f.path, f.cause) for f in findings if f.stage == "gradient" and "NaN" in f.message]
    assert found == ([("1", cause)] if cause else [])


def test_an_imported_model_casts_for_itself():
    module = Fn(lambda self, x: x * self.scale + torch.ones(4), scale=torch.ones(4))
    assert compared(module, normal(2, 4)).findings == ()


def test_a_plan_keeps_an_epsilon_that_its_sample_does_not_need():
    unit = fn(lambda x: nn.functional.normalize(x, dim=-1))
    module = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), unit, nn.Linear(8, 4))
    plan, ids = interop.plan(module, torch.arange(1, 9)[None], proof_length=16), torch.arange(8)
    assert copy.deepcopy(module).half()(ids).isnan().any()
    assert error(interop.apply_to_torch(plan, module)(ids), module(ids)) < 2e-3


@pytest.mark.parametrize(
    ("first", "place"),
    [
        (lambda: Fn(lambda self, x: x @ self.table, table=torch.eye(4)), "0"),
        (lambda: fn(lambda x: x + torch.ones(4)), "1"),
    ],
)
def test_a_tensor_that_half_leaves_behind(first, place):
    module, x = nn.Sequential(first(), nn.Linear(4, 4)), normal(2, 4)
    with pytest.raises(RuntimeError):
        copy.deepcopy(module).half()(x.half())
    plan = interop.plan(module, x)
    assert top(plan.report) == (place, "dtype")
    assert plan.meets_tolerance
    assert not plan.report.meets_tolerance
    assert error(interop.apply_to_torch(plan, module)(x.half()), module(x)) < 2e-3


class Assigned(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.ones(4))

    def forward(self, x):
        before, self.kept = self.kept, 0.999 * self.kept + 0.001 * (x.detach().abs().mean(0) + 2)
        return x * 1, before


def test_a_buffer_that_a_submodule_assigns_moves_under_its_plan():
    module, x = nn.Sequential(nn.Linear(4, 4), Assigned()), normal(8, 4)
    model, plan = interop.from_torch(module, x), interop.plan(module, x, dtype=bf16)
    assert [(f.stage, f.subject) for f in plan.report.findings] == [("state", "1.kept")]
    mixed = interop.apply_to_torch(plan, module)
    for _ in range(30):
        expected, found, ours = module(x)[1], mixed(x)[1], model(dx.array(x.numpy()))[1]
    assert expected.min() > 1.03
    assert error(found, expected) < 1e-3
    assert ours.tolist() == pytest.approx(expected.tolist(), rel=1e-6)
