"""What a step touches, and what it leaves alone."""

import copy
import pickle

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, f64, nn, optim
from dfdx_py.errors import ArgumentError, DTypeError, GradientError
from tests.optim.helpers import adam, gradients, parameter
from tests.support.compare import assert_close, exact


def test_earlier_views_and_copies_keep_their_values(dtype, device):
    layer = nn.Linear[dtype, device](2, 2)
    opt = optim.Adam(layer.parameters(), lr=0.25)
    taken = []
    for _ in range(3):
        weight = layer.weight
        views = weight.detach(), weight.T.T, layer.state_dict()["weight"], weight.to(dtype)
        taken.append((weight.tolist(), views))
        opt.step(weight.sum().backward())
    for values, views in taken:
        assert values != layer.weight.tolist()
        assert all(view.tolist() == values for view in views)


def test_a_shared_numpy_array_is_never_written():
    values = np.ones(3, np.float32)
    weight = nn.Parameter(dx.array(values, copy=False))
    optim.SGD([weight], lr=0.25).step(weight.sum().backward())
    assert (values.tolist(), weight.tolist()) == ([1] * 3, [0.75] * 3)


def test_backward_over_a_stepped_parameter_raises(dtype, device):
    weight = parameter([1], dtype, device)
    stale = (weight * weight).sum()
    optim.SGD([weight]).step(gradients((weight, [1])))
    with pytest.raises(GradientError, match="overwritten"):
        stale.backward()


def test_frozen_and_unreached_parameters_are_not_even_decayed(dtype, device):
    stepped, frozen, unreached = weights = [parameter([1], dtype, device) for _ in range(3)]
    opt = optim.SGD(weights, lr=0.25, weight_decay=1)
    grads = gradients((stepped, [1]), (frozen, [1]))
    frozen.freeze()
    opt.step(grads)
    assert (stepped.item(), frozen.item(), unreached.item()) == (0.5, 1, 1)
    opt.step(gradients((frozen.freeze(False), [1])))
    assert (stepped.item(), frozen.item()) == (0.5, 0.5)


def test_each_parameter_counts_its_own_steps(dtype, device):
    early, late = parameter([1], dtype, device), parameter([1], dtype, device)
    opt = optim.Adam([early, late], lr=0.125)
    opt.step(gradients((early, [3])))
    opt.step(gradients((early, [-1]), (late, [2])))
    assert_close(early, adam(exact([1]), exact([[3], [-1]]), lr=0.125), ulps=2)
    assert_close(late, adam(exact([1]), exact([[2]]), lr=0.125), ulps=2)


@pytest.mark.parametrize("writer", ["assign", "load_state_dict", "another optimizer"])
def test_a_write_from_elsewhere_refreshes_the_master_copy(writer, dtype, device):
    layer = nn.Linear[dtype, device](1, 1, bias=False)
    weight = layer.weight
    weight.assign(dx.ones_like(weight))
    opt = optim.SGD([weight], lr=0.25)
    opt.step(gradients((weight, [[1]])))
    if writer == "assign":
        weight.assign(dx.full_like(weight, 4))
    elif writer == "load_state_dict":
        layer.load_state_dict({"weight": dx.array([[4.0]])})
    else:
        optim.SGD([weight], lr=1).step(gradients((weight, [[-3.25]])))
    opt.step(gradients((weight, [[1]])))
    assert weight.item() == 3.75


def test_the_learning_rate_can_change_between_steps(dtype, device):
    weight = parameter([1], dtype, device)
    opt = optim.SGD([weight], lr=0.25)
    opt.step(gradients((weight, [1])))
    opt.lr *= 2
    opt.step(gradients((weight, [1])))
    assert (opt.lr, weight.item()) == (0.5, 0.25)


def test_one_launch_for_each_dtype_and_device_and_no_new_formula(device, monkeypatch):
    launches = []
    update = type(device).update

    def counted(self, formula, updates, compute):
        launches.append((formula, len(updates), compute))
        update(self, formula, updates, compute)

    monkeypatch.setattr(type(device), "update", counted)
    weights = [parameter([1], dtype, device) for dtype in (f64, f16, f64, f32, f16, f16)]
    grads = gradients(*((weight, [1]) for weight in weights))
    optim.Adam(weights, lr=0.25, eps=0).step(grads)
    assert [launch[1:] for launch in launches] == [(2, f64), (3, f32), (1, f32)]
    assert [weight.item() for weight in weights] == pytest.approx([0.75] * 6, rel=f32.eps)
    groups = [{"params": weights[:2], "lr": 0.1}, {"params": weights[2:]}]
    optim.Adam(groups, lr=0.5, betas=(0.5, 0.5)).step(grads)
    assert launches[:3] == launches[3:]
    # Decay and maximizing share one longer formula.
    optim.Adam(weights, weight_decay=1).step(grads)
    optim.AdamW(weights, weight_decay=0.5, maximize=True).step(grads)
    assert launches[6:9] == launches[9:]


def test_parameters_on_several_devices():
    weights = [parameter([1], f32, dx.device(name)) for name in ("cpu", "numpy")]
    optim.SGD(weights, lr=0.25).step(gradients(*((weight, [1]) for weight in weights)))
    assert [(w.device.name, w.item()) for w in weights] == [("cpu", 0.75), ("numpy", 0.75)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_resumes_with_the_same_state_and_master_copy(duplicate, dtype, device):
    start = np.linspace(1, 2, 33)
    weight = parameter(start, dtype, device)
    opt = optim.Adam([weight], lr=3e-3)
    for value in (1, 2):
        opt.step(gradients((weight, np.full(33, value))))
    pairs = [(weight, opt), duplicate((weight, opt))]
    for each, its_opt in pairs:
        for value in (-1, 3):
            its_opt.step(gradients((each, np.full(33, value))))
    assert pairs[1][0] is not weight
    assert pairs[1][0].tolist() == weight.tolist()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optim.SGD, {"lr": -1}, "lr must be finite and at least 0"),
        (optim.SGD, {"lr": np.nan}, "lr must be finite"),
        (optim.SGD, {"momentum": -0.5}, "momentum must be"),
        (optim.SGD, {"dampening": 2}, "dampening must be"),
        (optim.SGD, {"weight_decay": -1}, "weight_decay must be"),
        (optim.SGD, {"nesterov": True}, "nesterov needs a momentum"),
        (optim.SGD, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "no dampening"),
        (optim.Adam, {"betas": (0.9, 1)}, "to below 1"),
        (optim.Adam, {"betas": 0.9}, "two numbers"),
        (optim.Adam, {"eps": -1}, "eps must be"),
        (optim.AdamW, {"weight_decay": -1}, "AdamW: weight_decay must be"),
        (optim.RMSprop, {"alpha": 1.5}, "alpha must be finite and at least 0 and at most 1"),
        (optim.LBFGS, {"history_size": 0}, "history_size must be at least 1"),
        (optim.LBFGS, {"max_eval": 0}, "max_eval must be at least 1"),
        (optim.LBFGS, {"line_search_fn": "wolfe"}, "'strong_wolfe' or None"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises(ArgumentError, match=message):
        kind(nn.Linear(1, 1).parameters(), **options)


def test_what_cannot_be_trained_is_refused():
    layer = nn.Linear[bf16](1, 1)
    for params, message in [
        (layer, "cannot be a Linear"),
        (layer.weight, "cannot be a Parameter"),
        (nn.Sequential(layer), "holds a Linear"),
        (layer.named_parameters(), "holds a tuple"),
        ([dx.ones(1).traced()], "holds a Tensor"),
        ({layer.weight, layer.bias}, "cannot be a set"),
        ([{"param": [layer.weight]}], "with the key 'params'"),
        ([{"params": [layer.weight]}, layer.bias], "must be a dict"),
    ]:
        with pytest.raises(DTypeError, match=message):
            optim.SGD(params)
    with pytest.raises(ArgumentError, match="empty"):
        optim.Adam(nn.ReLU().parameters())


def test_misuse_of_an_optimizer_is_refused():
    opt = optim.SGD(nn.Linear(1, 1).parameters(), lr=0.5)
    with pytest.raises(DTypeError, match=r"loss\.backward\(\) returns, got Tensor"):
        opt.step(dx.ones(1))
    with pytest.raises(ArgumentError, match="lr"):
        opt.lr = np.inf
    with pytest.raises(AttributeError):
        opt.momentum = 0.9
    assert opt.lr == 0.5


def test_an_optimizer_made_before_a_conversion_says_so():
    layer = nn.Linear(1, 1)
    wide = layer.to(f64)
    with pytest.raises(GradientError, match=r"SGD.step: .* returns a new model"):
        optim.SGD(layer.parameters()).step(wide.weight.sum().backward())
    with pytest.raises(GradientError, match=r"LBFGS.step: none of the parameters"):
        optim.LBFGS(layer.parameters()).step(wide.weight.sum)


@pytest.mark.dtypes([bf16, f16])
def test_small_steps_add_up_in_elements_that_an_assignment_leaves_alone(dtype, device):
    weight = parameter([1, 1], dtype, device)
    opt = optim.SGD([weight], lr=dtype.eps / 8)
    for _ in range(8):
        opt.step(gradients((weight, [1, -9])))
        weight.assign(dx.clip(weight, 0, 1))
    assert weight.tolist() == [1 - dtype.eps, 1]


@pytest.mark.parametrize("kind", [optim.SGD, optim.LBFGS])
def test_a_layer_that_was_converted_after_the_optimizer_was_made_is_not_skipped(kind):
    a, b, unused = nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1)
    opt = kind([*a.parameters(), *b.parameters(), *unused.parameters()])
    a, _ = a.to(f64).to(dx.device("numpy")), unused.to(f64)
    before = b.weight.item()

    def loss():
        return a.weight.square().sum().to(f32).to(dx.Cpu()) + b.weight.square().sum()

    def step():
        opt.step(loss if kind is optim.LBFGS else loss().backward())

    with pytest.raises(GradientError, match="create the optimizer after that call"):
        step()
    assert b.weight.item() == before
    a.freeze()
    step()
    optim.SGD(a.freeze(False).parameters())  # Now the copy is another optimizer's business.
    step()
    assert b.weight.item() != before


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: setattr(model[1], "bias", nn.Parameter(dx.ones(1))),
        lambda model: setattr(model, "1", nn.Linear(1, 1)),
    ],
)
def test_what_replaced_a_trained_parameter_is_not_skipped(replace):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    opt = optim.SGD(model.parameters())
    replace(model)
    with pytest.raises(GradientError, match="after replacing layers"):
        opt.step(model(dx.ones(1)).backward())
