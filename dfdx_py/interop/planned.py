"""A PyTorch module that stores and computes as a plan says."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from dfdx_py.errors import ArgumentError, DTypeError
from dfdx_py.interop.assembly import RUNNING_STATISTICS
from dfdx_py.interop.casting import Scope, cast, entered, floats_in
from dfdx_py.interop.values import TORCH_DTYPES, TorchModule, checked_module, copied, held_tensors
from dfdx_py.precision import Format, Plan
from dfdx_py.precision.batch import input_names, positional_names
from dfdx_py.precision.casting import InputCheck
from dfdx_py.precision.choices import Choices

_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def apply_to_torch(plan: Plan, module: TorchModule) -> TorchModule:
    """A copy of the PyTorch `module` that stores and computes as planned.

    It takes float inputs of any dtype, except that one in `wide_inputs` must be wide.
    The copy has the original's class and keys, so methods such as `generate` follow the plan too.
    """
    if not isinstance(plan, Plan):
        raise DTypeError(f"apply_to_torch: needs a Plan first, got {type(plan).__name__}.")
    checked_module("apply_to_torch", module)
    result: TorchModule = planned(
        plan._choices, module, lambda x, dtype: x.detach().to(dtype, copy=True)
    )
    return result


def torch_dtype(format: Format) -> Any:
    if format.simulates:
        raise ArgumentError(
            f"{format} is simulated by dfdx_py, and PyTorch cannot run a plan for it. Choose f16, "
            "bf16 or f32, or plan the model from from_torch with precision.plan."
        )
    return TORCH_DTYPES[format.storage]


def planned(choices: Choices, module: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """`convert(tensor, dtype)` gives the values that the copy holds."""
    narrow = torch_dtype(choices.narrow)
    torch_dtype(choices.wide)
    needs: dict[int, list[Any]] = {}
    parts, keys = dict(module.named_modules(remove_duplicate=False)), set()
    for path, part in parts.items():
        for name, x in held_tensors(part):
            keys.add(f"{path}.{name}" if path else name)
            dtype = torch_dtype(choices.storage(path, name))
            needs.setdefault(id(x), []).append(_stored_as(part, name, x, dtype))
    signature = inspect.signature(module.forward) if choices.names("inputs") else None
    takes = input_names(signature) if signature else None
    choices.check_names("apply_to_torch", type(module).__name__, parts, keys, takes)
    result = copied(module, lambda x: convert(x, max(needs[id(x)], key=lambda d: d.itemsize)))
    paths: dict[int, list[str]] = {}
    for path, part in result.named_modules(remove_duplicate=False):
        paths.setdefault(_identity(part), []).append(path)
    for part in result.modules():
        # A module with several paths is wide in whatever respect one of them is.
        names = paths[_identity(part)]
        operands, results = (
            torch_dtype(choices.wide) if any((kind, n) in choices.chosen for n in names) else narrow
            for kind in ("operands", "results")
        )
        wide_buffers = tuple(
            name
            for name in part._buffers
            if name in RUNNING_STATISTICS
            or any(choices.storage(path, name) != choices.narrow for path in names)
        )
        part.forward = _Forward(part, operands, results, narrow, wide_buffers)
        if isinstance(part, torch.nn.RNNBase):
            part.check_input = functools.partial(_check_rnn_input, part)
    if signature:
        result.forward._check = _InputCheck(choices, positional_names(signature), operator.call)
    return result


def _identity(part: Any) -> int:
    """Lookups in one table count as one module, as T5's `shared` and `embed_tokens` do in ours."""
    table = part._parameters.get("weight") if isinstance(part, torch.nn.Embedding) else None
    return id(part if table is None else table)


def _stored_as(part: Any, name: str, x: Any, dtype: Any) -> Any:
    if not x.is_floating_point():
        return x.dtype
    if name in RUNNING_STATISTICS:
        return torch.promote_types(dtype, torch.float32)
    # A table that is not saved, such as rotary frequencies, is rounded only by an op that takes it.
    is_saved = name in part._buffers and name not in part._non_persistent_buffers_set
    return dtype if is_saved or name in part._parameters else x.dtype


def _check_rnn_input(rnn: Any, x: Any, batch_sizes: Any) -> None:
    """PyTorch's check of the shape. It would also refuse a dtype unlike that of the weights."""
    with torch._C.DisableTorchFunction():
        like = torch.empty_like(x, dtype=rnn._flat_weights[0].dtype, device="meta")
        type(rnn).check_input(rnn, like, batch_sizes)


class _InputCheck(InputCheck):
    @staticmethod
    def float_dtypes(value: Any) -> list[Any]:
        return [_OUR_DTYPES.get(x.dtype, x.dtype) for x in floats_in(value)]


class _Forward:
    """Stands in for a module's `forward`. Unlike a pair of hooks, it also ends on Ctrl-C."""

    # A pickle may lack these.
    _results: Any = None
    _wide_buffers: tuple[str, ...] = ()
    _check: InputCheck | None = None

    def __init__(
        self, module: Any, dtype: Any, results: Any, narrow: Any, wide_buffers: tuple[str, ...]
    ) -> None:
        own: Any = vars(module).get("forward")
        self._own: Any = own._own if isinstance(own, _Forward) else own
        self._module, self._dtype, self._narrow = module, dtype, narrow
        self._results, self._wide_buffers = results, wide_buffers

    @property
    def __wrapped__(self) -> Any:
        """Under this name, `inspect.signature` finds it."""
        return self._own or MethodType(type(self._module).forward, self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._check:
            return self._check(self._run, *args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        operands, results = self._dtype, self._results or self._dtype
        buffers = map(self._module._buffers.get, self._wide_buffers)
        with entered(Scope(operands, results, self._narrow, buffers)):
            if isinstance(self._module, torch.nn.RNNBase):  # It compares dtypes before any op.
                args, kwargs = cast((args, kwargs), operands)
            try:
                return self.__wrapped__(*args, **kwargs)
            except Exception as error:
                vars(error).setdefault("raised_in", self._module)
                raise
