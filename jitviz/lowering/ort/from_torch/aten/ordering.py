"""Sorting, ranks and searches. ONNX's TopK is stable, and ranks NaN highest as PyTorch does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten.indexing import take
from jitviz.lowering.ort.from_torch.aten.rules import Operand, also_on_scalars, promoted, rule, scan
from jitviz.runtime.bisection import count_leading

_SHORT_TABLE = 8  # comparing each key with so few is faster than a search


@rule("sort")
@also_on_scalars
def _sorted(x: Tensor, dim: int = -1, descending: bool = False, **_: object) -> Sequence[Tensor]:
    if not x.numel():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    keys = x.int() if x.dtype is torch.bool else x
    values, indices = keys.topk(x.shape[dim], dim, largest=descending)
    return values.to(x.dtype), indices


def _at_rank(x: Tensor, ranks: Tensor | int, dim: int, keepdim: bool) -> list[Tensor]:
    parts = [
        part.gather(dim, ranks) if isinstance(ranks, Tensor) else part.narrow(dim, ranks, 1)
        for part in _sorted(x, dim)
    ]
    return parts if keepdim else [part.squeeze(dim) for part in parts]


@rule("kthvalue")
@also_on_scalars
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _at_rank(x, k - 1, dim, keepdim)


@also_on_scalars
def _median(x: Tensor, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool) -> Any:
    if dim is None:
        return _median(x.flatten(), 0, skips_nan=skips_nan)[0]
    length = x.shape[dim]
    if not x.is_floating_point():
        return _at_rank(x, (length - 1) // 2, dim, keepdim)
    count = (~x.isnan()).sum(dim, keepdim=True)
    middle = (count - 1).clamp(0, length) // 2
    ranks = middle if skips_nan else torch.where(count < length, count, middle)
    return _at_rank(x, ranks, dim, keepdim)


@rule("mode")
@also_on_scalars
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    """The longest run among the sorted values, or the first such."""
    values, steps = _sorted(x, dim)[0], _steps(x, dim)
    starts = scan(torch.maximum, steps * (values != values.roll(1, dim)), dim)
    return _at_rank(x, (steps - starts).argmax(dim, keepdim=True), dim, keepdim)


def _steps(x: Tensor, dim: int) -> Tensor:
    """Each element's position along `dim`, in a shape that broadcasts."""
    return torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


@also_on_scalars
def _running(x: Tensor, dim: int, *, choose: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """The index is that of the latest element to match or beat all before it."""
    values = scan(choose, x, dim)
    is_record = (x == values) | x.isnan() if x.is_floating_point() else x == values
    return [values, scan(torch.maximum, _steps(x, dim) * is_record, dim)]


@rule("searchsorted")
def searchsorted(
    table: Tensor,
    keys: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    table, keys = promoted(table if sorter is None else table.gather(-1, sorter), keys)

    def is_passed(at: Tensor) -> Tensor:
        entries = table.gather(-1, at) if table.dim() > 1 else take(table, at)
        return ~(entries > keys if right or side == "right" else entries >= keys)

    # Each round halves the spans as PyTorch does, so that even a table with NaN gives the same.
    length = table.shape[-1]
    starts, ends = np.array([0]), np.array([length])
    span = torch.zeros_like(keys, dtype=torch.int64)
    for _ in range(length.bit_length()):
        middles = (starts + ends) // 2
        span = span + is_passed(take(torch.tensor(middles.clip(0, length - 1)), span)) * len(starts)
        starts, ends = np.r_[starts, np.minimum(middles + 1, ends)], np.r_[middles, ends]
    return take(torch.tensor(starts), span).to(torch.int32 if out_int32 else torch.int64)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return NotImplemented
    places = searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True)
    return places.to(repeats.dtype)


@rule("isin")
def _isin(x: Operand, table: Operand, *, invert: bool = False, **_: object) -> Tensor:
    x, table = promoted(x, table)
    table = table.flatten()
    if not len(table):
        found = torch.zeros_like(x, dtype=torch.bool)
    elif len(table) <= _SHORT_TABLE:
        found = (x[..., None] == table).any(-1)
    else:
        table = _sorted(table)[0]
        keys = x.flatten()
        at = count_leading(len(table) - 1, lambda at: table[at] < keys, torch.zeros(1).long())
        found = (table[at] == keys).view(x.shape)
    return ~found if invert else found


@rule("histc")
def _histc(x: Tensor, bins: int = 100, min: Operand = 0, max: Operand = 0) -> Tensor:
    x = x.flatten()
    if min == max:
        margin = (x.min() == x.max()).to(x.dtype)
        min, max = x.min() - margin, x.max() + margin
    inside = (x >= min) & (x <= max)
    places = ((x - min) * bins / (max - min)).masked_fill(~inside, 0).long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=torch.int64).scatter_add(0, places, inside.long()).to(x.dtype)


@rule("_grouped_mm")
def _grouped_mm(rows: Tensor, experts: Tensor, ends: Tensor, *options: object) -> Tensor:
    """Each expert takes all the rows, since the lengths of the groups depend on the data."""
    if (rows.dim(), experts.dim()) != (2, 3) or any(option is not None for option in options):
        raise NotImplementedError("only rows in groups, times one matrix for each group")
    groups = searchsorted(ends, torch.arange(len(rows)), right=True).clamp(0, len(experts) - 1)
    return (rows @ experts)[groups, torch.arange(len(rows))]


rule("topk")(lambda x, *_: NotImplemented if x.dim() else _sorted(x))
rule("median")(partial(_median, skips_nan=False))
rule("nanmedian")(partial(_median, skips_nan=True))
rule("cummax")(partial(_running, choose=torch.maximum))
rule("cummin")(partial(_running, choose=torch.minimum))
rule("bucketize")(lambda x, edges, **options: searchsorted(edges, x, **options))
