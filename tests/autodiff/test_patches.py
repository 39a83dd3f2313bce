"""The gradients of many slices and gathers of one tensor."""

import tracemalloc

import numpy as np
import pytest

import dfdx_py as dx

KEYS = [
    0,
    -1,
    slice(1, 4),
    slice(None, None, -1),
    (slice(None), 1),
    (2, 1),
    slice(0, 0),
    ...,
    [1, 1, -2],
    [3],
    (slice(None), [0, 0]),
]


@pytest.mark.parametrize("seed", range(6))
def test_sums_of_slices_and_gathers(seed, dtype, device):
    rng = np.random.default_rng(seed)
    x, expected, loss = dx.zeros((9, 3), dtype=dtype, device=device).traced(), np.zeros((9, 3)), 0
    for number in rng.integers(len(KEYS), size=3 * seed + 1):
        weights = rng.integers(-4, 5, expected[KEYS[number]].shape)
        np.add.at(expected, KEYS[number], weights)
        loss = loss + (x[KEYS[number]] * dx.array(weights, dtype=dtype, device=device)).sum()
    assert loss.backward()[x].tolist() == expected.tolist()


def test_their_gradients_can_be_differentiated():
    x = dx.linspace(0, 1, 15, dtype=dx.f64).reshape(5, 3)
    dx.gradcheck(lambda x: sum(dx.sin(x[key]).sum() for key in KEYS), x)


@pytest.mark.parametrize("key", [0, [0]])
def test_they_are_summed_in_the_compute_type(key, device):
    x = dx.zeros(400, dtype=dx.bf16, device=device).traced()
    assert sum(x[key].sum() for _ in range(600)).backward()[x][0].item() == 600


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "rows",
    [list, lambda x: [x[t : t + 2] for t in range(50)], lambda x: [x[[t]] for t in range(50)]],
)
def test_a_loop_does_not_make_a_whole_gradient_at_each_step(rows, create_graph, monkeypatch):
    device, sizes = dx.device("numpy"), []
    x = dx.ones((50, 4), device=device).traced()
    loss = sum(row.square().sum() for row in rows(x))

    def counted(kernel):
        def run(*args):
            sizes.append((result := kernel(*args)).layout.size)
            return result

        return staticmethod(run)

    for name in "empty", "scatter_add":
        monkeypatch.setattr(type(device), name, counted(getattr(device, name)))
    loss.backward(create_graph=create_graph)
    assert 0 < sum(sizes) < 12 * x.size


def test_overlapping_slices_are_not_all_kept():
    x = dx.ones((100, 2000), device=dx.device("numpy")).traced()
    loss = sum((x[:t] * 2).sum() for t in range(100))
    tracemalloc.start()
    try:
        loss.backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 4 * x.size
