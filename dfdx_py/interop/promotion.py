"""Floats of several widths in one graph.

A module runs each op in its own dtype. So where PyTorch computes wider than that, as on an f64
input or literal in an f32 model, the program has to say so.
"""

from __future__ import annotations

from typing import Any

import torch

from dfdx_py.interop import schemas


def _floats(value: Any) -> list[Any]:
    return [x for x in schemas.fakes(value) if x.is_floating_point()]


def _widest(tensors: list[Any]) -> Any:
    return max((x.dtype for x in tensors), key=lambda dtype: dtype.itemsize, default=None)


def computed_in(node: Any) -> Any:
    """The float dtype that PyTorch runs it in, if any.

    That is its result's. In a comparison, a scalar counts only if no other operand is a float.
    """
    operands = _floats([node.args, node.kwargs])
    with_axes = [x for x in operands if x.ndim]
    return _widest(_floats(node) or with_axes or operands)


def is_mixed(node: Any) -> bool:
    """Whether some float operand has another dtype than the op runs in."""
    dtype = computed_in(node)
    return any(x.dtype is not dtype for x in _floats([node.args, node.kwargs]))


def makes_floats(node: Any) -> bool:
    """Whether it is arithmetic on integers alone with a float result, such as `ids / 2`."""
    is_arithmetic = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_arithmetic = is_arithmetic and node.target.overloadpacket is not torch.ops.aten.where
    return is_arithmetic and bool(_floats(node)) and not _floats([node.args, node.kwargs])
