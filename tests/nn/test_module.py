"""Contents, modes, conversion and copies."""

import copy
import pickle

import numpy as np
import pytest

import dfdx_py as dx
from dfdx_py import bf16, f16, f32, f64, i64, nn, optim
from dfdx_py.errors import ArgumentError, DeviceError, DTypeError
from dfdx_py.nn import functional as F
from tests.nn.models import Cnn, Mlp, Tied, placements, values
from tests.support.compare import exact, rounded

COPIERS = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.to(x.dtype)]


def names(pairs):
    return [name for name, _ in pairs]


def test_a_model_learns(dtype, device):
    labels = np.arange(8) % 2
    pixels = np.random.default_rng(0).normal(size=(8, 1, 4, 4))
    pixels[:, 0, 0] += 4 * labels[:, None] - 2
    x, y = dx.array(pixels, dtype=dtype, device=device), dx.array(labels, device=device)
    model = Cnn[dtype, device]()
    opt = optim.Adam(model.parameters(), lr=0.1)
    for _ in range(20):
        opt.step(F.cross_entropy(model(x), y).backward())
    assert model.eval()(x).argmax(1).tolist() == labels.tolist()
    assert F.cross_entropy(model(x), y).item() < 0.1


def test_names_and_their_order():
    model = Cnn()
    assert names(model.named_modules()) == ["", "layers", *(f"layers.{i}" for i in range(7))]
    assert names(model.named_parameters()) == [
        f"layers.{i}.{name}" for i in (0, 1, 6) for name in ("weight", "bias")
    ]
    running = ["layers.1.running_mean", "layers.1.running_var", "layers.1.num_batches_tracked"]
    assert names(model.named_buffers()) == ["offset", *running]
    assert list(model.state_dict())[3:8] == ["layers.1.weight", "layers.1.bias", *running]
    assert next(model.buffers()) is model.offset


def test_layers_in_plain_containers_belong_to_the_module():
    model = nn.Module()
    model.blocks = [nn.Linear(1, 1, False), (nn.Dropout(), {"head": nn.Linear(1, 1, False)})]
    model.gains = {3: nn.Parameter(dx.ones(1))}
    model.blocks.append(nn.Linear(1, 1, False))
    model.blocks.append(model.blocks)
    keys = ["gains.3", "blocks.0.weight", "blocks.1.1.head.weight", "blocks.2.weight"]
    assert names(model.named_parameters()) == list(model.state_dict()) == keys
    assert not model.eval().blocks[1][0].training
    assert placements(model.to(f16)) == {(f16, dx.Cpu())}


def test_what_is_shared_is_listed_once():
    assert names(Tied().named_parameters()) == ["embedding.weight"]
    layer = nn.Linear(1, 1, False)
    twice = nn.Sequential(layer, layer)
    assert names(twice.named_modules()) == ["", "0"]
    assert list(twice.state_dict()) == ["0.weight", "1.weight"]


def test_children_submodules_and_apply():
    layer, relu = nn.Linear(1, 1), nn.ReLU()
    inner = nn.Sequential(layer, relu)
    model, visited = nn.Sequential(inner, layer, inner), []
    model.extra = [relu]
    assert list(model.named_children()) == [("0", inner), ("1", layer), ("extra.0", relu)]
    found = [model.get_submodule(path) for path in ("", "2.0", "extra.0")]
    assert found == [model, layer, relu]
    assert model.apply(visited.append) is model
    assert visited == [layer, relu, inner, model]
    with pytest.raises(ArgumentError, match=r"no module at '1\.weight'"):
        model.get_submodule("1.weight")


def test_contents_that_cannot_be_named_are_refused():
    in_a_set, cyclic, clashing = Mlp(), Mlp(), Mlp()
    in_a_set.more = {nn.Linear(1, 1)}
    with pytest.raises(ArgumentError, match="'more' keeps layers or parameters in a set"):
        in_a_set.parameters()
    cyclic.out.owner = [cyclic]
    for use in (cyclic.parameters, cyclic.eval, cyclic.__repr__):
        with pytest.raises(ArgumentError, match=r"'out\.owner\.0' refers back to the Mlp"):
            use()
    clashing.heads = {1: nn.Linear(1, 1), "1": nn.Linear(1, 1)}
    with pytest.raises(ArgumentError, match=r"have the key 'heads\.1\.weight'"):
        clashing.state_dict()


def test_a_plain_tensor_cannot_take_the_place_of_a_parameter_or_buffer():
    layer = nn.BatchNorm2d(1)
    with pytest.raises(DTypeError, match=r"Use \.weight\.assign"):
        layer.weight = layer.weight * 2
    with pytest.raises(DTypeError, match="is a Buffer"):
        layer.running_var = layer.running_var + 1
    layer.bias = None
    assert names(layer.named_parameters()) == ["weight"]


def test_parameters_are_floats_and_buffers_are_not_traced():
    with pytest.raises(DTypeError, match="Parameter: the value must have a float dtype"):
        nn.Parameter(dx.array([1]))
    with pytest.raises(DTypeError, match="must be a Tensor"):
        nn.Buffer([1.0])
    assert not nn.Buffer(dx.ones(1).traced()).is_traced
    with dx.no_grad():
        assert nn.Linear(1, 1).weight.is_traced


def test_train_and_eval_reach_every_layer_through_its_own_method():
    class Fixed(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    model = Cnn()
    assert not any(module.training for module in model.eval().modules())
    model.fixed = Fixed()
    assert [name for name, m in model.train().named_modules() if not m.training] == ["fixed"]


def test_gradients_pass_through_a_frozen_layer(dtype, device):
    model, x = Mlp[dtype, device](), dx.ones((1, 2), dtype=dtype, device=device)
    model.out.freeze()
    grads = model(x).sum().backward()
    assert [p in grads for p in model.parameters()] == [True, True, False, False]
    assert len(model.freeze(False)(x).sum().backward()) == 4


def test_to_makes_a_new_model_rounded_once(dtype, device):
    wide = Mlp[f64]()
    before = values(wide)
    model = wide.to(dtype).to(device)
    assert type(model) is Mlp
    assert placements(model) == {(dtype, device)}
    assert {(module.dtype, module.device) for module in model.modules()} == {(dtype, device)}
    assert np.array_equal(exact(model.out.weight), rounded(before["out.weight"], dtype))
    grads = model(dx.ones((1, 2), dtype=dtype, device=device)).sum().backward()
    assert wide.out.bias not in grads
    optim.SGD(model.parameters(), lr=1).step(grads)
    assert (wide.dtype, values(wide)) == (f64, before)


@pytest.mark.parametrize("duplicate", COPIERS)
def test_to_keeps_wide_buffers_wide_and_integers_whole(duplicate, dtype, device):
    model = Cnn[f64, device]()
    model.layers[1].running_var.assign(dx.full(2, 100001, dtype=f64, device=device))
    moved = duplicate(model).to(dtype)
    norm = moved.layers[1]
    assert [b.dtype for b in moved.buffers()] == [dtype, dtype.compute, dtype.compute, i64]
    assert norm.running_var.tolist() == [100001] * 2
    assert {b.device for b in moved.to(dx.device("numpy")).buffers()} == {dx.device("numpy")}


@pytest.mark.parametrize("duplicate", [*COPIERS, lambda x: x.to(f64), lambda x: x.to(dx.Cpu())])
def test_copies_keep_ties_modes_and_frozen_parameters(duplicate, dtype, device):
    model = Tied[dtype, device]().eval()
    model.frozen = nn.Linear[dtype, device](1, 1).freeze()
    before = values(model)
    twin = duplicate(model)
    assert values(twin) == before
    assert twin.head.weight is twin.embedding.weight is not model.head.weight
    assert placements(twin) == {(twin.dtype, twin.device)}
    assert [p.is_traced for p in twin.parameters()] == [True, False, False]
    assert not twin.head.training
    twin.head.weight.assign(dx.zeros_like(twin.head.weight))
    assert values(model) == before


@pytest.mark.parametrize("duplicate", COPIERS[:2])
def test_tensors_containers_and_subscripted_classes_are_copied(duplicate, dtype, device):
    x = dx.array([[1, 2], [3, 4]], dtype=dtype, device=device).T.traced()
    layer = nn.Linear[dtype, device](2, 2)
    parts = nn.ModuleDict({"list": nn.ModuleList([layer]), "sum": nn.ResidualAdd(layer)})
    y, same, twin, kind = duplicate((x, x, parts, Mlp[dtype, device]))
    assert (y.tolist(), y.dtype, y.device) == ([[1, 3], [2, 4]], dtype, device)
    assert y is same
    assert twin.list[0] is twin.sum[0] is not layer
    grads = twin.sum(y).sum().backward()
    assert [each in grads for each in (y, twin.list[0].bias, x)] == [True, True, False]
    assert placements(kind()) == {(dtype, device)}


@pytest.mark.parametrize("duplicate", COPIERS)
def test_a_buffer_that_is_not_persistent_is_converted_but_not_saved(duplicate, dtype, device):
    model = nn.Linear(1, 1, bias=False)
    model.table = nn.Buffer(dx.ones(2), persistent=False)
    model = duplicate(model).to(dtype).to(device)
    assert (model.table.dtype, model.table.device) == (dtype, device)
    assert (names(model.named_buffers()), list(model.state_dict())) == (["table"], ["weight"])
    model.load_state_dict(model.state_dict())
    with pytest.raises(ArgumentError, match="not in the model: 'table'"):
        model.load_state_dict(model.state_dict() | {"table": model.table})


def test_to_refuses_other_targets():
    assert nn.Dropout(0.25).to(f16).p == 0.25
    for target in (i64, "f16", dx.Cpu, np.float32):
        with pytest.raises(DTypeError, match=r"^to: "):
            Mlp().to(target)


def test_a_call_with_the_wrong_dtype_or_device_raises():
    with pytest.raises(DTypeError, match=r"the input is f32 \(1, 2\), the weight is f64"):
        Mlp[f64]()(dx.zeros((1, 2), dtype=f32))
    with pytest.raises(DeviceError, match="devices differ"):
        Mlp()(dx.zeros((1, 2), device=dx.device("numpy")))
    with pytest.raises(NotImplementedError, match="Tied cannot be called"):
        Tied()(dx.zeros(1))


def test_repr_shows_the_tree():
    model = nn.Sequential(nn.Sequential(nn.Linear[bf16](1, 2, bias=False)), nn.Dropout(0.25))
    assert repr(model).splitlines() == [
        "Sequential[bf16, cpu](",
        "  (0): Sequential[bf16, cpu](",
        "    (0): Linear[bf16, cpu](in_features=1, out_features=2, bias=False)",
        "  )",
        "  (1): Dropout(p=0.25)",
        ")",
    ]
