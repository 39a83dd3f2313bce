"""Augmented assignments write to parameters and buffers, as in PyTorch."""

import operator

import pytest

import dfdx_py as dx
from dfdx_py import nn
from dfdx_py.errors import ArgumentError, DTypeError, GradientError, ShapeError


def test_a_step_by_hand(dtype, device):
    model = nn.Linear[dtype, device](2, 1)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    for _ in range(2):
        grads = model(dx.ones(2, dtype=dtype, device=device)).sum().backward()
        with dx.no_grad():
            for p in model.parameters():
                p -= 0.25 * grads[p]
    assert (model.weight.tolist(), model.bias.tolist()) == ([[0.5, 0.5]], [0.5])


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
)
@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_each_operator(kind, name):
    update, x, y = getattr(operator, f"i{name}"), kind(dx.array([[7.0]])), dx.array([[2.0]])
    before = x.detach()
    with pytest.raises(GradientError, match=r"under dfdx_py\.no_grad"):
        update(x, y.traced())
    with dx.no_grad():
        with pytest.raises(ShapeError, match="in place"):
            update(x, dx.ones((1, 3)))
        assert update(x, y) is x
    assert (x.item(), before.item()) == (14 if name == "matmul" else update(7, 2), 7)


def test_buffers_need_no_context():
    layer, mask = nn.BatchNorm1d(1), nn.Buffer(dx.array([True, False]))
    layer.num_batches_tracked += 3
    for alias in [mask]:
        alias ^= True
    assert (layer.num_batches_tracked.item(), mask.tolist()) == (3, [False, True])


def test_a_traced_tensor_cannot_seem_to_be_updated():
    x = y = dx.ones(1).traced()
    y += 1
    assert (x.item(), y.item()) == (1, 2)
    with dx.no_grad(), pytest.raises(GradientError, match=r"Make it an nn\.Parameter"):
        x -= 1


def average_state(model):
    for key, value in model.state_dict().items():
        if key != "bias":
            value *= 0.5
            value += 0.5


def step_detached(model):
    for value in map(dx.Tensor.detach, model.parameters()):
        value -= 1


def step_rows(model):
    with dx.no_grad():
        for row in model.weight:
            row /= 2


@pytest.mark.parametrize("update", [average_state, step_detached, step_rows])
def test_an_update_that_only_rebinds_a_loops_variable_is_refused(update):
    with pytest.raises(DTypeError, match="only rebinds the loop's variable"):
        update(nn.Linear(2, 2))


def test_an_update_whose_result_is_used_is_a_new_tensor():
    state, doubled, total = {"a": dx.array(1.0)}, [], dx.array(0.0)
    for key, value in state.items():
        total += value
        value *= 2
        doubled.append(value)
        state[key] += 2
    for last in doubled:
        last += 3
    assert [x.item() for x in (total, doubled[0], state["a"], last)] == [1, 2, 3, 5]
    for rising in doubled:
        while rising.item() < 4:
            rising += 1


@pytest.mark.parametrize("kind", [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Dropout])
def test_the_result_of_an_inplace_layer_must_be_used(kind):
    x = dx.zeros(2)
    with pytest.raises(ArgumentError, match=r"Write x = layer\(x\)"):
        kind(inplace=True)(x)
    kind()(x)
    nn.Sequential(kind(inplace=True))(x)
    assert kind(inplace=True)(x).tolist() == [0, 0]


def test_a_gradient_cannot_be_updated():
    weight = nn.Parameter(dx.ones(2))
    grads = weight.sum().backward()
    with pytest.raises(GradientError, match=r"grads\.map"):
        grads[weight] *= 0.5
