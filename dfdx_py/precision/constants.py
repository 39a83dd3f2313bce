"""Numbers in an imported model's code that the target cannot hold.

Our ops take a number in their compute type, so these cost nothing here. PyTorch rounds many of
them to the tensor's dtype first.
"""

from __future__ import annotations

import math

from dfdx_py.nn import BaseModule
from dfdx_py.precision.formats import Format
from dfdx_py.precision.report import Finding
from dfdx_py.precision.wording import number

_TOO_LARGE = "Keep this module wide, or write torch.finfo(x.dtype).min or .max."
_TOO_SMALL = "Keep this module wide, or choose a larger value."


def is_imported(model: BaseModule) -> bool:
    """Whether it came from PyTorch."""
    return hasattr(model, "_written_constants")


def constant_findings(model: BaseModule, format: Format) -> list[Finding]:
    found = []
    for root, module in model.named_modules():
        for inner, op, value in getattr(module, "_written_constants", list)():
            path = ".".join(filter(None, (root, inner)))
            given = f"{op} is given {number(value)}"
            if format.max < abs(value) < math.inf:
                message = (
                    f"{given}, and {format} ends at {number(format.max)}. PyTorch may raise an "
                    "error, or make it infinite."
                )
                found.append(Finding(path, "constant", message, _TOO_LARGE, op=op))
            elif 0 < abs(value) <= format.smallest_normal * format.unit:
                message = (
                    f"{given}, which is 0 in {format}. As an epsilon it may guard nothing in "
                    "PyTorch, so that zeros give NaN."
                )
                found.append(Finding(path, "constant", message, _TOO_SMALL, op=op))
    return found
