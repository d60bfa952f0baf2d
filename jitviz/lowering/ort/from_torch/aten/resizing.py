"""`interpolate` and `grid_sample`.

The exporter resizes by the sizes alone, also where a rounded size hides the true scale.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten.rules import Sizes, is_integral, rule

_SMALL_IMAGE = 128  # its kernel takes a size that is kept or doubled as the scale
_BILINEAR, _BICUBIC = 0, 2
_ZEROS, _REFLECTION = 0, 2
_FAR = 6e4  # off any image, and finite in fp16

Filter = Callable[[np.ndarray], np.ndarray]
Taps = tuple[np.ndarray, np.ndarray]  # for each new position: the old ones, and their weights


def _axes(x: Tensor, sizes: Sizes, scales: Sequence[float | None]) -> list[tuple[int, int, float]]:
    """Each axis's old length, its new one, and how far apart the new samples lie."""
    given = zip(x.shape[2:], sizes, (*scales, None, None, None), strict=False)
    return [(old, new, 1 / scale if scale else old / new) for old, new, scale in given]


def _nearest(shift: float, x: Tensor, sizes: Sizes, *scales: float | None) -> Tensor:
    axes = _axes(x, sizes, scales)
    if not shift and len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE:
        axes = [(old, new, old / new if new in (old, 2 * old) else step) for old, new, step in axes]
    if not shift and all(new % old == 0 and step == old / new for old, new, step in axes):
        return NotImplemented
    for axis, (old, new, step) in enumerate(axes, 2):
        places = (np.arange(new, dtype=np.float32) + shift) * np.float32(step)
        x = x.index_select(axis, torch.tensor(places.astype(np.int64).clip(0, old - 1)))
    return x


def _nearest_at_any_size(x: Tensor, sizes: Sizes | None, scales: Sequence[float] | None) -> Tensor:
    """The kernel divides where PyTorch multiplies, and so picks a neighbour at some sizes."""
    if scales and all(scale == int(scale) for scale in scales):
        return NotImplemented
    olds = x.shape[2:]
    sizes = sizes or [torch.sym_int(old * s) for old, s in zip(olds, scales or (), strict=True)]
    if all(isinstance(size, int) for size in (*olds, *sizes)):
        return _nearest(0, x, sizes, *scales or ())
    is_small = torch.scalar_tensor(sum(sizes), dtype=torch.int64) <= _SMALL_IMAGE
    for axis, pair in enumerate(zip(olds, sizes, strict=True)):
        old, new = (torch.scalar_tensor(size, dtype=torch.float32) for size in pair)
        step = torch.tensor(1 / scales[axis], dtype=torch.float32) if scales else old / new
        if scales and len(sizes) == 2:
            step = torch.where(is_small & ((new == old) | (new == 2 * old)), old / new, step)
        places = torch.minimum(torch.arange(pair[1]).float() * step, old - 1)
        x = x.index_select(2 + axis, places.long())
    return x


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, far * (distance < 2))


def _taps(weigh: Filter, reach: int, smooths: bool, old: int, new: int, step: float) -> Taps:
    """Antialiasing widens the filter, and leaves out what lies beyond the edge."""
    stretch = max(step, 1) if smooths else 1
    centres = (np.arange(new)[:, None] + 0.5) * step - 0.5
    if reach == 1 and not smooths:
        centres = centres.clip(0)
    reach = math.ceil(reach * stretch)
    places = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    weights = weigh(np.abs(places - centres) / stretch)
    if smooths:
        weights = weights * (places >= 0) * (places < old)
        totals = weights.sum(1, keepdims=True)
        weights = weights / np.where(totals, totals, 1)
    return places.clip(0, old - 1), weights


def _weighed(x: Tensor, axis: int, places: np.ndarray, weights: np.ndarray) -> Tensor:
    terms = x.index_select(axis, torch.tensor(places.ravel())).unflatten(axis, places.shape)
    weights = weights.reshape(*places.shape, *[1] * (x.dim() - 1 - axis))
    return (terms * torch.tensor(weights, dtype=x.dtype)).sum(axis + 1, dtype=x.dtype)


def _in_fixed_point(x: Tensor, axis: int, places: np.ndarray, weights: np.ndarray) -> Tensor:
    """PyTorch resizes bytes with 16-bit weights, and goes back to bytes after each axis."""
    bits = max(n for n in range(23) if round(weights.max() * 2**n) < 2**15)
    unit = 2**bits
    total = _weighed(x.int(), axis, places, np.rint(weights * unit)) + unit // 2
    return (total.clamp(0, 255 * unit) >> bits).to(torch.uint8)


def _filtered(
    weigh: Filter,
    reach: int,
    smooths: bool,
    x: Tensor,
    sizes: Sizes,
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    axes = _axes(x, sizes, scales)
    if align_corners:
        axes = [(old, new, (old - 1) / (new - 1) if new > 1 else 0) for old, new, _ in axes]
    is_plain = align_corners or all(math.isclose(step * new, old) for old, new, step in axes)
    if x.dtype is torch.uint8 and len(sizes) == 2 and not align_corners:
        for axis, (old, new, step) in reversed(list(enumerate(axes, 2))):
            if old != new:
                x = _in_fixed_point(x, axis, *_taps(weigh, reach, smooths, old, new, step))
        return x.clone()
    if is_plain and len(sizes) == 1:  # the kernel would spread a NaN to other channels
        row = torch.ops.aten.upsample_bilinear2d(x.unsqueeze(2), [1, *sizes], align_corners)
        return row.squeeze(2)
    if is_integral(x) or (is_plain and not (smooths and align_corners)):
        return NotImplemented
    for axis, (old, new, step) in enumerate(axes, 2):
        if old == new and (smooths or reach == 1):  # PyTorch copies it, whatever the scale
            continue
        x = _weighed(x, axis, *_taps(weigh, reach, smooths, old, new, step))
    return x.clone()


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    rule(f"upsample_nearest{_rank}d.default")(partial(_nearest, 0))
    rule(f"upsample_nearest{_rank}d.vec")(_nearest_at_any_size)
    rule(f"_upsample_nearest_exact{_rank}d.default")(partial(_nearest, 0.5))
    rule(f"upsample_{_name}{_rank}d.default")(partial(_filtered, _triangle, 1, False))
rule("upsample_bicubic2d.default")(partial(_filtered, partial(_cubic, -0.75), 2, False))
rule("_upsample_bilinear2d_aa.default")(partial(_filtered, _triangle, 1, True))
rule("_upsample_bicubic2d_aa.default")(partial(_filtered, partial(_cubic, -0.5), 2, True))


@rule("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """The kernel takes a coordinate that is NaN or infinite as -1, and loses one that is huge."""
    is_lost = ~grid.isfinite().all(-1)
    if padding == _ZEROS:
        grid = grid.masked_fill(~grid.isfinite(), _FAR)
    elif padding == _REFLECTION:
        grid = grid.masked_fill(grid.abs() > _FAR, -1)
    result = torch.grid_sampler(x, grid.clamp(-_FAR, _FAR), mode, padding, align_corners)
    if mode == _BICUBIC or (mode, padding) == (_BILINEAR, _ZEROS):
        return result.masked_fill(is_lost[:, None], torch.nan)
    return result
