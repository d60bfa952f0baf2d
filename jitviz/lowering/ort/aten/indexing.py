"""Picking and scattering elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.aten.rules import also_on_scalars, axes_of, is_integral, rule


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """PyTorch refuses a negative index, which ONNX would count from the end."""
    return functional.embedding(indices.masked_fill(indices < 0, -len(weight) - 1), weight)


@rule("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (part.flatten() for part in torch.broadcast_tensors(x, mask))
    return x.index_select(0, mask.nonzero().flatten())


@rule("squeeze.dims", "squeeze_copy.dims")
def _squeeze(x: Tensor, dims: list[int]) -> Tensor:
    axes = axes_of(x, dims) if dims else []
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@rule("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten().index_select(0, index.flatten()).view(index.shape)


@rule("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.flatten(), 0, index.flatten(), source.flatten()).view(x.shape)


@rule("unique_dim")
def _unique_along(x: Tensor, dim: int, *_: Any) -> Any:
    """PyTorch gives all three parts, whichever were asked for."""
    return torch.ops.aten.unique_dim.default(x, dim, True, True, True)


@rule("unique_consecutive")
def _unique_runs(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None or not x.numel() or not x.dim():
        return NotImplemented
    flat, steps = x.flatten(), torch.arange(x.numel())
    is_first = (flat != flat.roll(1)) | (steps == 0)
    starts = is_first.nonzero().flatten()
    ends = ((flat != flat.roll(-1)) | (steps == len(flat) - 1)).nonzero().flatten()
    torch._check(starts.shape[0] == ends.shape[0])
    inverse = (is_first.cumsum(0) - 1).view(x.shape) if return_inverse else steps[:0]
    return flat.index_select(0, starts), inverse, ends - starts + 1 if return_counts else steps[:0]


@rule("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None:
        return NotImplemented
    weights = weights if weights.dtype is torch.float32 else weights.double()
    bins = torch.zeros_like(x.bincount(minlength=minlength), dtype=weights.dtype)
    return bins.scatter_add(0, x.long(), weights)


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.dim() else x[None]


def _neutral(reduce: str, x: Tensor) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if x.is_floating_point():
        return -torch.inf if reduce == "amax" else torch.inf
    return torch.iinfo(x.dtype).min if reduce == "amax" else torch.iinfo(x.dtype).max


@rule("scatter_reduce")
@also_on_scalars
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not index.numel():
        return x.clone()
    index, source = _with_an_axis(index), _with_an_axis(source)
    source = source[tuple(map(slice, index.shape))]  # ONNX takes none that is larger
    if x.dtype is torch.bool and reduce != "sum":
        parts = (x.int(), dim, index, source.int(), reduce)
        return _scatter_reduce(*parts, include_self=include_self).bool()
    if not include_self:
        x = x.scatter(dim, index, torch.full_like(source, _neutral(reduce, x)))
    if reduce == "sum":
        return x.scatter_add(dim, index, source)
    if reduce == "mean":
        counts = torch.full_like(x, int(include_self), dtype=torch.int64)
        counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
        total, counts = x.scatter_add(dim, index, source), counts + (counts == 0)
        return (total // counts if is_integral(x) else total / counts).to(x.dtype)
    result = x.scatter_reduce(dim, index, source, reduce)
    if reduce == "prod" or is_integral(x):
        return result
    nans = x.isnan().int().scatter_add(dim, index, source.isnan().int())
    return result.masked_fill(nans > 0, torch.nan)


rule("scatter_add")(lambda x, dim, index, source: _scatter_reduce(x, dim, index, source, "sum"))


@rule("scatter")
@also_on_scalars
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Any:
    if not index.numel():
        return x.clone()
    index = _with_an_axis(index)
    if not isinstance(source, Tensor):
        source = torch.full_like(index, source, dtype=x.dtype)
    if reduce:
        return _scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod")
    return x.scatter(dim, index, _with_an_axis(source)[tuple(map(slice, index.shape))])


@rule("index_reduce")
@also_on_scalars
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **kw: Any) -> Any:
    index = index.long().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return _scatter_reduce(x, dim, index, source, *rest, **kw)


def strided_view(
    whole: Tensor,
    start: int,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """`x.as_strided`, where `x` lies in `whole`, which lay at `start` in its storage when traced.

    The exporter would count from the first element of `x`, and in C order.
    """
    if storage_offset is not None and start:
        raise ValueError("it counts from the start of a storage of which its operand is a part")
    first = x.storage_offset() if storage_offset is None else storage_offset
    span = sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    agrees = x.is_contiguous() and (storage_offset is None or x.storage_offset() == 0)
    if not all(size) or (agrees and first - x.storage_offset() + span < x.numel()):
        return x.as_strided(size, stride, storage_offset)
    order = sorted(range(whole.ndim), key=whole.stride, reverse=True)
    in_memory_order = whole.permute(order)
    if not in_memory_order.is_contiguous() or first + span >= whole.numel():
        raise ValueError("it can reach memory between or beyond its operand's elements")
    # Export cannot write through the view below. A diagonal is the same in either order.
    places = int(first) + np.tensordot(np.array(stride, int), np.indices(size), 1)
    in_c_order = np.arange(whole.numel()).reshape(whole.shape).transpose(order).ravel()
    if x is whole and np.array_equal(in_c_order[places], places):
        return x.as_strided(size, stride, storage_offset)
    return in_memory_order.view(-1)[first:].as_strided(size, stride)
