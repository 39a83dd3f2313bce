"""Following a PyTorch model's calls: which module makes each, and which casts are meant.

In an f32 model, `x.float()` and `x.to(y.dtype)` look the same in the graph. A run of the model in
f64 tells them apart: the places that still make f32 there ask for it on purpose. The same run
shows which numbers come from `torch.finfo(x.dtype)`.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dfdx_py.interop.gradients import Gradients
from dfdx_py.interop.standins import recorded
from dfdx_py.interop.values import copied

LABEL, NO_GRAD, LIMITS = "dfdx_py", "dfdx_py.no_grad", "dfdx_py.limits"
_FINFO = "eps", "tiny", "max"
_OTHER_DTYPES = {
    torch.float64: [torch.float32],
    torch.float32: [torch.float64, torch.bfloat16],
    torch.bfloat16: [torch.float16],
    torch.float16: [torch.bfloat16],
}
_MOST_FRAMES = 8
_MACHINERY = "torch.overrides", "torch._export", "torch.fx", "torch.utils", "dfdx_py.interop."


class _Following(TorchFunctionMode):  # type: ignore[misc]
    """Active `inside` a call of the given module. That is a private copy, so it may be changed."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.calls: list[tuple[str, int]] = []
        self._serials = itertools.count()
        for path, each in module.named_modules():
            if path:  # Around its hooks too, those for the backward pass included.
                each._call_impl = functools.partial(self._called, path, each._call_impl)

    def _called(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.inside(path):
            return call(*args, **kwargs)

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        with nullcontext() if self.calls else self:
            self.calls.append((path, next(self._serials)))
            try:
                yield
            finally:
                self.calls.pop()

    def site(self) -> tuple[Any, ...]:
        """The module, and the instructions that lead from its `forward` to this call."""
        frame: FrameType | None = sys._getframe()
        found: list[Any] = [self.calls[-1][0]]
        while frame and len(found) < _MOST_FRAMES:
            if not frame.f_globals.get("__name__", "").startswith(_MACHINERY):
                found.append((frame.f_code, frame.f_lasti))
                if frame.f_code.co_name in ("forward", "_call_impl"):
                    break
            frame = frame.f_back
        return tuple(found)


class Labelling(_Following):
    """During an export, marks each node with the calls in progress, and whether it is wide."""

    def __init__(self, module: Any, probing: Probing, original: Any, carries: bool) -> None:
        super().__init__(module)
        self.gradients = Gradients(original, module, lambda: self.calls[-1][0], carries)
        self._probing, self._visits = probing, collections.Counter[Any]()
        self.last_path = ""
        """The module that made the last call, where a failed export stopped."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        wide, limits = self._probing.wide, []
        label = tuple(self.calls[1:]), bool(wide) and self.site() in wide
        if numbers := _floats(args, kwargs):
            limits = self._probing.limits(site := self.site(), self._visits[site], numbers)
            self._visits[site] += 1
        self.last_path = self.calls[-1][0]
        # Export records neither inference_mode nor the mode of a backward pass.
        no_grad = not torch.is_grad_enabled()
        if function is torch.autograd.grad:
            no_grad = not kwargs.get("create_graph")
        with torch.fx.traceback.annotate({LABEL: label, NO_GRAD: no_grad, LIMITS: limits}):
            args, kwargs = self.gradients.operands(function, args, kwargs or {})
            return self.gradients.call(recorded, function, args, kwargs, self)


class Probing(_Following):
    """Follows a copy of the model in another dtype."""

    def __init__(self, module: Any, own: Any, other: Any) -> None:
        super().__init__(module)
        self._own, self._other = own, other
        self.wide: set[tuple[Any, ...]] = set()
        """Where an f32 model computes in f32 whatever its dtype."""
        self._numbers = collections.defaultdict[Any, list[list[float]]](list)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if numbers := _floats(args, kwargs):
            self._numbers[self.site()].append(numbers)
        try:
            result = function(*args, **(kwargs or {}))
        except RuntimeError:  # Such as an f32 value meeting an f64 weight.
            convert = functools.partial(_converted, self._own, self._other)
            args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs or {}))
            result = function(*args, **kwargs)
        dtypes = (getattr(x, "dtype", None) for x in tree_leaves(result))
        if self._own is torch.float32 and torch.float32 in dtypes:
            self.wide.add(self.site())
        return result

    def limits(self, site: Any, visit: int, numbers: list[float]) -> list[tuple[Any, ...]]:
        """Each number of a call that comes from torch.finfo, with the fields of its Limit."""
        visits = self._numbers.get(site, ())
        if visit >= len(visits) or len(visits[visit]) != len(numbers):
            return []
        pairs = [(a, b) for a, b in zip(numbers, visits[visit], strict=True) if a != b]
        found = []
        for (a, b), name, power, offset in itertools.product(pairs, _FINFO, (1, 0.5), (0, 1, -1)):
            own, other = (getattr(torch.finfo(x), name) ** power for x in (self._own, self._other))
            scale = (a - offset) / own
            if math.isclose(scale, (b - offset) / other, rel_tol=1e-9):
                found.append((a, scale, name, power, offset))
        return found


def _floats(args: Any, kwargs: Any) -> list[float]:
    return [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, float)]


def _converted(own: Any, other: Any, x: Any) -> Any:
    return x.to(other if x.dtype is own else x.dtype, copy=True)


def probed(module: Any, inputs: Any, own: Any, restore: Callable[[], None]) -> Probing:
    """A run in the first other dtype in which the model runs, or else the part of one."""
    default, failed = torch.get_default_dtype(), []
    for other in _OTHER_DTYPES[own]:
        restore()
        convert = functools.partial(_converted, own, other)
        twin, (args, kwargs) = copied(module, convert), tree_map_only(torch.Tensor, convert, inputs)
        probing = Probing(twin, own, other)
        torch.set_default_dtype(other)
        try:
            with probing.inside(""):  # Not in no_grad, where a hook cannot be added.
                twin(*args, **kwargs)
            return probing
        except Exception as error:
            failed.append((probing, str(error)))
        finally:
            torch.set_default_dtype(default)
    if own is torch.float32:
        warnings.warn(
            f"from_torch: the model runs in neither f64 nor bf16 ({failed[0][1]}), so casts to f32 "
            "beyond that point are taken for casts to the model's own dtype.",
            stacklevel=2,
        )
    return failed[0][0]
