"""Expansions that only lowering uses, where a kernel or the plain formula would lose digits."""

import math
from functools import cache, partial
from importlib import import_module

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.expansions import EXPANSIONS
from jitviz.transforms.expansions.arithmetic import on_floats
from jitviz.transforms.expansions.solving import determinant
from jitviz.transforms.expansions.symbolic import Expansion

_ERFCX_PIVOT = 3.0  # the fit runs over (x - 3) / (x + 3)
_ERFC_VANISHES = 28.0


def _logarithm(base: int, x: Array) -> Array:
    """Near a power of the base, only the rest is worked out: `floor(log10(1000))` must be 3."""
    rough = np.log(x) / math.log(base)
    if x.dtype.kind == "c":
        return rough
    whole = np.rint(rough)
    rest = x / np.power(base, whole)
    is_near = np.abs(rest - 1) < 0.01
    if base != 2:  # its subnormal powers have few digits
        is_near = is_near & (x >= np.finfo(x.dtype).tiny)
    return np.where(is_near, whole + np.log(rest) / math.log(base), rough)


def _in_float64(formula: Expansion) -> Expansion:
    """For an op that has a kernel in float32 only."""
    return lambda x: formula(x) if x.dtype == np.float64 else NotImplemented


def _arctan(x: Array) -> Array:
    """The float32 kernel's angle, plus the tangent of what it leaves."""
    rough = np.arctan(x.astype(np.float32)).astype(np.float64)
    x, sin, cos = np.clip(x, -1e30, 1e30), np.sin(rough), np.cos(rough)
    return rough + (x * cos - sin) / (cos + x * sin)


@cache
def _erfcx_coefficients(degree: int) -> list[float]:
    """A polynomial for `(1 + 2x) erfcx(x)`, which stays between 1 and 1.3. Highest power first."""
    erfcx = import_module("scipy.special").erfcx

    def scaled(t: Array) -> Array:
        x = _ERFCX_PIVOT * (1 + t) / (1 - t)
        return (1 + 2 * x) * erfcx(x)

    series = np.polynomial.chebyshev.chebinterpolate(scaled, degree)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()


def _erfc(x: Array, scale: float = 1.0) -> Array:
    """`erfc(scale * x)`. `1 - erf` would give 0 in the tail, where probabilities matter."""
    first, *others = _erfcx_coefficients(22 if x.dtype == np.float64 else 11)
    x = x.astype(np.float64) * scale
    size = np.minimum(np.abs(x), _ERFC_VANISHES)
    t = (size - _ERFCX_PIVOT) / (size + _ERFCX_PIVOT)
    total = first
    for coefficient in others:
        total = total * t + coefficient
    tail = np.exp(-size * size) * total / (1 + 2 * size)
    return np.where(x < 0, 2 - tail, tail)


def _erf(x: Array) -> Array:
    """Near 0, where `1 - erfc` cancels, this sums Taylor's series."""
    square, series = x * x, 0.0
    for n in reversed(range(13)):
        series = series * square + (-1) ** n / (math.factorial(n) * (2 * n + 1))
    return np.where(square < 0.25, x * (series * (2 / math.sqrt(math.pi))), 1 - _erfc(x))


def _absolute(z: Array) -> Array:
    return np.hypot(np.real(z), np.imag(z)) if z.dtype.kind == "c" else NotImplemented


def _det(a: Array) -> Array:
    """ONNX Runtime's kernel is float32, whose range a determinant soon leaves."""
    return NotImplemented if a.dtype == np.float32 else determinant(a)


_ON_FLOATS: dict[str, Expansion] = {
    "numpy.log2": partial(_logarithm, 2),
    "numpy.log10": partial(_logarithm, 10),
    "numpy.arctan": _in_float64(_arctan),
    "numpy.arcsin": _in_float64(lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x)))),
    "numpy.arccos": _in_float64(lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x)))),
    "scipy.special.erf": _in_float64(_erf),
    "scipy.special.erfc": _erfc,
    "scipy.special.ndtr": lambda x: _erfc(x, -math.sqrt(0.5)) / 2,
}
LOWERING_EXPANSIONS: dict[str, Expansion] = {
    **EXPANSIONS,
    **{op: on_floats(formula) for op, formula in _ON_FLOATS.items()},
    "numpy.absolute": _absolute,
    "numpy.linalg.det": _det,
}
