"""Following a PyTorch model's calls: which module makes each, and which casts are meant.

In an f32 model, `x.float()` and `x.to(y.dtype)` look the same in the graph. A run of the model in
f64 tells them apart: the places that still make f32 there ask for it on purpose.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dfdx_py.interop.gradients import Gradients
from dfdx_py.interop.standins import recorded
from dfdx_py.interop.values import copied

LABEL, NO_GRAD = "dfdx_py", "dfdx_py.no_grad"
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

    def __init__(
        self, module: Any, wide: Collection[tuple[Any, ...]], original: Any, carries: bool
    ) -> None:
        super().__init__(module)
        self.gradients = Gradients(original, module, lambda: self.calls[-1][0], carries)
        self._wide = wide
        self.last_path = ""
        """The module that made the last call, where a failed export stopped."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        label = tuple(self.calls[1:]), bool(self._wide) and self.site() in self._wide
        self.last_path = self.calls[-1][0]
        # Export records neither inference_mode nor the mode of a backward pass.
        no_grad = not torch.is_grad_enabled()
        if function is torch.autograd.grad:
            no_grad = not kwargs.get("create_graph")
        with torch.fx.traceback.annotate({LABEL: label, NO_GRAD: no_grad}):
            args, kwargs = self.gradients.operands(function, args, kwargs or {})
            return self.gradients.call(recorded, function, args, kwargs, self)


class _Probing(_Following):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.wide: set[tuple[Any, ...]] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **(kwargs or {}))
        except RuntimeError:  # Such as an f32 value meeting an f64 weight.
            args, kwargs = tree_map_only(torch.Tensor, _doubled, (args, kwargs or {}))
            result = function(*args, **kwargs)
        if any(getattr(x, "dtype", None) is torch.float32 for x in tree_leaves(result)):
            self.wide.add(self.site())
        return result


def _doubled(x: Any) -> Any:
    return x.to(torch.float64 if x.dtype is torch.float32 else x.dtype, copy=True)


def wide_sites(module: Any, args: Any, kwargs: Any) -> set[tuple[Any, ...]]:
    """Where an f32 model computes in f32 whatever its dtype."""
    twin, default = copied(module, _doubled), torch.get_default_dtype()
    args, kwargs = tree_map_only(torch.Tensor, _doubled, (args, kwargs))
    probing = _Probing(twin)
    torch.set_default_dtype(torch.float64)
    try:
        with probing.inside(""):  # Not in no_grad, where a hook cannot be added.
            twin(*args, **kwargs)
    except Exception as error:
        warnings.warn(
            f"from_torch: the model does not run in f64 ({error}), so casts to f32 beyond that "
            "point are taken for casts to the model's own dtype.",
            stacklevel=2,
        )
    finally:
        torch.set_default_dtype(default)
    return probing.wide
