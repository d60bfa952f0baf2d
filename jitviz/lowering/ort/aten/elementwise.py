"""Float formulas that hold for NaN, infinity, and large and tiny numbers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.aten.rules import as_floats, is_integral, promoted, rule


@rule("signbit")
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x.long() < 0


@rule("copysign")
def copysign(a: Any, b: Any) -> Tensor:
    a, b = promoted(a, b, to_float=True)
    return a.abs() * (1 - 2 * signbit(b).to(a.dtype))  # ONNX's Where turns -0 into 0


@rule("sign", "sgn")
def _sign(x: Tensor) -> Tensor:
    return x.sign().masked_fill(x.isnan(), 0) if x.is_floating_point() else NotImplemented


@rule("heaviside")
def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, (x.float() > 0).to(x.dtype))


@rule("clamp")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """ONNX's Clip ignores a bound that is NaN, and takes a missing one as the largest number."""
    if all(isinstance(bound, int | float) and bound == bound for bound in (min, max)):
        return NotImplemented
    for choose, bound in ((torch.maximum, min), (torch.minimum, max)):
        x = x if bound is None else choose(*promoted(x, bound))
    return x


rule("clamp_min")(_clamp)
rule("clamp_max")(lambda x, max: _clamp(x, None, max))


def _ignoring_nan(choose: Any, a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    if is_integral(a):
        return choose(a, b)
    return torch.where(a.isnan(), b, torch.where(b.isnan(), a, choose(a, b)))


rule("fmax")(partial(_ignoring_nan, torch.maximum))
rule("fmin")(partial(_ignoring_nan, torch.minimum))


@rule("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = promoted(y, x, to_float=True)
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise != 0).to(y.dtype), rise / run)
    angle = slope.atan()
    return copysign(torch.where(signbit(x), math.pi - angle, angle), y)


@rule("angle")
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return _atan2(x.imag, x.real)
    x = as_floats(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@rule("lerp")
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end."""
    if start.is_complex():
        return NotImplemented
    weight = promoted(start, weight)[1]
    is_early = weight.abs() < 0.5
    share = torch.where(is_early, weight, weight - 1)
    return torch.where(is_early, start, end) + share * (end - start)


@rule("linspace")
def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """The exporter gives one step no axis."""
    if steps != 1:
        return NotImplemented
    first = start if isinstance(start, Tensor) else torch.tensor(start)
    return first.to(options.get("dtype") or torch.float32, copy=True).reshape(1)


@rule("logspace")
def _logspace(start: Any, end: Any, steps: int, base: float = 10, **options: Any) -> Tensor:
    if steps != 1:
        return NotImplemented
    return (base ** _linspace(start, end, 1)).to(options.get("dtype") or torch.float32)


@rule("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x.abs() for x in promoted(a, b))
    longer = torch.maximum(a, b)
    ratio = (torch.minimum(a, b) / longer).masked_fill(longer == 0, 0)
    return (longer * (1 + ratio * ratio).sqrt()).masked_fill(a.isinf() | b.isinf(), math.inf)


@rule("logaddexp")
def logaddexp(a: Tensor, b: Tensor, log_of_base: float = 1) -> Tensor:
    gap = (a - b).abs().masked_fill(a == b, 0)
    return torch.maximum(a, b) + (gap * -log_of_base).exp().log1p() / log_of_base


rule("logaddexp2")(partial(logaddexp, log_of_base=math.log(2)))


def _logarithm(base: float, x: Tensor) -> Tensor:
    """A power of the base gives a whole number, which `floor` and `ceil` rely on."""
    if x.is_complex():
        return NotImplemented
    rough = as_floats(x).log() / math.log(base)
    whole = rough.round()
    return torch.where(base**whole == x, whole, rough)


rule("log2")(partial(_logarithm, 2.0))
rule("log10")(partial(_logarithm, 10.0))


@rule("logit")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = as_floats(x)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, x.masked_fill(x > 1 - eps, 1 - eps))
    return (x / (1 - x)).log()


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


rule("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))


@rule("log_sigmoid_forward", outputs=1)
def _log_sigmoid(x: Tensor) -> Tensor:
    return functional.logsigmoid(x)


@rule("ldexp")
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    x, exponent = promoted(x, exponent, to_float=True)
    return x * 2.0**exponent


@rule("remainder")
def remainder(a: Any, b: Any) -> Tensor:
    a, b = promoted(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@rule("floor_divide")
def _floor_divide(a: Any, b: Any) -> Tensor:
    """As in Python: `1 // 0.1` is 9, though `1 / 0.1` rounds to 10."""
    a, b = promoted(a, b)
    if is_integral(a):
        return torch.floor_divide(a, b)
    rest = a.fmod(b)
    borrows = (rest != 0) & ((rest < 0) != (b < 0))
    return torch.where(b == 0, a / b, ((a - rest) / b).round() - borrows.to(a.dtype))


@rule("div")
def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    a, b = promoted(a, b)
    return torch.floor_divide(a - a.fmod(b), b) if is_integral(a) else (a / b).trunc()


@rule("isinf")
def _isinf(x: Tensor) -> Tensor:
    """The exporter asks in float32, where a large float64 is infinite."""
    return x.abs() == torch.inf if x.dtype is torch.float64 else NotImplemented


@rule("leaky_relu")
def _leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """It has no float64 kernel."""
    return torch.where(x > 0, x, x * negative_slope) if x.dtype is torch.float64 else NotImplemented
