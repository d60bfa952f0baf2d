"""Pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.from_torch.aten.rules import Sizes, is_integral, rule

_AVERAGE_POOLS = {2: functional.avg_pool2d, 3: functional.avg_pool3d}


def _adaptive_windows(length: int, size: int) -> list[range]:
    return [range(at * length // size, -(-(at + 1) * length // size)) for at in range(size)]


def _adaptive_pool(reduce: Callable[[Tensor, int], Tensor], x: Tensor, sizes: Sizes) -> Tensor:
    """The windows are boxes, so one axis can be pooled at a time."""
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        if not isinstance(x.shape[axis], int):
            x = _pool_any_length(reduce, x, axis, size)
            continue
        if x.shape[axis] % size == 0:
            x = reduce(x.unflatten(axis, (size, -1)), axis + 1)
            continue
        windows = _adaptive_windows(x.shape[axis], size)
        x = torch.stack([reduce(x.narrow(axis, w.start, len(w)), axis) for w in windows], axis)
    return x


def _pool_any_length(reduce: Callable[..., Tensor], x: Tensor, axis: int, size: int) -> Tensor:
    """Each window looks at the whole of a dynamic axis, through a mask."""
    if size == 1:
        return reduce(x, axis, True)
    length, steps, rows = x.shape[axis], torch.arange(size)[:, None], x.movedim(axis, -1)
    # `place` is in window `step` if [place, place + 1) meets [step, step + 1) * length / size.
    places = torch.arange(length) * size
    outside = (places + size <= steps * length) | (places >= (steps + 1) * length)
    if reduce is torch.amax:
        return torch.where(outside, -torch.inf, rows[..., None, :]).amax(-1).movedim(-1, axis)
    totals = torch.where(outside, 0.0, rows[..., None, :]).sum(-1)
    return (totals / (~outside).sum(-1)).movedim(-1, axis)


def _adaptive_mean(x: Tensor, sizes: Sizes) -> Tensor:
    """The exporter's own would fix a dynamic axis."""
    is_fixed = all(isinstance(length, int) for length in x.shape[-2:])
    return (
        NotImplemented
        if is_fixed or list(sizes) == [1, 1]
        else _adaptive_pool(torch.mean, x, sizes)
    )


def _largest_in(x: Tensor, windows: Sequence[Sequence[Sizes]]) -> tuple[Tensor, Tensor]:
    """Values and flat indices. `windows` lists, for each pooled axis, where each window lies."""
    rank = len(windows)
    places = torch.zeros([1] * 2 * rank, dtype=torch.int64)
    for axis, (along, length) in enumerate(zip(windows, x.shape[-rank:], strict=True)):
        width = max(map(len, along))
        table = torch.tensor([[*w, *[w[-1]] * (width - len(w))] for w in along])
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = table.shape
        places = places * length + table.view(shape)
    places = places.flatten(rank)
    flat = x.flatten(-rank)
    gathered = flat.index_select(-1, places.flatten()).unflatten(-1, places.shape)
    values = gathered.amax(-1, keepdim=True)
    # The first of equal numbers wins, but the last NaN.
    indices = places.masked_fill(gathered != values, flat.shape[-1]).amin(-1)
    if x.is_floating_point():
        indices = torch.where(values[..., 0].isnan(), (places * gathered.isnan()).amax(-1), indices)
    return values[..., 0], indices


def _adaptive_max_pool(x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    return _largest_in(x, list(map(_adaptive_windows, x.shape[-len(sizes) :], sizes)))


def _each_axis(rank: int, setting: Sizes | int) -> list[int]:
    given = [setting] if isinstance(setting, int) else list(setting)
    return given * (rank // len(given))


def _starts(length: int, span: int, stride: int, padding: int, ceil_mode: bool) -> range:
    """With `ceil_mode`, a last window may hang over, as long as it starts inside."""
    end = length + padding - span + 1
    return range(-padding, min(end + stride - 1, length) if ceil_mode else end, stride)


def _max_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    windows = []
    settings = [_each_axis(rank, item) for item in (kernel, stride or kernel, padding, dilation)]
    for length, size, step, pad, gap in zip(x.shape[-rank:], *settings, strict=True):
        span = gap * (size - 1) + 1
        spans = [range(at, at + span, gap) for at in _starts(length, span, step, pad, ceil_mode)]
        windows.append([[at for at in window if 0 <= at < length] for window in spans])
    return _largest_in(x, windows)


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The exporter ignores `divisor_override`."""
    if divisor_override is None or is_integral(x):
        return NotImplemented
    kernel, stride, padding = (_each_axis(rank, at) for at in (kernel, stride or kernel, padding))
    margins: list[int] = []
    for length, size, step, pad in zip(x.shape[-rank:], kernel, stride, padding, strict=True):
        last = _starts(length, size, step, pad, ceil_mode)[-1]
        margins = [pad, max(last + size - length, 0), *margins]
    means = _AVERAGE_POOLS[rank](functional.pad(x, margins), kernel, stride)
    return means * (math.prod(kernel) / divisor_override)


rule("adaptive_avg_pool2d", "_adaptive_avg_pool2d")(_adaptive_mean)
rule("_adaptive_avg_pool3d")(partial(_adaptive_pool, torch.mean))
rule("max_pool2d_with_indices", outputs=1)(torch.max_pool2d)
rule("max_pool3d_with_indices", outputs=1)(torch.max_pool3d)
for _rank in (2, 3):
    rule(f"adaptive_max_pool{_rank}d", outputs=1)(partial(_adaptive_pool, torch.amax))
    rule(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
