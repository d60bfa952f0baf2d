"""Integer arithmetic that keeps every bit, where ONNX Runtime would go through float64."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten import rules
from jitviz.lowering.ort.from_torch.aten.rules import Axes, DType, Operand, rule

_never = partial(torch.zeros_like, dtype=torch.bool)
_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)  # float64 holds their sums


@rule("floor", "ceil", "round", "trunc")
def _whole_already(x: Tensor, **decimals: object) -> Tensor:
    return x.clone() if rules.is_integral(x) and not decimals else NotImplemented


@rule("sum")
def _sum(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    dtype = dtype or (torch.int64 if rules.is_integral(x) else x.dtype)
    is_safe = x.dtype in _NARROW and dtype is torch.int64
    if dtype.is_floating_point or dtype.is_complex or is_safe or not x.numel():
        return NotImplemented
    return rules.in_rows(x.to(dtype).long(), dim, keepdim).cumsum(-1)[..., -1].to(dtype)


def _total(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    exact = _sum(x, dim, keepdim, dtype=dtype)
    return rules.in_rows(x, dim, keepdim).sum(-1, dtype=dtype) if exact is NotImplemented else exact


@rule("nansum")
def _nansum(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _total(x if rules.is_integral(x) else x.masked_fill(x.isnan(), 0), *args, **kwargs)


@rule("prod")
def _prod(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: DType = None) -> Tensor:
    dtype = dtype or (torch.int64 if rules.is_integral(x) else x.dtype)
    if dtype.is_complex or not x.numel():
        return NotImplemented
    rows = rules.in_rows(x.to(dtype), dim, keepdim)
    if dtype.is_floating_point:
        return rows.prod(-1)
    rows = rows.long()
    while half := rows.shape[-1] // 2:
        pairs = rows[..., :half] * rows[..., half : 2 * half]
        rows = torch.cat([pairs, rows[..., -1:]], -1) if rows.shape[-1] % 2 else pairs
    return rows[..., 0].to(dtype, copy=True)


@rule("pow")
def _power(base: Operand, exponent: Operand) -> Tensor:
    """By repeated squaring."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    square, tensor = (x.long() for x in rules.promoted(base, exponent))
    result = torch.ones_like(square)
    if not isinstance(exponent, Tensor):
        for digit in reversed(f"{int(exponent):b}"):
            result, square = result * square if digit == "1" else result, square * square
        return result.to(dtype)
    # Huge powers wrap around, so each bit of the exponent counts.
    vanishes = (tensor < 0) & (square.abs() != 1)
    for bit in range(torch.iinfo(dtype).bits - dtype.is_signed):
        result = torch.where(tensor & 1 << bit != 0, result * square, result)
        square = square * square
    return result.masked_fill(vanishes, 0).to(dtype)


@rule("addmm", on=rules.is_integral)
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return x * int(beta) + (a @ b) * int(alpha)


rule("isnan", "isinf", "isposinf", "isneginf", on=rules.is_integral)(_never)
rule("relu", on=rules.is_integral)(lambda x: x * (x > 0))
rule("trace")(lambda x: _total(x.diagonal()))
