"""What a type checker infers for a constructor's type variables, from the arguments of a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import Any, ForwardRef, TypeVar, Union, get_args, get_origin

from dfdx_py.dtypes import FLOATS
from dfdx_py.kernels.base import BaseDevice
from dfdx_py.kernels.memo import memoize
from dfdx_py.tensor import Tensor

Placement = Callable[[type, tuple[Any, ...]], tuple[Any, ...]]
"""From a module class and its type arguments to its dtype and device; () for another class."""


def inferred(
    kind: type, init: Callable[..., None], args: Any, kwargs: Any, placement: Placement
) -> dict[object, Any]:
    """The dtype or device for each variable on which the arguments, `self` first, agree."""
    signature, annotations = _annotations(kind, init)
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return {}  # The call itself reports it.
    found: dict[object, set[Any]] = {}
    for name, value in [*arguments.items()][1:]:
        annotation = annotations[name]
        if signature.parameters[name].kind.name.startswith("VAR_"):
            annotation = list[annotation]  # type: ignore[valid-type]
        for variable, choice in _matches(annotation, value, placement):
            found.setdefault(variable, set()).add(choice)
    return {variable: choices.pop() for variable, choices in found.items() if len(choices) == 1}


@memoize(1024)
def _annotations(kind: type, init: Any) -> tuple[inspect.Signature, dict[str, Any]]:
    signature, scope = inspect.signature(init), getattr(inspect.unwrap(init), "__globals__", {})
    variables = {each.__name__: each for each in getattr(kind, "__parameters__", ())}

    def evaluated(annotation: Any) -> Any:
        # One by one, since a name that only a type checker imports must not hide the others.
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        if not isinstance(annotation, str):
            return annotation
        try:
            return evaluated(eval(annotation, {"Tensor": Tensor, **scope}, variables))
        except Exception:
            return Any

    return signature, {name: evaluated(p.annotation) for name, p in signature.parameters.items()}


def _matches(annotation: Any, value: Any, placement: Placement) -> Iterator[tuple[object, Any]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    pairs: list[tuple[Any, Any]] = []
    if isinstance(annotation, TypeVar):
        if isinstance(value, BaseDevice) or any(value is dtype for dtype in FLOATS):
            yield annotation, value
    elif origin in (Union, UnionType, type):
        pairs = [(each, value) for each in arguments]
    elif not (arguments and isinstance(origin, type)):
        return
    elif isinstance(value, tuple) and origin is tuple and Ellipsis not in arguments:
        pairs = [*zip(arguments, value, strict=False)]
    elif isinstance(value, list | tuple):
        pairs = [(arguments[0], item) for item in value]
    elif isinstance(value, Mapping):
        pairs = [(arguments[-1], item) for item in value.values()]
    elif origin in type(value).__mro__:
        places = arguments if issubclass(origin, Tensor) else placement(origin, arguments)
        if places:
            pairs = [*zip(places, (value.dtype, value.device), strict=False)]
    for inner, item in pairs:
        yield from _matches(inner, item, placement)
