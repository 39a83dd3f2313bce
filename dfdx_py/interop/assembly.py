"""Putting an imported model together: its tree of modules, and the program of a capture."""

from __future__ import annotations

import functools
from typing import Any

from torch.export.graph_signature import InputKind

from dfdx_py.dtypes import f32
from dfdx_py.errors import ArgumentError, DTypeError
from dfdx_py.interop import schemas
from dfdx_py.interop.aliasing import Slot
from dfdx_py.interop.capture import Capture
from dfdx_py.interop.modules import Imported, blank
from dfdx_py.interop.program import (
    OwnDType,
    Program,
    Step,
    Value,
    Weight,
    nested,
    substituted,
    values_in,
)
from dfdx_py.interop.signature import named_leaves, parameters_of, signature_of
from dfdx_py.interop.translate import CASTS, Translator, label_of
from dfdx_py.interop.values import OUR_DTYPES, TORCH_DTYPES, ours
from dfdx_py.kernels.traits import Device
from dfdx_py.nn import Buffer, Parameter, tree
from dfdx_py.precision.wording import place

RUNNING_STATISTICS = ("running_mean", "running_var")
_MOST_PLACES = 3


def mirrored(module: Any, dtype: Any, device: Device) -> Imported:
    """Our modules, parameters and buffers under PyTorch's names. What was one object stays one."""
    made: dict[int, Any] = {}

    def variable(owner: Any, path: str, name: str, x: Any) -> Any:
        value = ours(x, device, f"from_torch: {tree.joined(path, name)}")
        if name in owner._parameters and value.dtype.is_float:
            return Parameter(value).freeze(not x.requires_grad)
        persistent = name not in owner._non_persistent_buffers_set
        return Buffer(value, wide=name in RUNNING_STATISTICS, persistent=persistent)

    def mirror(owner: Any, path: str, dtype: Any) -> Any:
        part = made[id(owner)] = blank(type(owner).__name__, owner is module)
        own = (x.dtype for x in owner.parameters(recurse=False) if x.is_floating_point())
        dtype = next(own, dtype)
        members = vars(part)
        for name, x in (owner._parameters | owner._buffers).items():
            if x is not None:
                if id(x) not in made:
                    made[id(x)] = variable(owner, path, name, x)
                members[name] = made[id(x)]
        for name, child in owner._modules.items():
            if child is not None:
                members[name] = made.get(id(child)) or mirror(child, tree.joined(path, name), dtype)
        members.update(_dtype=OUR_DTYPES[dtype], _device=device, training=owner.training)
        return part

    root: Imported = mirror(module, "", dtype)
    return root


def program_of(capture: Capture, module: Any, args: Any, kwargs: Any, model: Imported) -> Program:
    exported, translator = capture.exported, Translator(capture.dtype, capture.customs)
    placeholders = [node for node in exported.graph.nodes if node.op == "placeholder"]
    variables = dict(tree.variables(model))
    parts: dict[str, Any] = dict(model.named_modules())
    translator.module_dtypes = {path: TORCH_DTYPES[part.dtype] for path, part in parts.items()}
    # Export gives a tied weight an input for each name, and a write must reach them all.
    weights: dict[int, tuple[Weight, Slot]] = {}
    given: list[Slot] = []
    slots, inputs, fakes = list[Any](), list[Value](), list[Any]()
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(translator.new_value())
            fakes.append(node.meta.get("val"))
            given.append(Slot(inputs[-1]))
            slots.append(given[-1])
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            if schemas.is_written(node):
                raise ArgumentError(
                    f"from_torch: the model writes to {spec.target}, a plain tensor attribute. "
                    "Make it a buffer."
                )
            x = exported.constants[spec.target]
            slots.append(functools.partial(_constant, translator, model, node, x))
        elif spec.target in variables:
            weight, variable = Weight(spec.target), variables[spec.target]
            if isinstance(variable, Buffer) and _is_used_wide(node, variable):
                variable._wide = True
                slots.append(functools.partial(_widened, translator, weight))
            else:
                slots.append(weights.setdefault(id(variable), (weight, Slot(weight)))[1])
        else:
            raise DTypeError(f"from_torch: {spec.target} is a {spec.kind.name}, not a tensor.")

    results = translator.graph(exported.graph_module, slots)
    translator.calls = ()
    results = translator.read(results)
    written = tuple((i, translator.read(slot)) for i, slot in enumerate(given) if slot.writes)
    translator.assign({weight: slot for weight, slot in weights.values() if slot.writes})
    output = substituted(capture.output, lambda x: results[x.number] if isinstance(x, Value) else x)
    steps = translator.rules.forward_steps(values_in((output, written)))
    _refuse_unsupported(type(module).__name__, steps, translator.unsupported)

    parameters = parameters_of(module)
    named = dict(zip(named_leaves(parameters, args, kwargs), fakes, strict=True))
    constants = (each for step in steps for each in translator.constants.get(step.result, ()))
    return Program(
        body=nested(steps, inputs, values_in((output, written))),
        signature=signature_of(parameters, named, exported, capture.dtype),
        output=output,
        modes={path: each.training for path, each in module.named_modules()},
        is_uniform=translator.float_dtypes == {capture.dtype},
        is_random=any(step.result in translator.random for step in steps),
        constants=list(dict.fromkeys(constants)),
        refusal=capture.refusal,
        written_inputs=written,
    )


def _is_used_wide(node: Any, buffer: Any) -> bool:
    """Whether the author reads it only as f32, like the frequencies of a rotary embedding."""

    def widens(user: Any) -> bool:
        is_cast = schemas.name_of(user.target).rpartition(".")[0] in CASTS
        return is_cast and (label_of(user) or ((), False))[1]

    return buffer.dtype is f32 and schemas.leads_to(node, widens) and not schemas.is_written(node)


def _widened(translator: Translator, weight: Weight) -> Slot:
    return Slot(translator.emit("aten.to", weight, OwnDType(widened=True)))


def _constant(translator: Translator, model: Imported, node: Any, x: Any) -> Slot:
    """A tensor that is neither parameter nor buffer goes to the module that first uses it."""
    if not x.ndim and x.dtype in OUR_DTYPES:
        return translator.scalar(x)
    path = translator.calls[-1][0] if translator.calls else ""
    members = vars(model.get_submodule(path))
    name = f"_constant_{len(members)}"
    value = ours(x, model.device, f"from_torch: a constant in {place(path)}")
    buffer = members[name] = Buffer(value, persistent=False)
    buffer._wide = _is_used_wide(node, buffer)
    weight = Weight(tree.joined(path, name))
    return _widened(translator, weight) if buffer._wide else Slot(weight)


def _refuse_unsupported(title: str, steps: list[Step], unsupported: dict[Value, str]) -> None:
    places: dict[str, dict[str, None]] = {}
    for step in steps:
        if step.result in unsupported:
            places.setdefault(unsupported[step.result], {})[place(step.path)] = None
    if not places:
        return
    lines = [f"from_torch: this {title} uses ops that have no translation:"]
    for op, paths in places.items():
        more = f" and {len(paths) - _MOST_PLACES} more" * (len(paths) > _MOST_PLACES)
        lines.append(f"  {op} in {', '.join(list(paths)[:_MOST_PLACES])}{more}")
    raise ArgumentError("\n".join([*lines, "Give an op one with interop.register."]))
