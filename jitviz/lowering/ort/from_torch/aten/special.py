"""The error and gamma functions."""

import math

import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten.rules import as_floats, rule

_ERFC_TAIL, _ERFC_TERMS = 2.0, 40
_GAMMA_SHIFT = 16


def _erfcx_tail(x: Tensor) -> Tensor:
    """Laplace's continued fraction for `exp(x * x) * erfc(x)`."""
    fraction = x
    for term in range(_ERFC_TERMS // (1 if x.dtype is torch.float64 else 4), 0, -1):
        fraction = x + term / 2 / fraction
    return (fraction * math.sqrt(math.pi)).reciprocal()


@rule("erfc")
def _erfc(x: Tensor) -> Tensor:
    """`1 - erf` gives 0 in the tail."""
    x = as_floats(x)
    return torch.where(x > _ERFC_TAIL, (-x * x).exp() * _erfcx_tail(x), 1 - x.erf())


@rule("special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    x = as_floats(x)
    return torch.where(x > _ERFC_TAIL, _erfcx_tail(x), (x * x).exp() * (1 - x.erf()))


@rule("special_log_ndtr")
def _log_ndtr(x: Tensor) -> Tensor:
    z = as_floats(x) * math.sqrt(0.5)
    return torch.where(z < 0, (_erfcx(-z) / 2).log() - z * z, (_erfc(z) / -2).log1p())


@rule("erfinv")
def _erfinv(x: Tensor) -> Tensor:
    """Winitzki's approximation, then Newton's method."""
    x = as_floats(x)
    size, slope = x.abs(), math.sqrt(math.pi) / 2
    log = (-size).log1p() + size.log1p()
    part = 2 / (math.pi * 0.147) + log / 2
    y = ((part * part - log / 0.147).sqrt() - part).sqrt()
    for _ in range(2):
        excess = torch.where(y > _ERFC_TAIL, 1 - size - _erfc(y), y.erf() - size)
        y = y - excess * (y * y).exp() * slope
    return torch.where(size == 1, math.inf, torch.where(size < 1e-4, size * slope, y)) * x.sign()


@rule("lgamma")
def _lgamma(given: Tensor) -> Tensor:
    """Stirling's series, further up where it converges. Euler's reflection serves x < 0."""
    x = given.double()
    steps = x.abs()[..., None] + torch.arange(_GAMMA_SHIFT)
    z = x.abs() + _GAMMA_SHIFT
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / z**2) / z**2) / z**2) / z
    value = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - steps.log().sum(-1)
    reflected = (math.pi / (x * (math.pi * (x - x.round())).sin()).abs()).log() - value
    value = torch.where(x < 0, reflected, value).masked_fill((x == 1) | (x == 2), 0)
    return value.masked_fill(x.isinf(), math.inf).to(as_floats(given).dtype)


@rule("digamma")
def _digamma(given: Tensor) -> Tensor:
    """The slope of each part of `_lgamma`."""
    x = given.double()
    start = torch.where(x < 0, 1 - x, x)
    steps, z = start[..., None] + torch.arange(_GAMMA_SHIFT), start + _GAMMA_SHIFT
    series = (1 / 12 - (1 / 120 - (1 / 252 - 1 / 240 / z**2) / z**2) / z**2) / z**2
    value = z.log() - 0.5 / z - series - steps.reciprocal().sum(-1)
    angle = math.pi * (x - x.round())
    reflected = (value - math.pi * angle.cos() / angle.sin()).masked_fill(angle == 0, math.nan)
    value = torch.where(x == 0, -x.reciprocal(), torch.where(x < 0, reflected, value))
    return value.to(as_floats(given).dtype)


@rule("mvlgamma")
def _mvlgamma(x: Tensor, p: int) -> Tensor:
    terms = _lgamma(as_floats(x)[..., None] - torch.arange(p) / 2)
    return terms.sum(-1) + p * (p - 1) * math.log(math.pi) / 4
