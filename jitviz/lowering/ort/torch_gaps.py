"""PyTorch ops that the exporter lacks, in terms of ops that it has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Combine = Callable[[Tensor, Tensor], Tensor]


def _adaptive_pool(reduce: Any, x: Tensor, sizes: Sequence[int]) -> Tensor:
    """The windows are boxes, so one axis can be pooled at a time."""
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        length = x.shape[axis]
        if length % size == 0:
            x = reduce(x.unflatten(axis, (size, -1)), axis + 1)
            continue
        bounds = [(at * length // size, -(-(at + 1) * length // size)) for at in range(size)]
        x = torch.stack([reduce(x.narrow(axis, a, b - a), axis) for a, b in bounds], axis)
    return x


def _nearest_exact(x: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    for axis, (size, scale) in enumerate(zip(sizes, (*scales, None, None, None), strict=False), 2):
        step = 1 / scale if scale else x.shape[axis] / size
        sources = ((torch.arange(size) + 0.5) * step).long()
        x = x.index_select(axis, sources.clamp(max=x.shape[axis] - 1))
    return x


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (part.flatten() for part in torch.broadcast_tensors(x, mask))
    return x.index_select(0, mask.nonzero().flatten())


def _aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    axes = list(range(x.dim())) if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


def _sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Sequence[Tensor]:
    """ONNX's TopK is stable."""
    return x.topk(x.shape[dim], dim, largest=descending)


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    parts = [part.narrow(dim, k - 1, 1) for part in x.topk(k, dim, largest=False)]
    return parts if keepdim else [part.squeeze(dim) for part in parts]


def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    values, indices = _kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    if x.is_floating_point():
        values = values.masked_fill(x.isnan().any(dim, keepdim), torch.nan)
    return [values, indices]


def _scan(combine: Combine, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Each round combines with what lies twice as far back."""
    if combine is torch.mul:
        x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    distance = 1
    while x.dim() and (rest := x.shape[dim] - distance) > 0:
        combined = combine(x.narrow(dim, distance, rest), x.narrow(dim, 0, rest))
        x = torch.cat([x.narrow(dim, 0, distance), combined], dim)
        distance *= 2
    return x.clone()


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """The exporter's own overflows."""
    gap = torch.where(a == b, 0, (a - b).abs())
    return torch.maximum(a, b) + (-gap).exp().log1p()


def _searchsorted(
    ordered: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A count needs no order, so `sorter` changes nothing."""
    ordered = ordered.unsqueeze(-2) if ordered.dim() > 1 else ordered
    values = values.unsqueeze(-1)
    after = ordered > values if right or side == "right" else ordered >= values
    return (~after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _cdist(a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _trilinear(*args: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those to sum: what `nn.Bilinear` runs."""
    letters = "abcdefgh"[: args[0].dim() + len(args[3])]
    result = "".join(letter for axis, letter in enumerate(letters) if axis not in args[6])
    terms = ["".join(c for at, c in enumerate(letters) if at not in axes) for axes in args[3:6]]
    return torch.einsum(f"{','.join(terms)}->{result}", *args[:3])


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise NotImplementedError("its range depends on the data: give min and max")
    x = x.reshape(-1, 1)
    places = ((x - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)) & (x <= max)).to(x.dtype).sum(0)


def _grouped_mm(rows: Tensor, experts: Tensor, ends: Tensor, *options: Any) -> Tensor:
    """Each expert takes all the rows, since the lengths of the groups depend on the data."""
    if (rows.dim(), experts.dim()) != (2, 3) or any(option is not None for option in options):
        raise NotImplementedError("only rows in groups, times one matrix for each group")
    groups = _searchsorted(ends, torch.arange(len(rows)), right=True).clamp(max=len(experts) - 1)
    return (rows @ experts)[groups, torch.arange(len(rows))]


# An op's stand-in, and how many of the op's outputs that gives.
GAPS: dict[str, tuple[Callable[..., Any], int]] = {
    "aten._adaptive_avg_pool3d.default": (partial(_adaptive_pool, torch.mean), 1),
    "aten.adaptive_max_pool2d.default": (partial(_adaptive_pool, torch.amax), 1),
    "aten.adaptive_max_pool3d.default": (partial(_adaptive_pool, torch.amax), 1),
    **{f"aten._upsample_nearest_exact{n}d.default": (_nearest_exact, 1) for n in (1, 2, 3)},
    "aten._is_all_true.default": (torch.all, 1),
    "aten._is_any_true.default": (torch.any, 1),
    "aten.masked_select.default": (_masked_select, 1),
    "aten.aminmax.default": (_aminmax, 2),
    "aten.sort.stable": (_sort, 2),
    "aten.kthvalue.default": (_kthvalue, 2),
    "aten.median.default": (lambda x: _median(x.flatten(), 0)[0], 1),
    "aten.median.dim": (_median, 2),
    "aten.cumprod.default": (partial(_scan, torch.mul), 1),
    "aten.cummax.default": (partial(_scan, torch.maximum), 1),
    "aten.cummin.default": (partial(_scan, torch.minimum), 1),
    "aten.logcumsumexp.default": (partial(_scan, _logaddexp), 1),
    "aten.logaddexp.default": (_logaddexp, 1),
    "aten.hypot.default": (lambda a, b: (a * a + b * b).sqrt(), 1),
    "aten.copysign.Tensor": (lambda a, b: torch.where((b < 0) | (1 / b < 0), -a.abs(), a.abs()), 1),
    "aten.searchsorted.Tensor": (_searchsorted, 1),
    "aten.bucketize.Tensor": (lambda x, edges, **options: _searchsorted(edges, x, **options), 1),
    "aten.histc.default": (_histc, 1),
    "aten._grouped_mm.default": (_grouped_mm, 1),
    "aten._cdist_forward.default": (_cdist, 1),
    "aten._trilinear.default": (_trilinear, 1),
}
