"""Interpolation, on a regular grid or at given points."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import dfdx_py as dx
from dfdx_py.errors import ArgumentError
from dfdx_py.interop.aten.registry import Translation, adapt, aten, floats_only, fused, table, whole
from dfdx_py.nn import functional as F
from dfdx_py.tensor import Tensor

_CUBIC = -0.75
"""The slope at 1 of the cubic kernel, as PyTorch has it."""


def _nearest(mode: Any) -> Translation:
    def run(x: Tensor, size: Any, scales: Any) -> Tensor:
        if x.dtype.is_float:
            return F.interpolate(x, size, scales, mode)
        return F.interpolate(x.to(dx.f32), size, scales, mode).to(x.dtype)  # PyTorch takes only u8.

    return run


def _linear(mode: Any) -> Translation:
    return lambda x, size, corners, scales: F.interpolate(x, size, scales, mode, corners)


def _cubic(distance: Any) -> Any:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, _CUBIC * (distance - 1) * (distance - 2) ** 2)


def _resampled(x: Tensor, size: Any, corners: bool, scales: Any, *, reach: int) -> Tensor:
    """Each axis in turn, from the `reach` inputs on either side of each result."""
    for number, length in enumerate(x.shape[2:]):
        count = size[number] if size else int(length * scales[number])
        if count == length and reach == 1:  # Whatever the scale, as in PyTorch.
            continue
        if corners:
            places = np.arange(count) * ((length - 1) / max(count - 1, 1))
        else:
            places = (np.arange(count) + 0.5) * (length / count if size else 1 / scales[number])
            places -= 0.5
        taps = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
        distance = abs(taps - places[:, None])
        weights = _cubic(distance) if reach == 2 else 1 - distance
        terms = dx.moveaxis(x, 2 + number, -1)[..., taps.clip(0, length - 1)]
        terms = terms * dx.array(weights, dtype=x.dtype, device=x.device)
        x = dx.moveaxis(terms.sum(-1), -1, 2 + number)
    return x


def _taps(
    grid: Tensor, length: int, is_nearest: bool, has_border: bool, corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The positions along one axis that each point reads, their weights, and which exist."""
    place = (grid + 1) * (length - 1) / 2 if corners else ((grid + 1) * length - 1) / 2
    if has_border:  # As in PyTorch, the border has no slope, and NaN goes to the first pixel.
        place = dx.where(place >= length - 1, length - 1, dx.where(place > 0, place, 0))
    low = dx.round(place) if is_nearest else dx.floor(place)
    taps = [(low, 1 - (place - low)), (low + 1, place - low)]
    return [
        (at.clip(0, length - 1).to(dx.i64), weight, (at >= 0) & (at < length))
        for at, weight in ([(low, dx.ones_like(low))] if is_nearest else taps)
    ]


@fused("grid_sampler")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Any:
    if x.ndim != 4 or 2 in (mode, padding):
        raise ArgumentError("volumes, bicubic sampling and reflection are not translated.")
    options = bool(mode), bool(padding), corners
    samples, pixels = dx.arange(len(x), device=x.device)[:, None, None], dx.moveaxis(x, 1, -1)
    terms = [
        dx.where((has_row & has_column)[..., None], pixels[samples, row, column], 0)
        * (down * across)[..., None]
        for row, down, has_row in _taps(grid[..., 1], x.shape[2], *options)
        for column, across, has_column in _taps(grid[..., 0], x.shape[3], *options)
    ]
    return dx.moveaxis(sum(terms[1:], terms[0]), -1, 1)


table(
    {
        "upsample_linear1d.vec": _linear("linear"),
        "upsample_bilinear2d.vec": _linear("bilinear"),
        "upsample_trilinear3d.vec": whole("interpolate", functools.partial(_resampled, reach=1)),
        "upsample_bicubic2d.vec": whole("interpolate", functools.partial(_resampled, reach=2)),
    }
)
adapt(floats_only, "upsample_bilinear2d.vec upsample_bicubic2d.vec")
for _rank in (1, 2, 3):
    aten(f"upsample_nearest{_rank}d.vec")(_nearest("nearest"))
    aten(f"_upsample_nearest_exact{_rank}d.vec")(_nearest("nearest-exact"))
