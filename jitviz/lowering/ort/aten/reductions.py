"""Float reductions, scans and distances."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitviz.lowering.ort.aten.elementwise import logaddexp
from jitviz.lowering.ort.aten.rules import Axes, axes_of, in_rows, is_integral, rule, scan

rule("_is_all_true")(torch.all)
rule("_is_any_true")(torch.any)
rule("logcumsumexp")(lambda x, dim: scan(logaddexp, x, dim))


@rule("amax")
def amax(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return x.amax(axes_of(x, dim), keepdim) if x.dim() else x.clone()


@rule("amin")
def amin(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return x.amin(axes_of(x, dim), keepdim) if x.dim() else x.clone()


@rule("aminmax")
def _aminmax(x: Tensor, *, dim: Axes = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


@rule("var_mean.correction")
def _var_mean(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    if x.is_complex():
        return NotImplemented
    if not x.numel():
        return [x.new_full(in_rows(x, dim, keepdim).shape[:-1], torch.nan) for _ in range(2)]
    rows = x if x.dim() else x[None]
    axes = axes_of(rows, dim)
    mean = rows.mean(axes, keepdim=True)
    freedom = rows.numel() // mean.numel() - (1 if correction is None else correction)
    gaps = rows - mean
    variance = (gaps * gaps).sum(axes, keepdim and x.dim() > 0) / max(freedom, 0)
    return variance, mean.reshape(variance.shape)


@rule("std_mean.correction")
def _std_mean(*args: Any, **kwargs: Any) -> Any:
    both = _var_mean(*args, **kwargs)
    return both if both is NotImplemented else (both[0].sqrt(), both[1])


def _first_of(both: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = both(*args, **kwargs)
    return result if result is NotImplemented else result[0]


rule("var.correction")(partial(_first_of, _var_mean))
rule("std.correction")(partial(_first_of, _std_mean))


@rule("linalg_vector_norm")
def _norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if x.is_complex():
        return NotImplemented
    if not x.numel():
        return x.new_zeros(in_rows(x, dim, keepdim).shape[:-1], dtype=dtype)
    if x.dim() and ord in (1, 2):  # with no axes named, the exporter forgets `keepdim`
        return torch.linalg.vector_norm(x, ord, axes_of(x, dim), keepdim, dtype=dtype)
    sizes = in_rows(x.to(dtype or x.dtype).abs(), dim, keepdim)
    if ord == 0:
        return (sizes != 0).to(sizes.dtype).sum(-1)
    if abs(ord) == torch.inf or sizes.shape[-1] == 1:
        return sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return (sizes**ord).sum(-1) ** (1 / ord)


@rule("dist")
def _dist(a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return _norm(a - b, p)


@rule("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    """The float64 kernels pass over NaN."""
    if x.dtype is not torch.float64:
        return NotImplemented
    shifted = x - amax(x, dim, True)
    return shifted - shifted.exp().sum(axes_of(x, dim), True).log() if x.dim() else shifted


@rule("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return _log_softmax(x, dim).exp() if x.dtype is torch.float64 else NotImplemented


@rule("cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """In float64, like PyTorch, or a part of a product might overflow where the whole does not."""
    x = x.to(dtype or (torch.int64 if is_integral(x) else x.dtype))
    return scan(torch.mul, x.double() if x.is_floating_point() else x, dim).to(x.dtype)


@rule("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    gaps = a.unsqueeze(-2) - b.unsqueeze(-3)
    if p == 0:
        return gaps.abs().ceil().clamp(0, 1).sum(-1)
    return torch.linalg.vector_norm(gaps, p, -1)


@rule("_pdist_forward")
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return _cdist(x[first, None], x[second, None], p).flatten()


@rule("_trilinear")
def _trilinear(*args: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those to sum: what `nn.Bilinear` runs."""
    letters = "abcdefgh"[: args[0].dim() + len(args[3])]
    result = "".join(letter for axis, letter in enumerate(letters) if axis not in args[6])
    terms = ["".join(c for at, c in enumerate(letters) if at not in axes) for axes in args[3:6]]
    return torch.einsum(f"{','.join(terms)}->{result}", *args[:3])
