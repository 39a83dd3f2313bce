"""Products, norms, attention and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dfdx_py as dx
from dfdx_py.errors import ArgumentError
from dfdx_py.interop.aten.registry import TRANSLATIONS, aten, fused, here, promoting, table, whole
from dfdx_py.nn import functional as F
from dfdx_py.tensor import Tensor
from dfdx_py.tensor.graph import observed_by
from dfdx_py.tensor.primitives import widen

Optional = Tensor | None


def _added_product(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return alpha * (a @ b) + beta * x if beta else alpha * (a @ b)  # A NaN in x is ignored then.


_whole_product = whole("matmul", _added_product)


@aten("addmm", "addmv", "baddbmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if alpha == beta == 1 and b.ndim == 2 and x.shape == b.shape[1:]:
        return F.linear(a, b.T, x)
    return _whole_product(x, a, b, beta, alpha)


@aten("tensordot")
def _tensordot(a: Tensor, b: Tensor, of_a: list[int], of_b: list[int]) -> Tensor:
    left = [chr(ord("a") + axis) for axis in range(a.ndim)]
    right = [chr(ord("A") + axis) for axis in range(b.ndim)]
    for mine, theirs in zip(of_a, of_b, strict=True):
        right[theirs] = left[mine]
    kept = "".join(letter for letter in left + right if (letter in left) != (letter in right))
    return dx.einsum(f"{''.join(left)},{''.join(right)}->{kept}", a, b)


@fused("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Optional) -> Tensor:
    product = dx.einsum("...i,oij,...j->...o", a, weight, b)
    return product if bias is None else product + bias


@aten("batch_norm")
def _batch_norm(
    x: Tensor, weight: Optional, bias: Optional, mean: Optional, variance: Optional, *options: Any
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, *options)


@aten("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: Any,
    variance: Any,
    uses_own: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if not uses_own:
        return F.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    if mean is not None:
        with observed_by(()):
            values = widen(x.detach()).flatten(2)
            news = values.mean((0, 2)), values.var(2, correction=1).mean(0)
            for old, new in zip((mean, variance), news, strict=True):
                old.assign(old + momentum * (new.to(old.dtype) - old))
    return F.group_norm(x, x.shape[1], weight, bias, eps)


@fused("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    return direction * (length / dx.linalg.vector_norm(direction, axis=others, keepdims=True))


@aten("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dropout_p = 0 if here.fixes_draws else dropout_p
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@aten("embedding")
def _embedding(weight: Tensor, ids: Tensor, padding: int, by_count: bool, sparse: bool) -> Tensor:
    if by_count:
        raise ArgumentError("scale_grad_by_freq is not translated.")
    return F.embedding(ids, weight, None if padding < 0 else padding)


@fused("embedding_bag.padding_idx")
def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    starts: Tensor,
    by_count: bool,
    mode: int,
    sparse: bool,
    shares: Optional,
    has_end: bool,
    padding: int | None,
) -> tuple[Tensor]:
    if by_count or mode == 2:
        raise ArgumentError("scale_grad_by_freq and mode='max' are not translated.")
    starts = starts[:-1] if has_end else starts
    bags = (dx.arange(len(ids), dtype=starts.dtype, device=ids.device)[:, None] >= starts).sum(
        1
    ) - 1
    counted = ids != (-1 if padding is None else padding)
    rows = F.embedding(ids, weight) * (1 if shares is None else shares[:, None])
    sums = dx.zeros((len(starts), weight.shape[1]), dtype=weight.dtype, device=weight.device)
    sums = sums.at[bags].add(dx.where(counted[:, None], rows, 0))
    counts = dx.zeros_like(sums[:, 0]).at[bags].add(counted.to(sums.dtype))
    return (sums / counts.clip(1)[:, None] if mode else sums,)


@fused("linalg_cross")
def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    return dx.roll(a * dx.roll(b, -1, dim) - dx.roll(a, -1, dim) * b, -1, dim)


def _einsum(equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    return dx.einsum(equation, *operands)


table(
    {
        "linear": F.linear,
        "matmul mm bmm mv dot vdot": dx.matmul,
        "outer": promoting(dx.outer),
        "einsum": _einsum,
        "layer_norm": F.layer_norm,
        "rms_norm": F.rms_norm,
        "group_norm": F.group_norm,
    }
)
TRANSLATIONS["torch.normalize"] = F.normalize
