"""Float formulas that hold for NaN, infinity, and large and tiny numbers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.from_torch.aten import rules
from jitviz.lowering.ort.from_torch.aten.rules import Operand, rule


@rule("signbit")
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x.long() < 0


@rule("copysign")
def _copysign(a: Operand, b: Operand) -> Tensor:
    a, b = rules.promoted(a, b, to_float=True)
    return a.abs() * (1 - 2 * _signbit(b).to(a.dtype))  # ONNX's Where turns -0 into 0


@rule("clamp", "clamp_min")
def _clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """ONNX's Clip ignores a bound that is NaN, and takes a missing one as the largest number."""
    if all(isinstance(bound, int | float) and bound == bound for bound in (min, max)):
        return NotImplemented
    for choose, bound in ((torch.maximum, min), (torch.minimum, max)):
        x = x if bound is None else choose(*rules.promoted(x, bound))
    return x


def _ignoring_nan(choose: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    a, b = rules.promoted(a, b)
    if rules.is_integral(a):
        return choose(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, choose(a, b)))


@rule("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = rules.promoted(y, x, to_float=True)
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise != 0).to(y.dtype), rise / run)
    angle = slope.atan()
    return _copysign(torch.where(_signbit(x), math.pi - angle, angle), y)


@rule("angle")
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return _atan2(x.imag, x.real)
    x = rules.as_floats(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@rule("lerp", on=rules.is_real)
def _lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer end. PyTorch's decomposition cannot be exported for every layout."""
    weight = rules.promoted(start, weight)[1]
    is_early = weight.abs() < 0.5
    share = torch.where(is_early, weight, weight - 1)
    return torch.where(is_early, start, end) + share * (end - start)


@rule("linspace")
def _linspace(start: Operand, end: Operand, steps: int, **options: Any) -> Tensor:
    """The exporter gives one step no axis."""
    if steps != 1:
        return NotImplemented
    first = start if isinstance(start, Tensor) else torch.tensor(start)
    return first.to(options.get("dtype") or torch.float32, copy=True).reshape(1)


@rule("logspace")
def _logspace(start: Operand, end: Operand, steps: int, base: float = 10, **options: Any) -> Tensor:
    if steps != 1:
        return NotImplemented
    return (base ** _linspace(start, end, 1)).to(options.get("dtype") or torch.float32)


@rule("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.abs() for x in rules.promoted(a, b))
    longer = torch.maximum(a, b)
    ratio = (torch.minimum(a, b) / longer).masked_fill(longer == 0, 0)
    return (longer * (1 + ratio * ratio).sqrt()).masked_fill(a.isinf() | b.isinf(), math.inf)


@rule("logaddexp")
def logaddexp(a: Tensor, b: Tensor, log_of_base: float = 1) -> Tensor:
    gap = (a - b).abs().masked_fill(a == b, 0)
    return torch.maximum(a, b) + (gap * -log_of_base).exp().log1p() / log_of_base


def _logarithm(base: float, x: Tensor) -> Tensor:
    """A power of the base gives a whole number, which `floor` and `ceil` rely on."""
    rough = rules.as_floats(x).log() / math.log(base)
    whole = rough.round()
    return torch.where(base**whole == x, whole, rough)


@rule("logit")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = rules.as_floats(x)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, x.masked_fill(x > 1 - eps, 1 - eps))
    return (x / (1 - x)).log()


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@rule("remainder")
def _remainder(a: Operand, b: Operand) -> Tensor:
    a, b = rules.promoted(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@rule("floor_divide")
def _floor_divide(a: Operand, b: Operand) -> Tensor:
    """As in Python: `1 // 0.1` is 9, though `1 / 0.1` rounds to 10."""
    a, b = rules.promoted(a, b)
    if rules.is_integral(a):
        return torch.floor_divide(a, b)
    rest = a.fmod(b)
    borrows = (rest != 0) & ((rest < 0) != (b < 0))
    return torch.where(b == 0, a / b, ((a - rest) / b).round() - borrows.to(a.dtype))


@rule("div")
def _divide(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    a, b = rules.promoted(a, b)
    return torch.floor_divide(a - a.fmod(b), b) if rules.is_integral(a) else (a / b).trunc()


rule("sign", "sgn", on=Tensor.is_floating_point)(lambda x: x.sign().masked_fill(x.isnan(), 0))
rule("heaviside")(lambda x, at_zero: torch.where(x == 0, at_zero, (x.float() > 0).to(x.dtype)))
rule("clamp_max")(lambda x, max: _clamp(x, None, max))
rule("fmax")(partial(_ignoring_nan, torch.maximum))
rule("fmin")(partial(_ignoring_nan, torch.minimum))
rule("logaddexp2")(partial(logaddexp, log_of_base=math.log(2)))
rule("log2", on=rules.is_real)(partial(_logarithm, 2.0))
rule("log10", on=rules.is_real)(partial(_logarithm, 10.0))
rule("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))
rule("log_sigmoid_forward", outputs=1)(functional.logsigmoid)
# The exporter asks in float32, where a large float64 is infinite.
rule("isinf", on=rules.is_double)(lambda x: x.abs() == torch.inf)
# It has no float64 kernel.
rule("leaky_relu", on=rules.is_double)(lambda x, slope=0.01: torch.where(x > 0, x, x * slope))
