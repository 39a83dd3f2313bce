"""Without a subscript, a module has the dtype and device that a checker infers from the call."""

from collections.abc import Sequence
from typing import Any, Generic

import pytest
from typing_extensions import TypeVar

import dfdx_py as dx
from dfdx_py import Tensor, bf16, f32, f64, i64, nn
from dfdx_py.typing import D, E

Own = TypeVar("Own", bound=dx.Float, default=f32)


def taking(annotation):
    class Probe(nn.Module[E, D]):
        def __init__(self, given: annotation, other: "Missing" = None):  # noqa: F821
            super().__init__()
            self.head = nn.Linear[E, D](1, 1)

    return Probe


@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [
        (Tensor[E, D], lambda x: x),
        ("Tensor[E, D] | None", lambda x: x),
        (nn.Parameter[E, D], nn.Parameter),
        (Sequence[Tensor[E, D]], lambda x: [x]),
        (dict[str, Tensor[E, D]], lambda x: {"x": x}),
        (tuple[type[E], D], lambda x: (x.dtype, x.device)),
        (nn.Module[E, D], lambda x: nn.Linear(1, 1, dtype=x.dtype, device=x.device)),
    ],
)
def test_an_argument_decides(annotation, wrap, dtype, device):
    model = taking(annotation)(given=wrap(dx.ones(1, dtype=dtype, device=device)))
    for each in model, model.head.weight:
        assert (each.dtype, each.device) == (dtype, device)


def test_what_does_not_decide():
    wide, probe = dx.ones(1, dtype=f64), taking(Tensor[E, D])
    assert probe[bf16](wide).head.dtype is probe[Any, Any].of(bf16)(wide).head.dtype is bf16
    assert taking(Tensor)(wide).head.dtype is taking(Tensor[f64])(wide).head.dtype is f32
    assert taking(Tensor[i64, D])(dx.arange(2)).head.dtype is f32


def test_bases_defaults_and_further_variables():
    class Derived(taking(Tensor[E, D])[Own, D]):
        pass

    class Pair(nn.Module[E, D], Generic[E, D, Own]):
        def __init__(self, first: Tensor[E, D], *rest: Tensor[Own, D]):
            super().__init__()
            self.layers = nn.Linear[E, D](1, 1), nn.Linear[Own, D](1, 1)

    wide, narrow = dx.ones(1, dtype=f64), dx.ones(1, dtype=bf16)
    assert Derived(wide).head.dtype is f64
    assert [layer.dtype for layer in Pair(wide, narrow).layers] == [f64, bf16]
