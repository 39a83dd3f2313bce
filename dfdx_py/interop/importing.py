"""From a PyTorch module to one of ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from dfdx_py.errors import ArgumentError, DTypeError
from dfdx_py.interop import checking, schemas, state
from dfdx_py.interop.assembly import mirrored, program_of
from dfdx_py.interop.aten.registry import TRANSLATIONS
from dfdx_py.interop.capture import captured, isolated, main_dtype, preserved
from dfdx_py.interop.modules import Imported
from dfdx_py.interop.outputs import Selection
from dfdx_py.interop.signature import named_leaves, parameters_of
from dfdx_py.interop.values import checked_module, checked_tensor, copied, theirs
from dfdx_py.kernels.traits import Device
from dfdx_py.nn import Module
from dfdx_py.precision.batch import Batch
from dfdx_py.tensor import checks, nesting

Function = TypeVar("Function", bound=Callable[..., Any])


def from_torch(
    module: Any,
    /,
    *example_inputs: Any,
    dynamic_shapes: Any = None,
    outputs: str | Sequence[str] | None = None,
    both_modes: bool = False,
    check_tolerance: float | None = None,
    **keyword_inputs: Any,
) -> Module[Any, Any]:
    """A dfdx_py module on the CPU that computes what the PyTorch `module` does.

    It has the same module paths, state-dict keys and ties, and is called with the same arguments,
    as tensors of either library. Lengths are fixed to those of the examples, unless marked in
    `dynamic_shapes` as for `torch.export.export`. `outputs` keeps only the named fields of the
    result. The module's present mode is captured; `both_modes` captures train and eval.

    The result is checked against the original on the examples, to a relative L2 error of
    `check_tolerance`: by default 1e-9 in f64, 1e-4 in f32 and 0.05 in a half. The original is
    not changed.
    """
    if check_tolerance is not None:
        check_tolerance = checks.number("from_torch", "check_tolerance", check_tolerance, 0)
    batch = Batch(*example_inputs, **keyword_inputs)
    return imported(module, batch, dynamic_shapes, outputs, both_modes, check_tolerance)


def in_torch(op: str, module: Any, batch: Batch) -> tuple[Any, Any]:
    """The positional and keyword arguments, checked, and with any tensors of ours converted."""
    checked_module(op, module)
    home = next(module.parameters(), torch.empty(0)).device
    args, kwargs = nesting.mapped(lambda x: theirs(x).to(home), (batch.args, batch.kwargs))
    parameters, title = parameters_of(module), type(module).__name__
    try:
        given = named_leaves(parameters, args, kwargs)
    except TypeError as error:
        raise ArgumentError(
            f"{op}: the inputs do not fit {title}, which takes "
            f"{', '.join(parameters.parameters) or 'none'}: {error}."
        ) from None
    for name, x in given.items():
        if isinstance(x, torch.Tensor):
            checked_tensor(x, f"{op}: {name}")
        if not isinstance(x, torch.Tensor | bool | int | float | str | None):
            raise DTypeError(
                f"{op}: {name} is a {type(x).__name__}. Inputs are tensors, numbers, strings and "
                "None, alone or in tuples, lists and dicts."
            )
    return args, kwargs


def imported(
    module: Any,
    batch: Batch,
    dynamic_shapes: Any = None,
    outputs: Selection = None,
    both_modes: bool = False,
    tolerance: float | None = None,
    device: Device | None = None,
) -> Imported:
    args, kwargs = in_torch("from_torch", module, batch)
    dtype = main_dtype(module, (args, kwargs))
    with isolated(), preserved(module) as restore:
        model = mirrored(module, dtype, checks.device("from_torch", device))
        model._programs = ()
        # The module as it is comes last, so that the model is left in its modes.
        others = [copied(module, lambda x: x).train(not module.training)] if both_modes else []
        for variant in (*others, module):
            restore()
            findings = state.frozen_state(variant, (args, kwargs), outputs)
            _refuse_state(module, findings.cause)
            restore()
            original = checking.Original(variant, outputs)
            expected = original.results(args, kwargs, calls=2)
            restore()
            capture = captured(variant, args, kwargs, dynamic_shapes, outputs, module, restore)
            program = program_of(capture, variant, args, kwargs, model)
            if capture.customs and not program.refusal:
                restore()
                program.refusal = state.frozen_state(variant, (args, kwargs), outputs, module).cause
            if capture.uses_data and not program.refusal:
                restore()
                program.refusal = state.overwritten_values(variant, (args, kwargs), outputs)
            for _, shorter in program.signature.shortened(args, kwargs) if findings.writes else ():
                cause = state.remembered_lengths(variant, (args, kwargs), shorter, outputs, restore)
                _refuse_state(module, cause)
            restore()
            if program.is_random:
                original = checking.Original(variant, outputs, fixes_draws=True)
                expected = original.results(args, kwargs, calls=2)
            model._programs += (program,)
            for path, part in model.named_modules():
                part.training = program.modes[path]
            allowed = checking.tolerance_for(capture.exported) if tolerance is None else tolerance
            checking.check(model, args, kwargs, expected, allowed)
            checking.check_lengths_of_one(
                model, program.signature, original, (args, kwargs), allowed
            )
    return model


def _refuse_state(module: Any, cause: str | None) -> None:
    if cause:
        raise ArgumentError(f"from_torch: this {type(module).__name__} is not imported, as {cause}")


def register(op: Any) -> Callable[[Function], Function]:
    """A decorator that makes a function on dfdx_py tensors the translation of a PyTorch op.

    `op` is all overloads or one: `torch.ops.aten.hypot`, "aten.hypot" or "aten.hypot.default".
    The function takes the positional arguments of the op's schema, defaults included, and the
    keyword-only ones that were given. It serves the in-place form too, and replaces any other.
    """
    found = torch.ops
    try:
        for part in (parts := str(op).replace("::", ".").split(".")):
            found = getattr(found, part)
    except (AttributeError, RuntimeError):
        found = None
    if not (schemas.is_op(found) or (len(parts) == 2 and hasattr(found, "overloads"))):
        raise ArgumentError(f"register: PyTorch has no op {op!r}. Name one like 'aten.hypot'.")

    def add(function: Function) -> Function:
        if not callable(function):
            raise DTypeError(f"register: needs a function, got {type(function).__name__}.")
        name = ".".join(parts)
        for narrower in [key for key in TRANSLATIONS if key.startswith(f"{name}.")]:
            TRANSLATIONS[narrower] = function
        TRANSLATIONS[name] = function
        return function

    return add
