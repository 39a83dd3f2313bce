"""Healthy stacks of layers, with one module that has a fault of a known cause."""

import numpy as np

import dfdx_py as dx
from dfdx_py import nn
from dfdx_py.nn import functional as F

WIDTH = 16


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Holder(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def linear(scale):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight.assign(layer.weight * scale)
    return layer


def naive_variance(x):
    x = x + 20
    return (x * x).mean(-1, keepdims=True) - x.mean(-1, keepdims=True) ** 2 + 0 * x


def stalling(x):
    x = x + 3
    for _ in range(300):
        x = x + 5e-4
    return x


# For each: the cause, the faulty module, and healthy neighbours before and after it.
FAULTS = {
    "large result": ("overflow", lambda: (None, Step(lambda x: x * 1e6), Step(lambda x: x / 1e6))),
    "large square": (
        "overflow",
        lambda: (None, Step(lambda x: ((x * 900) ** 2).sqrt() / 900), None),
    ),
    "large product": ("overflow", lambda: (Step(lambda x: x * 9e3), linear(90), nn.RMSNorm(WIDTH))),
    "small result": (
        "underflow",
        lambda: (None, Step(lambda x: x * 1e-8), Step(lambda x: x * 1e8)),
    ),
    "small exp": ("underflow", lambda: (None, Step(lambda x: dx.exp(x - 25).log() + 25), None)),
    "few small": ("underflow", lambda: (None, Step(lambda x: F.softmax(x * 30).log() / 30), None)),
    "offset": ("cancellation", lambda: (None, Step(lambda x: x + 500 - 500), None)),
    "variance": ("cancellation", lambda: (None, Step(naive_variance), None)),
    "norm of offset": (
        "cancellation",
        lambda: (Step(lambda x: x + 300), nn.LayerNorm(WIDTH), None),
    ),
    "softmax of offset": ("cancellation", lambda: (Step(lambda x: x + 500), nn.Softmax(-1), None)),
    "log near 1": ("cancellation", lambda: (None, Step(lambda x: (1 + x / 300).log() * 300), None)),
    "large weights": (
        "weight-range",
        lambda: (Step(lambda x: x / 1e3), linear(1e6), Step(lambda x: x / 1e3)),
    ),
    "small weights": (
        "weight-range",
        lambda: (Step(lambda x: x * 3e3), linear(3e-7), Step(lambda x: x * 1e3)),
    ),
    "tiny weights and result": (
        "weight-range",
        lambda: (None, linear(1e-8), Step(lambda x: x * 1e8)),
    ),
    "steep": ("rounding", lambda: (None, Step(lambda x: dx.sin(x * 700)), None)),
    "stalled sum": ("rounding", lambda: (None, Step(stalling), None)),
}


def healthy(depth=4):
    layers = [layer for _ in range(depth) for layer in (linear(2), nn.Tanh())]
    return nn.Sequential(*layers)


def planted(name, seed):
    """The model, and the path of its faulty module."""
    dx.manual_seed(seed)
    layers, at = list(healthy()), 2 * int(np.random.default_rng(seed).integers(1, 5))
    before, faulty, after = FAULTS[name][1]()
    layers[at:at] = [layer for layer in (before, faulty, after) if layer is not None]
    return nn.Sequential(*layers), str(at + (before is not None))


def batch(seed=0, rows=8):
    return dx.array(np.random.default_rng(seed).normal(size=(rows, WIDTH)), dtype=dx.f32)


def relative_error(values, reference):
    values, reference = (x.to(dx.f64).numpy() for x in (values, reference))
    return np.linalg.norm(values - reference) / np.linalg.norm(reference)
