"""Picking and scattering elements."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.aten.rules import also_on_scalars, is_integral, rule


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """PyTorch refuses a negative index, which ONNX would count from the end."""
    return functional.embedding(indices.masked_fill(indices < 0, -len(weight) - 1), weight)


@rule("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (part.flatten() for part in torch.broadcast_tensors(x, mask))
    return x.index_select(0, mask.nonzero().flatten())


def _diagonal_places(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    """In the two axes, flattened."""
    rows, columns = x.shape[dim1], x.shape[dim2]
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    return torch.arange(length) * (columns + 1) + (row * columns + column)


@rule("diagonal", "diagonal_copy")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter's own sums under a mask, which spreads NaN."""
    flat = x.movedim((dim1, dim2), (-2, -1)).flatten(-2)
    return flat.index_select(-1, _diagonal_places(x, offset, dim1, dim2))


@rule("diagonal_scatter")
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    moved = x.movedim((dim1, dim2), (-2, -1))
    places = _diagonal_places(x, offset, dim1, dim2).expand(source.shape)
    flat = moved.flatten(-2).scatter(-1, places, source.to(x.dtype))
    return flat.view(moved.shape).movedim((-2, -1), (dim1, dim2))


def _neutral(reduce: str, x: Tensor) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if x.is_floating_point():
        return -torch.inf if reduce == "amax" else torch.inf
    if x.dtype is torch.bool:
        return reduce == "amin"
    return torch.iinfo(x.dtype).min if reduce == "amax" else torch.iinfo(x.dtype).max


@rule("scatter_reduce")
@also_on_scalars
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not index.numel():
        return x.clone()
    index, source = torch.atleast_1d(index), torch.atleast_1d(source)
    source = source[tuple(map(slice, index.shape))]  # ONNX takes none that is larger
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
    index = torch.atleast_1d(index)
    if not isinstance(source, Tensor):
        source = torch.full_like(index, source, dtype=x.dtype)
    if reduce:
        return _scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod")
    return x.scatter(dim, index, torch.atleast_1d(source)[tuple(map(slice, index.shape))])


@rule("index_reduce")
@also_on_scalars
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **kw: Any) -> Any:
    index = index.long().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return _scatter_reduce(x, dim, index, source, *rest, **kw)
