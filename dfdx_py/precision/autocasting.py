"""Mixed precision by a rule for each kind of op."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from dfdx_py.dtypes import bf16, f32, f64
from dfdx_py.errors import ArgumentError
from dfdx_py.precision.casting import Caster, current_caster
from dfdx_py.precision.formats import NATIVE, PRODUCTS, Format, Target, as_format
from dfdx_py.tensor import nesting
from dfdx_py.tensor.dispatch import OP_NAMES, Call
from dfdx_py.tensor.graph import modes, observed_by

# Ops whose results may be far larger or smaller than their inputs, or must resolve small changes.
WIDE_OPS = frozenset(
    {
        *("exp", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "pow", "square", "sinh"),
        *("cosh", "tan", "reciprocal", "rsqrt", "softplus", "logsigmoid"),
        *("sum", "prod", "cumulative_sum", "var", "std", "vector_norm", "logsumexp"),
        *("softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "batch_norm"),
        *("normalize", "cross_entropy", "nll_loss", "kl_div", "binary_cross_entropy_with_logits"),
        *("mse_loss", "rmse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"),
    }
)


class _ByKind(Caster):
    def __init__(self, format: Format, narrow: Collection[str], wide: Collection[str]) -> None:
        super().__init__(format, path=None)
        self._narrow, self._wide = narrow, wide

    def format_for(self, op: str, dtypes: set[Any]) -> Format | None:
        if op in self._narrow:
            return self.format
        if len(dtypes) > 1 or (dtypes and op in self._wide):
            return NATIVE[f64 if f64 in dtypes else f32]
        return None

    def __call__(self, call: Call) -> Any:
        dtypes = {x.dtype for x in nesting.floats_in((call.args, call.kwargs))}
        format = None if call.name == "assigned" else self.format_for(call.name, dtypes)
        return format.run(call) if format else call.run(*call.args, **call.kwargs)


@contextmanager
def autocast(
    dtype: Target = bf16,
    *,
    enabled: bool = True,
    narrow: Collection[str] = (),
    wide: Collection[str] = (),
) -> Iterator[None]:
    """A context, or a decorator, in which this thread's ops choose their precision by kind.

    Matrix products, convolutions and attention run in `dtype`. Sums, norms, softmax, losses, powers
    and logarithms run in at least f32, as does any op whose inputs differ in dtype. `narrow` and
    `wide` name further ops for the two kinds. Parameters keep their dtype, and so do their
    gradients. `enabled=False` suspends an autocast around this one.
    """
    format = as_format("autocast", dtype)
    more_narrow, more_wide = (
        {each} if isinstance(each, str) else {*each} for each in (narrow, wide)
    )
    if unknown := (more_narrow | more_wide) - OP_NAMES or more_narrow & more_wide:
        raise ArgumentError(
            f"autocast: narrow and wide name ops like 'softmax', each once: {sorted(unknown)}."
        )
    caster = _ByKind(format, (PRODUCTS | more_narrow) - more_wide, WIDE_OPS | more_wide)
    around = current_caster()
    if around and around.path is not None:
        context = around.with_autocast(caster.format_for if enabled else None).installed()
    elif enabled:
        context = caster.installed()
    else:
        context = observed_by(tuple(x for x in modes.observers if not isinstance(x, _ByKind)))
    with context:
        yield
