"""The printed summary of a model."""

import pytest

import dfdx_py as dx
from dfdx_py import bf16, nn
from dfdx_py.errors import DTypeError, ShapeError
from tests.nn.models import Cnn, values


def test_the_table():
    first, second, relu = nn.Linear[bf16](40, 40), nn.Linear[bf16](40, 40), nn.ReLU()
    second.weight = first.weight
    second.bias.freeze()
    images = nn.Sequential(nn.BatchNorm2d[bf16](2).freeze(), relu, nn.Flatten())
    model = nn.Sequential({"images": images, "heads": nn.SplitInto(first, second, relu)})
    lines = str(nn.summary(model, dx.ones((3, 2, 4, 5), dtype=bf16))).splitlines()
    cells = [[cell.strip() for cell in line.split("  ") if cell] for line in lines]
    image, row = "bf16 (3, 2, 4, 5)", "bf16 (3, 40)"
    assert cells == [
        ["Module", "Type", "Output", "Stored as", "Parameters", "Bytes"],
        ["(model)", "Sequential", f"{row}, {row}, {row}"],
        ["images", "Sequential", row],
        ["images.0", "BatchNorm2d", image, "bf16, f32, i64", "4", "32", "frozen"],
        ["images.1", "ReLU", f"{image}; {row}"],
        ["images.2", "Flatten", row],
        ["heads", "SplitInto", f"{row}, {row}, {row}"],
        ["heads.0", "Linear", row, "bf16", "1,640", "3,280"],
        [
            "heads.1",
            "Linear",
            row,
            "bf16",
            "40",
            "80",
            "bias frozen, weight tied to heads.0.weight",
        ],
        [],
        ["1,684 parameters (44 frozen) in 3,368 bytes, and 24 bytes of buffers"],
    ]


def test_the_model_and_the_random_numbers_are_left_as_they_were(dtype, device):
    class Counting(Cnn):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting.of(dtype, device)()
    x, before = dx.ones((2, 1, 4, 4), dtype=dtype, device=device), values(model)
    dx.manual_seed(2)
    found = nn.summary(model, x=x)
    with pytest.raises(ShapeError):
        nn.summary(model, x[:, :, :2])
    draw = dx.random.uniform(1).item()
    dx.manual_seed(2)
    assert (values(model), model.calls, draw) == (before, 0, dx.random.uniform(1).item())
    assert not any(module._hooks for module in model.modules())
    assert (found.parameters, found.parameter_bytes) == (42, 42 * dtype.itemsize)


def test_without_inputs_nothing_runs():
    assert nn.summary(nn.ModuleList([nn.Linear(2, 3)])).parameter_bytes == 36
    with pytest.raises(DTypeError, match="needs a module"):
        nn.summary(dx.sin)


@pytest.mark.parametrize("control", ["\x1b[2J", "\n", "\r", "\x9b", "\u202e"])
def test_a_name_cannot_control_the_terminal(control):
    def shown(name):
        model = type(name, (nn.Stateless,), {})()
        model.layers = {name: nn.Linear(1, 1)}
        setattr(model, name, model.layers[name].weight)
        return repr(model), repr(nn.summary(model))

    escaped = ascii(control)[1:-1]
    assert shown(f"a{control}b") == shown(f"a{escaped}b")


def test_nor_can_a_name_in_an_error():
    with pytest.raises(DTypeError, match=r"layer a\\x1b\[2J must be a module"):
        nn.ModuleDict({"a\x1b[2J": 1})
