"""The norm of gradients, clipping, and Gradients.map."""

import copy

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import Cpu, f16, f32, f64, optim
from dfdx_py.errors import ArgumentError, DTypeError, GradientError, ShapeError
from tests.optim.helpers import gradients, parameter
from tests.support.compare import assert_close, assert_same, exact, rounded, smallest


def with_gradients(values, dtype, device):
    weights = [parameter(np.zeros(np.shape(each)), dtype, device) for each in values]
    return weights, gradients(*zip(weights, values, strict=True))


def test_norm_and_clipping_across_the_whole_range(dtype, device):
    rng = np.random.default_rng(0)
    # Also on both sides of the sizes at which the sum changes its unit.
    edge = 2.0**360 if dtype is f64 else 2.0**44
    edges = [] if dtype is f16 else [edge * 1.5, 1.5 / edge]
    for size in [*np.geomspace(smallest(dtype) * 8, dtype.max / 2, 12), dtype.max, *edges]:
        shapes = [(37,), (), (0, 2), (2, 3)]
        values = [rounded(size * rng.uniform(-1, 1, shape), dtype) for shape in shapes]
        weights, grads = with_gradients([x.astype(float) for x in values], dtype, device)
        norm = np.sqrt(sum((x * x).sum() for x in values))
        measured = optim.grad_norm(grads)
        assert (measured.dtype, measured.device) == (dtype.compute, device)
        assert_close(measured, norm, ulps=4)
        for limit in (1e-3, float(size) / 2):
            clipped = optim.clip_grad_norm(copy.copy(grads), limit)
            for weight, given in zip(weights, values, strict=True):
                assert_close(clipped[weight], given * min(1, limit / norm), ulps=6)
                assert_same(grads[weight], given)


@pytest.mark.dtypes([f16])
def test_clipping_a_gradient_whose_square_is_out_of_range(dtype, device):
    (weight,), grads = with_gradients([[600, 800]], dtype, device)
    assert_same(optim.clip_grad_norm(grads, 1)[weight], rounded([0.6, 0.8], f16))


@pytest.mark.parametrize(("values", "limit"), [([0.375, -0.5], 0.625), ([0, -0.0], 1), ([0, 0], 0)])
def test_gradients_within_the_limit_keep_their_bits(values, limit, dtype, device):
    (weight,), grads = with_gradients([values], dtype, device)
    assert_same(optim.clip_grad_norm(grads, limit)[weight], values)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_non_finite_gradients_cannot_pass_for_finite_ones(bad, dtype, device):
    weights, grads = with_gradients([[1, -bad], [dtype.max, 0]], dtype, device)
    assert_same(optim.grad_norm(grads), bad)
    clipped = optim.clip_grad_norm(grads, 1)
    assert all(np.isnan(exact(clipped[weight])).all() for weight in weights)


def test_clipping_by_value(dtype, device):
    values = [-np.inf, -3, 0.25, 3, np.nan]
    (weight,), grads = with_gradients([values], dtype, device)
    assert_same(
        optim.clip_grad_value(copy.copy(grads), 0.5)[weight], [-0.5, -0.5, 0.25, 0.5, np.nan]
    )
    assert_same(grads[weight], values)


def test_clipping_reads_nothing_back(device, monkeypatch):
    weights = [parameter([0], dtype, device) for dtype in (f16, f64)]
    grads = gradients((weights[0], [3]), (weights[1], [4]))
    with monkeypatch.context() as patch:
        patch.delattr(dx.Tensor, "item")
        patch.setattr(type(device), "to_numpy", None)
        norm, clipped = optim.grad_norm(grads), optim.clip_grad_norm(grads, 1.25)
    assert (norm.dtype, norm.item()) == (f64, 5)
    assert [clipped[weight].item() for weight in weights] == [0.75, 1]


def test_gradients_on_several_devices():
    weights = [parameter([0], f32, dx.device(name)) for name in ("cpu", "numpy")]
    clipped = optim.clip_grad_norm(gradients((weights[0], [3]), (weights[1], [4])), 1.25)
    assert [(clipped[w].device, clipped[w].item()) for w in weights] == [
        (weights[0].device, 0.75),
        (weights[1].device, 1),
    ]


def test_params_leaves_out_the_gradient_of_a_traced_input():
    weight, x = parameter([100], f32, Cpu()), dx.array([2.0]).traced()
    grads = (weight * x).sum().backward()
    assert optim.grad_norm(grads, params=[weight, weight]).item() == 2
    for clip in (optim.clip_grad_norm, optim.clip_grad_value):
        clipped = clip(grads, 1, params=iter([weight]))
        assert (clipped[weight].item(), clipped[x].item()) == (1, 100)


@pytest.mark.dtypes([f16])
@pytest.mark.parametrize(
    "shrink",
    [
        lambda grads: grads.map(lambda g: g * 2**-30),
        lambda g: optim.clip_grad_norm(copy.copy(g), 2**-30),
    ],
)
def test_scaled_gradients_reach_the_step_unrounded(shrink, dtype, device):
    (weight,), grads = with_gradients([[1]], dtype, device)
    optim.SGD([weight], lr=2**30).step(shrink(grads))
    assert (weight.item(), grads[weight].item()) == (-1, 1)


def test_misuse_is_refused():
    weights, grads = with_gradients([[1, 2]], f32, Cpu())
    with pytest.raises(DTypeError, match=r"loss\.backward\(\) returns, got list"):
        optim.clip_grad_norm(weights, 1)
    with pytest.raises(ArgumentError, match="max_norm must be"):
        optim.clip_grad_norm(grads, -1)
    with pytest.raises(ArgumentError, match="clip_value must be"):
        optim.clip_grad_value(grads, np.nan)
    with pytest.raises(GradientError, match="none of the parameters"):
        optim.grad_norm(grads, params=[parameter([1], f32, Cpu())])
    with pytest.raises(ShapeError, match="like the gradient"):
        grads.map(dx.sum)
    with pytest.raises(DTypeError, match="dtypes differ"):
        grads.map(lambda grad: grad.to(f64))


@pytest.mark.parametrize(
    ("clip", "expected"),
    [(optim.clip_grad_norm, [-1.5, -2]), (optim.clip_grad_value, [-2.5, -2.5])],
)
def test_clipping_counts_when_its_result_is_discarded(clip, expected, device):
    weight = parameter([0, 0], f32, device)
    grads = gradients((weight, [3, 4]))
    clip(grads, 2.5)
    optim.SGD([weight], lr=1).step(grads)
    assert weight.tolist() == expected


@pytest.mark.parametrize("limit", [1, 100])
def test_the_norm_and_clipping_of_traced_gradients_can_be_differentiated(limit):
    def measures(a, b):
        def grads():
            return (a * a * b).sum().backward(create_graph=True)

        by_norm, by_value = (
            optim.clip_grad_norm(grads(), limit),
            optim.clip_grad_value(grads(), limit),
        )
        return optim.grad_norm(grads()), by_norm[a], by_value[b]

    a, b = parameter([0.5, 2], f64, Cpu()), parameter([3, -1], f64, Cpu())
    assert measures(a, b)[0].item() == pytest.approx(np.linalg.norm([3, -4, 0.25, 4]))
    dx.gradcheck(measures, a, b, order=1)
