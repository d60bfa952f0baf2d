"""Float reductions, scans and distances."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten import rules
from jitviz.lowering.ort.from_torch.aten.elementwise import logaddexp
from jitviz.lowering.ort.from_torch.aten.rules import Axes, DType, rule


def _extreme(method: str, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return getattr(x, method)(rules.axes_of(x, dim), keepdim) if x.dim() else x.clone()


@rule("var_mean.correction", "var.correction", on=rules.is_real)
def _var_mean(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Sequence[Tensor]:
    if not x.numel():
        return [x.new_full(rules.in_rows(x, dim, keepdim).shape[:-1], torch.nan) for _ in range(2)]
    rows = x if x.dim() else x[None]
    axes = rules.axes_of(rows, dim)
    mean = rows.mean(axes, keepdim=True)
    freedom = rows.numel() // mean.numel() - (1 if correction is None else correction)
    gaps = rows - mean
    variance = (gaps * gaps).sum(axes, keepdim and x.dim() > 0) / max(freedom, 0)
    return variance, mean.reshape(variance.shape)


@rule("std_mean.correction", "std.correction", on=rules.is_real)
def _std_mean(*args: Any, **kwargs: Any) -> Sequence[Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


@rule("linalg_vector_norm")
def _norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: DType = None
) -> Tensor:
    if x.is_complex():
        return NotImplemented
    if not x.numel():
        return x.new_zeros(rules.in_rows(x, dim, keepdim).shape[:-1], dtype=dtype)
    if x.dim() and ord in (1, 2):  # with no axes named, the exporter forgets `keepdim`
        return torch.linalg.vector_norm(x, ord, rules.axes_of(x, dim), keepdim, dtype=dtype)
    sizes = rules.in_rows(x.to(dtype or x.dtype).abs(), dim, keepdim)
    if ord == 0:
        return (sizes != 0).to(sizes.dtype).sum(-1)
    if abs(ord) == torch.inf or sizes.shape[-1] == 1:
        return sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return (sizes**ord).sum(-1) ** (1 / ord)


@rule("_log_softmax", on=rules.is_double)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    """The float64 kernels pass over NaN."""
    shifted = x - _extreme("amax", x, dim, True)
    return shifted - shifted.exp().sum(rules.axes_of(x, dim), True).log() if x.dim() else shifted


@rule("cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: DType = None) -> Tensor:
    """In float64, like PyTorch, or a part of a product might overflow where the whole does not."""
    x = x.to(dtype or (torch.int64 if rules.is_integral(x) else x.dtype))
    return rules.scan(torch.mul, x.double() if x.is_floating_point() else x, dim).to(x.dtype)


@rule("_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float, *_: object) -> Tensor:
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


rule("amax")(partial(_extreme, "amax"))
rule("amin")(partial(_extreme, "amin"))
rule("aminmax")(lambda x, **options: [_extreme(end, x, **options) for end in ("amin", "amax")])
rule("_softmax", on=rules.is_double)(lambda *args: _log_softmax(*args).exp())
rule("dist")(lambda a, b, p=2: _norm(a - b, p))
rule("_is_all_true")(torch.all)
rule("_is_any_true")(torch.any)
rule("logcumsumexp")(lambda x, dim: rules.scan(logaddexp, x, dim))
