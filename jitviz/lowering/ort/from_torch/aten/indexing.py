"""Picking and scattering elements."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.from_torch.aten import rules
from jitviz.lowering.ort.from_torch.aten.rules import Operand, Sizes, rule


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    """PyTorch refuses a negative index, which ONNX would count from the end."""
    return functional.embedding(indices.masked_fill(indices < 0, -len(weight) - 1), weight)


@rule("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (part.flatten() for part in torch.broadcast_tensors(x, mask))
    return x.index_select(0, mask.nonzero().flatten())


@rule("squeeze.dims", "squeeze_copy.dims")
def _squeeze(x: Tensor, dims: list[int]) -> Tensor:
    axes = rules.axes_of(x, dims) if dims else []
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@rule("split.Tensor")
def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    """The exporter's own breaks on a size that is computed."""
    if isinstance(size, int):
        return NotImplemented
    count = int((x.shape[dim] + size - 1) // size)
    return [torch.ops.aten.slice(x, dim, at * size, (at + 1) * size) for at in range(count)]


@rule("chunk")
def _chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule("diagonal")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if all(isinstance(length, int) for length in x.shape):
        return NotImplemented
    steps = torch.arange(x.diagonal(offset, dim1, dim2).shape[-1])
    return x.movedim((dim1, dim2), (-2, -1))[..., steps - min(offset, 0), steps + max(offset, 0)]


@rule("roll")
def _roll(x: Tensor, shifts: Sizes, dims: Sizes = ()) -> Tensor:
    """The exporter's own takes no computed shift, and none that is longer than a dynamic axis."""
    if all(isinstance(size, int) for size in (*shifts, *x.shape)):
        return NotImplemented
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        x = x.index_select(dim, (torch.arange(length) - shift) % torch.full((), length))
    return x


@rule("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten().index_select(0, index.flatten()).view(index.shape)


@rule("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.flatten(), 0, index.flatten(), source.flatten()).view(x.shape)


@rule("unique_consecutive")
def _unique_runs(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, ...]:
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


def _neutral(reduce: str, x: Tensor) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if x.is_floating_point():
        return -torch.inf if reduce == "amax" else torch.inf
    return torch.iinfo(x.dtype).min if reduce == "amax" else torch.iinfo(x.dtype).max


@rule("scatter_reduce")
@rules.also_on_scalars
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not index.numel():
        return x.clone()
    index, source = torch.atleast_1d(index), torch.atleast_1d(source)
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
        return (total // counts if rules.is_integral(x) else total / counts).to(x.dtype)
    result = x.scatter_reduce(dim, index, source, reduce)
    if reduce == "prod" or rules.is_integral(x):
        return result
    nans = x.isnan().int().scatter_add(dim, index, source.isnan().int())
    return result.masked_fill(nans > 0, torch.nan)


# PyTorch gives all three parts, whichever were asked for.
rule("unique_dim")(lambda x, dim, *_: torch.ops.aten.unique_dim.default(x, dim, True, True, True))
rule("scatter_add")(lambda x, dim, index, source: _scatter_reduce(x, dim, index, source, "sum"))


@rule("scatter")
@rules.also_on_scalars
def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Operand, *, reduce: str | None = None
) -> Tensor:
    if not index.numel():
        return x.clone()
    index = torch.atleast_1d(index)
    if not isinstance(source, Tensor):
        source = torch.full_like(index, source, dtype=x.dtype)
    if reduce:
        return _scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod")
    return x.scatter(dim, index, torch.atleast_1d(source)[tuple(map(slice, index.shape))])


@rule("index_reduce")
@rules.also_on_scalars
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **kw: Any) -> Any:
    index = index.long().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return _scatter_reduce(x, dim, index, source, *rest, **kw)


def strided_view(
    base: Tensor, at: int, x: Tensor, size: Sizes, stride: Sizes, storage_offset: int | None = None
) -> Tensor:
    """`x.as_strided`, where `x` lies in `base`, whose own offset was `at` when traced.

    The exporter would count from the first element of `x`, and in C order.
    """
    if storage_offset is not None and at:
        raise ValueError("it counts from the start of a storage of which its operand is a part")
    first = x.storage_offset() if storage_offset is None else storage_offset
    span = sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    agrees = x.is_contiguous() and (storage_offset is None or x.storage_offset() == 0)
    if not all(size) or (agrees and first - x.storage_offset() + span < x.numel()):
        return x.as_strided(size, stride, storage_offset)
    order = sorted(range(base.ndim), key=base.stride, reverse=True)
    in_memory_order = base.permute(order)
    if not in_memory_order.is_contiguous() or first + span >= base.numel():
        raise ValueError("it can reach memory between or beyond its operand's elements")
    # Export cannot write through the view below. A diagonal is the same in either order.
    places = int(first) + np.tensordot(np.array(stride, int), np.indices(size), 1)
    in_c_order = np.arange(base.numel()).reshape(base.shape).transpose(order).ravel()
    if x is base and np.array_equal(in_c_order[places], places):
        return x.as_strided(size, stride, storage_offset)
    return in_memory_order.view(-1)[first:].as_strided(size, stride)
