"""A traced value leaves the graph only where the program says so."""

import logging
import math

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import nn
from dfdx_py.errors import GradientError

IMPLICIT = {
    "slogdet": lambda x: np.linalg.slogdet(x)[1],
    "asarray": np.asarray,
    "list": lambda x: np.array([x[0, 0], x[1, 1]]),
    "scalar": lambda x: np.float64(x[0, 0]),
    "assignment": lambda x: np.zeros(2).__setitem__(..., x[0]),
    "exp": lambda x: math.exp(x[0, 0]),
    "exp in float": lambda x: float(math.exp(x[0, 0])),
    "float in pow": lambda x: math.pow(float("2"), x[0, 0]),
    "fsum": lambda x: math.fsum(x[0]),
    "complex": lambda x: complex(x[0, 0]),
    "dlpack": np.from_dlpack,
    "from_dlpack": dx.from_dlpack,
    "array": dx.array,
    "array of a list": lambda x: dx.array([[x[0, 0], 1.0]]),
}


@pytest.mark.parametrize("name", IMPLICIT)
def test_an_implicit_conversion_is_refused_while_a_gradient_is_at_stake(name):
    convert, x = IMPLICIT[name], dx.eye(2, dtype=dx.f64)
    for traced in x.traced(), nn.Parameter(x), x.traced() * 2:
        with pytest.raises(GradientError, match="gradient"):
            convert(traced)
        with dx.no_grad():
            convert(traced)
    with pytest.raises(GradientError, match="gradient"):
        dx.grad(lambda x: (convert(x), x.sum())[1])(x)


def test_float_is_refused_inside_a_function_that_is_differentiated():
    with pytest.raises(GradientError, match=r"write x\.item\(\)"):
        dx.grad(lambda x: x * float(x))(dx.array(3.0))
    assert dx.grad(lambda x: x * x.item())(dx.array(3.0)).item() == 3


def test_a_loss_can_be_read_and_logged(caplog):
    loss = nn.Parameter(dx.array(2.0)).square()
    for _ in range(100):  # Python specialises a call that it has seen often.
        assert float(loss) == float(loss.sum() * 1) == loss.item() == loss.numpy() == int(loss) == 4
        assert f"{loss:.1f}" == "%.1f" % loss == "4.0"  # noqa: UP031
        assert (math.isfinite(loss), math.isnan(loss)) == (True, False)
    logging.getLogger(__name__).warning("%.2f", loss)
    assert caplog.messages == ["4.00"]
    loss.backward()
    assert (math.sqrt(loss), math.sqrt(loss / 4), np.mean([loss, loss])) == (2, 1, 4)


def sine(gradient, saved):
    return dx.custom_op(gradient=gradient)(lambda x: (dx.array(np.sin(np.asarray(x))), (saved(x),)))


@pytest.mark.parametrize(
    "function",
    [
        sine(lambda grad, x: grad * dx.array(np.cos(np.asarray(x))), lambda x: x),
        sine(lambda grad, x: grad * dx.array(np.cos(x.numpy())), lambda x: x),
        sine(lambda grad, slope: grad * dx.array(slope), lambda x: np.cos(x.numpy())),
        sine(lambda grad, slope: grad * slope, lambda x: dx.cos(x.detach())),
    ],
)
def test_a_custom_op_may_use_numpy_and_then_has_no_second_derivative(function):
    x = dx.array(1.0, dtype=dx.f64).traced()
    slope = function(x).backward(create_graph=True)[x]
    assert slope.item() == pytest.approx(math.cos(1))
    with pytest.raises(GradientError, match="cannot be differentiated"):
        (slope + x).backward()


def test_a_custom_op_with_a_numpy_forward_pass_and_a_gradient_in_ops():
    dx.gradcheck(sine(lambda grad, x: grad * dx.cos(x), lambda x: x), dx.ones(2, dtype=dx.f64))


def test_a_custom_op_may_not_convert_a_parameter_that_it_closes_over():
    weight = nn.Parameter(dx.ones(2))
    scaled = dx.custom_op(gradient=lambda grad: grad)(lambda x: (x * dx.array(weight), ()))
    with pytest.raises(GradientError, match="would get no gradient"):
        scaled(dx.ones(2))
