"""New tensors, random ones, and dropout."""

import numpy as np

import dfdx_py as dx
from dfdx_py.nn import functional as F
from tests.ops.records.record import Op, call
from tests.support.compare import EXACT
from tests.support.splitmix import draws

SEED = 2024


def seeded(function):
    def run(*args, **options):
        dx.manual_seed(SEED)
        return function(*args, **options)

    return run


def making(function, reference, arguments, *bounds):
    """An op that is told its dtype and device."""

    def placed(d):
        args, options = arguments(d)
        return call(*args, **options, dtype=d.dtype, device=d.device)

    def values(*args, dtype, device, **options):
        return np.asarray(reference(*args, **options), EXACT)

    return Op(function, values, placed, *bounds, differentiable=False, run=seeded(function))


def shape(d):
    return call(d.shape())


def like(d):
    return call(d.floats(d.shape()))


def value(d):
    return d.choice(0.1, -3, 1e-7, np.inf, np.nan)


def steps(d):
    start, step = d.choice(0, 301, -0.3), d.choice(1, -3, 0.125)
    return call(start, start + step * (d.shape(1, 1)[0] - 0.5), step)


def uniform(shape, low, high):
    return low + (high - low) * draws(SEED, shape)


def normal(shape, mean, std):
    u, v = draws(SEED, (2, *shape))
    return mean + std * np.sqrt(-2 * np.log1p(-u)) * np.cos(8 * np.arctan(EXACT(1)) * v)


def dropout(x, p, training):
    return np.where(draws(SEED, x.shape) >= p, x / (1 - p), 0) if training else x


def linspace(start, stop, num, endpoint):
    return np.linspace(EXACT(start), stop, num, endpoint)


def on_the_device(function, reference, arguments):
    """A random op with an integer result."""

    def placed(d):
        args, options = arguments(d)
        return call(*args, **options, device=d.device)

    def values(*args, device, **options):
        return reference(*args, **options)

    return Op(function, values, placed, differentiable=False, run=seeded(function))


def categorical(logits, axis):
    return (logits - np.log(-np.log(draws(SEED, logits.shape)))).argmax(axis)


def classes(d):
    shape = d.shape(2, never_empty=(0,))
    return call(d.floats(shape, finite=True), 0)


RECORDS = [
    making(
        dx.linspace,
        linspace,
        lambda d: call(d.choice(0, -0.3), 7, *d.shape(1, 1), endpoint=d.flag()),
        1,
        lambda result, *args, **options: 1,
    ),
    making(dx.eye, np.eye, lambda d: call(*d.shape(1, 2), k=d.choice(0, 2, -1, 99))),
    Op(
        dx.one_hot,
        lambda indices, count, dtype: np.eye(count, dtype=EXACT)[indices],
        lambda d: call(d.indices(d.shape(), 0, 5), 5, dtype=d.dtype),
        differentiable=False,
    ),
    on_the_device(
        dx.random.integers,
        lambda shape, low, high: low + (draws(SEED, shape) * (high - low)).astype(np.int64),
        lambda d: call(d.shape(), low=d.choice(0, -7), high=d.choice(10, 1, 2**40)),
    ),
    on_the_device(
        dx.random.permutation,
        lambda n: np.argsort(draws(SEED, (n,))),
        lambda d: call(*d.shape(1, 1)),
    ),
    Op(
        dx.random.categorical,
        categorical,
        classes,
        differentiable=False,
        run=seeded(dx.random.categorical),
    ),
    making(dx.array, np.array, lambda d: call(d.floats(d.shape()).tolist())),
    making(dx.zeros, np.zeros, shape),
    making(dx.ones, np.ones, shape),
    making(dx.full, np.full, lambda d: call(d.shape(), value(d))),
    making(dx.arange, np.arange, steps, 1, lambda result, *args, **options: 512),
    Op(dx.zeros_like, np.zeros_like, like, differentiable=False),
    Op(dx.ones_like, np.ones_like, like, differentiable=False),
    Op(dx.full_like, np.full_like, lambda d: call(*like(d)[0], value(d)), differentiable=False),
    making(
        dx.random.uniform,
        uniform,
        lambda d: call(d.shape(), low=d.choice(0, -2.5), high=d.choice(1, 7)),
        2,
        lambda result, shape, low, high, **options: high - low,
    ),
    making(
        dx.random.normal,
        normal,
        lambda d: call(d.shape(), mean=d.choice(0, -2.5), std=d.choice(1, 0.3)),
        4,
        lambda result, shape, mean, std, **options: abs(mean) + 8 * std,
    ),
    Op(
        F.dropout,
        dropout,
        lambda d: call(*like(d)[0], d.choice(0.25, 0.875, 0), d.choice(True, True, False)),
        run=seeded(F.dropout),
    ),
]
