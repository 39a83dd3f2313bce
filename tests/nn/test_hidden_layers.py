"""A layer that a module uses is trained and saved, or there is an error."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import dfdx_py as dx
from dfdx_py import nn, optim
from dfdx_py.errors import ArgumentError, GradientError


@dataclass(slots=True)
class Record:
    part: object


class Plain:
    def __init__(self, part):
        self.part = part


class Model(nn.Module):
    def __init__(self, make):
        self.head = nn.Linear(2, 2)
        self.held = make(self)


@pytest.mark.parametrize("holder", [Record, Plain, lambda part: [SimpleNamespace(parts=[part])]])
def test_layers_in_a_plain_object_are_refused(holder):
    for make in lambda: nn.Linear(2, 2), lambda: nn.Parameter(dx.ones(2)):
        with pytest.raises(ArgumentError, match=r"Model\.held.* neither trained nor saved"):
            Model(lambda _, make=make: holder(make()))
    for make in lambda model: model.head, lambda model: model, lambda _: nn.Linear(2, 2).freeze():
        model = Model(lambda model, make=make: holder(make(model)))
        assert list(model.state_dict()) == ["head.weight", "head.bias"]


def test_a_record_of_earlier_layers_is_refused_but_a_trainer_of_them_is_not():
    other = nn.Linear(2, 2)
    with pytest.raises(ArgumentError, match="in a Record"):
        Model(lambda _: Record(other))
    assert Model(lambda _: Plain(other)).held.part is other


@pytest.mark.parametrize("container", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_an_optimizer_notices_that_a_container_of_layers_was_replaced(container):
    model = Model(lambda _: container(nn.Linear(2, 2)))
    opt = optim.SGD(model.parameters(), lr=0.1)
    model.held = container(nn.Linear(2, 2))
    with pytest.raises(GradientError, match="replacement"):
        opt.step(model.head(model.held[0](dx.ones(2))).sum().backward())
