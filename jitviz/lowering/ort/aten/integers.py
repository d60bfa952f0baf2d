"""Integer arithmetic that keeps every bit, where ONNX Runtime would go through float64."""

from typing import Any

import torch
from torch import Tensor

from jitviz.lowering.ort.aten.rules import Axes, in_rows, is_integral, promoted, rule

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)  # float64 holds their sums


@rule("floor", "ceil", "round", "trunc")
def _whole_already(x: Tensor, **decimals: Any) -> Tensor:
    return x.clone() if is_integral(x) and not decimals else NotImplemented


@rule("isnan", "isinf", "isposinf", "isneginf")
def _never(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool) if is_integral(x) else NotImplemented


@rule("relu")
def _relu(x: Tensor) -> Tensor:
    return x * (x > 0) if is_integral(x) else NotImplemented


@rule("sum")
def _sum(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype = dtype or (torch.int64 if is_integral(x) else x.dtype)
    is_safe = x.dtype in _NARROW and dtype is torch.int64
    if dtype.is_floating_point or dtype.is_complex or is_safe or not x.numel():
        return NotImplemented
    return in_rows(x.to(dtype).long(), dim, keepdim).cumsum(-1)[..., -1].to(dtype)


def _total(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    exact = _sum(x, dim, keepdim, dtype=dtype)
    if exact is NotImplemented:
        return in_rows(x, dim, keepdim).sum(-1, dtype=dtype)
    return exact


@rule("nansum")
def _nansum(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _total(x if is_integral(x) else x.masked_fill(x.isnan(), 0), *args, **kwargs)


@rule("prod")
def _prod(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype = dtype or (torch.int64 if is_integral(x) else x.dtype)
    if dtype.is_complex or not x.numel():
        return NotImplemented
    rows = in_rows(x.to(dtype), dim, keepdim)
    if dtype.is_floating_point:
        return rows.prod(-1)
    rows = rows.long()
    while half := rows.shape[-1] // 2:
        pairs = rows[..., :half] * rows[..., half : 2 * half]
        rows = torch.cat([pairs, rows[..., -1:]], -1) if rows.shape[-1] % 2 else pairs
    return rows[..., 0].to(dtype, copy=True)


@rule("pow")
def _power(base: Any, exponent: Any) -> Tensor:
    """By repeated squaring."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    square, tensor = (x.long() for x in promoted(base, exponent))
    if not isinstance(exponent, Tensor):
        result = torch.ones_like(square)
        for digit in reversed(f"{int(exponent):b}"):
            result, square = result * square if digit == "1" else result, square * square
        return result.to(dtype)
    # Huge powers wrap around, so each bit of the exponent counts.
    vanishes = (tensor < 0) & (square.abs() != 1)
    result = torch.ones_like(square)
    for bit in range(torch.iinfo(dtype).bits - dtype.is_signed):
        result = torch.where(tensor & 1 << bit != 0, result * square, result)
        square = square * square
    return result.masked_fill(vanishes, 0).to(dtype)


@rule("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return x * int(beta) + (a @ b) * int(alpha) if is_integral(x) else NotImplemented


@rule("trace")
def _trace(x: Tensor) -> Tensor:
    return _total(x.diagonal())
