"""Running torch.export on a private copy of a model."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from dfdx_py.errors import ArgumentError
from dfdx_py.interop.gradients import Custom, hidden_gradient
from dfdx_py.interop.outputs import Selection, plain, selected
from dfdx_py.interop.program import Value
from dfdx_py.interop.snapshots import Snapshot
from dfdx_py.interop.tracking import Labelling, probed
from dfdx_py.interop.values import copied
from dfdx_py.precision.wording import place

_DATA_DEPENDENT = (
    " Python's control flow depends on a tensor's values there: use torch.where, or import the "
    "submodules around it."
)


class Capture(NamedTuple):
    exported: Any
    output: Any
    """The model's result, with Value(n) for the graph's output n."""
    dtype: Any
    """The float dtype that most of the model has."""
    customs: list[Custom]
    refusal: str | None
    """Why no gradient of the model can be trusted."""
    uses_data: bool
    """Whether it uses a tensor's `.data`."""


@contextmanager
def isolated() -> Iterator[None]:
    """A context free of the caller's modes, which leaves PyTorch's random stream where it was."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


@contextmanager
def preserved(module: Any) -> Iterator[Callable[[], None]]:
    """A context that leaves Python's state as it was. It gives a function that restores it now."""
    snapshot = Snapshot(module, restorable=True)
    try:
        yield snapshot.restore
    finally:
        snapshot.restore()


def cloned(value: Any) -> Any:
    """Inputs that a model may write to, no two of them the same object."""

    def clone(x: Any) -> Any:  # One that requires a gradient takes hooks, and must be no leaf.
        return (x.detach().requires_grad_() if x.requires_grad else x).clone()

    return tree_map_only(torch.Tensor, clone, value)


def main_dtype(module: Any, inputs: Any) -> Any:
    for tensors in (module.parameters(), tree_leaves(inputs), module.buffers()):
        sizes: collections.Counter[Any] = collections.Counter()
        for x in tensors:
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                sizes[x.dtype] += x.numel()
        if sizes:
            return sizes.most_common(1)[0][0]
    return torch.float32


def captured(
    module: Any,
    args: Any,
    kwargs: Any,
    dynamic: Any,
    outputs: Selection,
    original: Any,
    restore: Callable[[], None],
) -> Capture:
    """`module` is the `original`, or a copy in another mode, which lacks its tensors' hooks.

    `restore` puts back the Python state that copies share, such as globals.
    """
    dtype = main_dtype(module, (args, kwargs))
    probing = probed(module, (args, kwargs), dtype, restore)
    # Backward code that spoils the export must not cost the forward pass.
    for carries in (True, False):
        restore()
        twin, structure = copied(module, torch.clone), list[Any]()
        labelling = Labelling(twin, probing, original, carries)
        gradients = labelling.gradients
        twin._call_impl = functools.partial(
            _flat_call, _writing_back(twin, labelling), labelling, outputs, structure
        )
        try:
            exported = _exported(twin, args, kwargs, dynamic)
            break
        except Exception as error:
            if carries and gradients.has_intervened:
                continue
            cause = " ".join(str(error).strip().splitlines()[:2]).strip().rstrip(".")
            advice = _DATA_DEPENDENT * ("DataDependent" in type(error).__name__)
            where = "" if structure else f", and stops in {place(labelling.last_path)}"
            raise ArgumentError(
                f"from_torch: torch.export cannot capture this {type(module).__name__}{where}: "
                f"{type(error).__name__}: {cause}.{advice}"
            ) from error
    if any("_increment_nesting" in str(node.target) for node in exported.graph.nodes):
        raise ArgumentError(
            f"from_torch: this {type(module).__name__} uses a transform of torch.func, such as "
            "vmap, which is not imported. Write it with a batch axis."
        )
    refusal = gradients.refusal or hidden_gradient(original, (args, kwargs))
    return Capture(exported, structure[-1], dtype, gradients.customs, refusal, gradients.uses_data)


def _writing_back(module: Any, labelling: Labelling) -> Any:
    """Its call, which writes to each buffer that was assigned. Export sees only the root's."""
    call = module._call_impl

    def run(*args: Any, **kwargs: Any) -> Any:
        parts = list(module.named_modules())[1:]
        before = [(path, x, *each) for path, x in parts for each in x._buffers.items()]
        output = call(*args, **kwargs)
        writes = []
        for path, part, name, old in before:
            new = part._buffers.get(name)
            if new is old or new is None or old is None or len(new.shape) != len(old.shape):
                continue
            if all(type(a) is int and a == b for a, b in zip(new.shape, old.shape, strict=True)):
                part._buffers[name] = old
                with labelling.inside(path):
                    writes.append((path, old, new.detach().clone()))
        if writes:  # The output may be a view of an old value.
            output = tree_map_only(torch.Tensor, torch.clone, output)
        for path, old, new in writes:
            with labelling.inside(path), torch.no_grad():
                old.copy_(new)
        return output

    return run


def _flat_call(
    call: Any, labelling: Labelling, outputs: Selection, structure: Any, /, *args: Any, **named: Any
) -> tuple[Any, ...]:
    """The tensors that the model returns. How they are arranged is added to `structure`."""
    found: list[Any] = []

    def numbered(x: Any) -> Value:
        found.append(x)
        return Value(len(found) - 1)

    with labelling.inside(""), labelling.gradients.following():
        structure.append(plain(selected(call(*args, **named), outputs), numbered))
        labelling.gradients.trace_backward()
    return tuple(found)


def _exported(twin: Any, args: Any, kwargs: Any, dynamic: Any) -> Any:
    with torch.fx.traceback.preserve_node_meta(), warnings.catch_warnings():
        # `state` has found that those do no harm.
        warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        return torch.export.export(
            twin, *cloned((args, kwargs)), dynamic_shapes=dynamic, strict=False
        )
