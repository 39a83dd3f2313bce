"""Python state that a capture would freeze is refused, unless no result depends on it."""

import collections
import itertools
import math
import random
import types
from random import choice

import numpy as np
import pytest
import torch
from torch import nn

from dfdx_py.errors import ArgumentError, GradientError
from dfdx_py.interop.importing import imported
from dfdx_py.precision import Batch
from tests.interop.peer import NUMPY, Fn, error, fn, normal

X = normal(4, 3, dtype=torch.float64)
CALLS, LOG = 0, []
RNG, PYTHONS, LEGACY = np.random.default_rng(0), random.Random(0), np.random.RandomState(0)


def bring(module, dynamic=None):
    return imported(module, Batch(X), dynamic, device=NUMPY)


def generators():
    states = np.random.get_state(), LEGACY.get_state()
    return (
        random.getstate(),
        PYTHONS.getstate(),
        RNG.bit_generator.state,
        [(state[1].tobytes(), state[2]) for state in states],
        torch.get_rng_state().tolist(),
    )


def shuffled(_, x):
    order = [0, 1]
    random.shuffle(order)
    return x + order[0] * 1e-30


def seeded(_, x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda _, x: -x if random.random() < 1e-9 else x, r"random\.random"),
        (lambda _, x: -x if np.random.rand() < 1e-9 else x, r"np\.random\.rand"),
        (lambda _, x: x * choice([1] * 999 + [2]), "choice"),
        (lambda _, x: x * (RNG.random() > 1e-9), "RNG"),
        (lambda _, x: x + 1e-30 * PYTHONS.gauss(0, 1), "PYTHONS"),
        (lambda _, x: x + 1e-30 * torch.from_numpy(LEGACY.randn(3)), "LEGACY"),
        (lambda self, x: x * (self.rng.uniform(0, 9) > 1e-9), r"self\.rng"),
        (lambda _, x: x * (np.random.default_rng().random() > 1e-9), "a generator that the system"),
        (lambda _, x: x * (random.Random().random() > 1e-9), "a generator that the system"),
        (lambda _, x: x * (eval("random.betavariate")(1, 1) > 1e-9), "Python's global"),
        (shuffled, r"random\.shuffle"),
    ],
)
def test_draws_outside_pytorch_are_refused(run, message):
    before = generators()
    with pytest.raises(ArgumentError, match=f"draws from {message}.* torch.where"):
        bring(Fn(run, rng=np.random.default_rng(1)))
    assert generators() == before


def test_draws_that_repeat_are_refused():
    with pytest.raises(ArgumentError, match="same PyTorch draws in every call"):
        bring(Fn(seeded))


def attribute(self, x):
    self.calls += 1
    return x * 2 if isinstance(self.calls, int) and self.calls > 3 else x


def item(self, x):
    self.stats["seen"][0] += 1
    return x * min(1, math.exp(99 - self.stats["seen"][0]))


def history(self, x):
    self.history.append(1)
    return x * (len(self.history) < 99)


def in_globals(_, x):
    global CALLS
    CALLS += 1
    return x * (CALLS < 99)


def in_array(self, x):
    self.box.counts[0] += 1
    return x * int(self.box.counts[0] < 99)


def in_default(_, x, seen=[]):  # noqa: B006
    seen.append(1)
    return x * (len(seen) < 99)


def in_closure():
    def run(_, x):
        nonlocal calls
        calls += 1
        return x * (calls < 99)

    calls = 0
    return run


class Shared:
    calls = 0

    @classmethod
    def run(cls, _, x):
        cls.calls += 1
        return x * (cls.calls < 99)


def first_input(self, x):
    if self.scale is None:
        self.scale = x.std()
    return x / self.scale


def first_draw(self, x):
    if self.scale is None:
        self.scale = torch.rand(3)
    return x * self.scale


def largest_yet(self, x):
    self.scale = x.max() if self.scale is None else torch.maximum(self.scale, x.max())
    return x.clone().div_(self.scale)


def stateful(run):
    box, stats = types.SimpleNamespace(counts=np.zeros(2)), {"seen": [0], "gain": 2}
    history = collections.deque(maxlen=100)
    return Fn(
        run, calls=0, stats=stats, history=history, box=box, scale=None, steps=itertools.count()
    )


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (attribute, r"self\.0\.calls"),
        (item, r"self\.0\.stats\['seen'\]\[0\]"),
        (history, r"self\.0\.history"),
        (in_globals, "CALLS"),
        (in_array, r"self\.0\.box\.counts"),
        (in_default, "the defaults of in_default"),
        (in_closure(), "calls"),
        (Shared.run, r"Shared\.calls"),
        (lambda self, x: x * (next(self.steps) < 99), r"self\.0\.steps"),
        (first_input, r"self\.0\.scale"),
        (first_draw, r"self\.0\.scale"),
        (largest_yet, r"self\.0\.scale"),
    ],
)
def test_state_that_a_later_call_reads_is_refused(run, name):
    with pytest.raises(ArgumentError, match=f"keeps state in {name}, .* Make it a buffer"):
        bring(nn.Sequential(stateful(run)))
    assert (CALLS, Shared.calls, in_default.__defaults__) == (0, 0, ([],))


@pytest.mark.parametrize(
    "initialize",
    [
        lambda gain, x: gain.data.copy_(x.std(0)),
        lambda gain, x: setattr(gain, "data", x.std(0)),
        lambda gain, x: gain.data.fill_(2),
    ],
)
def test_work_that_only_the_first_call_does_is_refused_until_it_is_done(initialize):
    def run(self, x):
        if not self.is_ready:
            initialize(self.gain, x)
            self.is_ready = True
        return x * self.gain

    module = Fn(run, is_ready=False, gain=nn.Parameter(X[0].clone()))
    with pytest.raises(ArgumentError, match=r"self\.is_ready, .* Call the model once"):
        bring(module)
    module(X)
    assert error(bring(module)(X * 3), module(X * 3)) == 0


def test_a_remembered_length_is_refused_if_lengths_may_vary():
    def longest_yet(self, x):
        self.calls = max(self.calls, x.shape[0])
        return x / self.calls

    assert error(bring(stateful(longest_yet))(X), X / 4) == 0
    with pytest.raises(ArgumentError, match="depends on an input's length"):
        bring(stateful(longest_yet), [({0: torch.export.Dim.DYNAMIC},)])


def test_caches_records_and_unused_draws_do_no_harm():
    def run(self, x):
        if self.scale is None or len(self.scale) < x.shape[0]:
            self.scale = torch.arange(x.shape[0]).type_as(x)[:, None] + x.new_ones(1)
        y = x * self.scale[: x.shape[0]] * self.stats["gain"]
        self.last, self.calls = y, self.calls + 1
        self.mean = 0.9 * getattr(self, "mean", 0) + 0.1 * y.detach().mean()
        self.stats["seen"][0] += 1
        self.history.append(y)
        LOG.append(f"call {self.calls:3d}")
        draw = np.random.uniform(0, 1)
        is_dropped = (self.training and draw < 0.5) or random.random() < 0.0
        return x if is_dropped else self.last

    module, before = stateful(run).eval(), generators()
    model = bring(module, [({0: torch.export.Dim.DYNAMIC},)])
    assert (generators() == before, LOG, module.calls) == (True, [], 0)
    for length in (2, 7, 3):
        x = normal(length, 3, dtype=torch.float64)
        assert error(model(x), module(x)) < 1e-15
    LOG.clear()


@pytest.mark.parametrize("factor", [lambda self: random.random(), lambda self: self.calls / 9])
def test_state_that_only_a_gradient_reads_is_refused_in_backward(factor):
    def run(self, x):
        self.calls += 1
        if (h := self.layer(x)).requires_grad:
            h.register_hook(lambda grad: grad * factor(self))
        return h

    module = Fn(run, calls=0, layer=nn.Linear(3, 3).double())
    output = bring(module)(X)
    assert error(output, module(X)) < 1e-15
    with pytest.raises(GradientError, match=r"draws from random\.random|state in self\.calls"):
        output.sum().backward()


def test_a_generator_that_the_model_seeds_itself_is_no_state():
    def run(x):
        np.random.seed(3)
        return x * np.random.rand() * np.random.default_rng(4).random()

    before = generators()
    model = bring(fn(run))
    assert generators() == before
    assert error(model(X), run(X)) < 1e-15
