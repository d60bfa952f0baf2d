"""Expansions of elementwise functions into those that every back end has."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitviz.dialects.numpy import ops
from jitviz.ir import Array
from jitviz.transforms.expansions.symbolic import Symbolic, along, array_of, expands, is_complex

for _operator, _ufunc in (ops.OPERATORS | ops.COMPARISONS | ops.UNARY_OPERATORS).items():
    expands(f"operator.{_operator}")(getattr(np, _ufunc))
expands("pow")(np.power)
expands("ndarray.conj", "ndarray.conjugate")(np.conjugate)
expands("real", "conjugate")(lambda x: NotImplemented if is_complex(x) else x)
expands("imag")(lambda x: NotImplemented if is_complex(x) else np.zeros(x.shape, x.dtype))
expands("divmod")(lambda a, b: [a // b, a % b])
expands("modf")(lambda x: [np.where(np.isinf(x), 0, x - np.trunc(x)), np.trunc(x)])
expands("square")(lambda x: np.power(x, 2))
expands("isfinite")(lambda x: ~(np.isnan(x) | np.isinf(x)))
expands("isposinf")(lambda x: x == np.inf)
expands("isneginf")(lambda x: x == -np.inf)
expands("fmax")(lambda a, b: np.where((a >= b) | np.isnan(b), a, b))
expands("fmin")(lambda a, b: np.where((a <= b) | np.isnan(b), a, b))
expands("trunc", "fix")(lambda x: np.where(x < 0, np.ceil(x), np.floor(x)))


def on_floats(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Integers and float16 are widened first, as NumPy's own loops widen them."""

    def convert(item: Array) -> Array:
        if not isinstance(item, Symbolic):
            return item
        least = np.float32 if item.dtype.kind in "fc" else np.float64
        return item.astype(np.result_type(item.dtype, least))

    return lambda *args: formula(*map(convert, args))


def _log1p(x: Array) -> Array:
    """The quotient makes up for what rounding `1 + x` loses."""
    rounded = 1 + x
    exact = np.log(rounded) * (x / (rounded - 1))
    return np.where((rounded == 1) | (x == np.inf), x, exact)


def _expm1(x: Array) -> Array:
    half = np.tanh(x / 2)
    return np.where(np.abs(x) < 1, 2 * half / (1 - half), np.exp(x) - 1)


def _distance(a: Array, b: Array) -> Array:
    """0 between equal infinities."""
    return np.abs(np.where(a == b, 0, a - b))


def _hypot(a: Array, b: Array) -> Array:
    large, small = np.maximum(np.abs(a), np.abs(b)), np.minimum(np.abs(a), np.abs(b))
    length = large * np.sqrt(1 + np.square(small / np.where(large == 0, 1, large)))
    return np.where(np.isinf(a) | np.isinf(b), np.inf, length)


def _cbrt(x: Array) -> Array:
    """A step of Newton's method makes the root of a cube whole."""
    root = np.sign(x) * np.abs(x) ** (1 / 3)
    return np.where((x == 0) | np.isinf(x), x, root - (root - x / (root * root)) / 3)


def _half_exp(x: Array) -> Array:
    """`exp(x) / 2`, which is finite a little longer than `exp(x)`."""
    root = np.exp(x / 2)
    return root / 2 * root


def _sinh(x: Array) -> Array:
    small = (np.expm1(x) - np.expm1(-x)) / 2
    return np.where(np.abs(x) < 1, small, _half_exp(x) - _half_exp(-x))


def _is_negative(x: Array) -> Array:
    """True of -0.0 too."""
    return (x < 0) | (np.divide(1.0, x) < 0)


def _arctan2(y: Array, x: Array) -> Array:
    slope = np.where(np.isinf(y) & np.isinf(x), np.sign(y) * np.sign(x), np.divide(y, x))
    angle = np.arctan(np.where((y == 0) & (x == 0), y, slope))
    return np.where(_is_negative(x), np.where(_is_negative(y), angle - np.pi, angle + np.pi), angle)


def _arcsinh(x: Array) -> Array:
    size = np.abs(x)
    small = np.log1p(size + size * (size / (1 + np.sqrt(size * size + 1))))
    return np.sign(x) * np.where(size < 1, small, _log_of_sum(size, 1))


def _arccosh(x: Array) -> Array:
    small = np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))
    return np.where(x < 2, small, _log_of_sum(x, -1))


def _log_of_sum(x: Array, term: int) -> Array:
    """`log(x + sqrt(x * x + term))` for an `x` whose square may overflow."""
    return np.log(x) + np.log(1 + np.sqrt(1 + term / x / x))


def _sinc(x: Array) -> Array:
    angle = np.pi * np.where(x == 0, 1, x)
    return np.where(x == 0, 1, np.sin(angle) / angle)


_FORMULAS: dict[str, Callable[..., Array]] = {
    "fabs": np.abs,
    "float_power": lambda a, b: np.power(array_of(a).astype(np.float64), b),
    "exp2": lambda x: np.power(2, x),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "cbrt": _cbrt,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "arctan2": _arctan2,
    "hypot": _hypot,
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-_distance(a, b))),
    "logaddexp2": lambda a, b: np.maximum(a, b) + np.log1p(np.exp2(-_distance(a, b))) / math.log(2),
    "sinc": _sinc,
    "signbit": _is_negative,
    "copysign": lambda a, b: np.where(_is_negative(b), -np.abs(a), np.abs(a)),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, (np.sign(x) + 1) / 2),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "scipy.special.erfc": lambda x: 1 - x.call("scipy.special.erf", x),
    "scipy.special.ndtr": lambda x: (1 + x.call("scipy.special.erf", x * math.sqrt(0.5))) / 2,
    "scipy.special.logit": lambda x: np.log(x / (1 - x)),
    "scipy.special.log_expit": lambda x: -np.logaddexp(0, -x),
    "scipy.special.xlogy": lambda x, y: x * np.log(np.where((x == 0) & ~np.isnan(y), 1, y)),
    "scipy.special.log1p": np.log1p,
    "scipy.special.expm1": np.expm1,
}
for _name, _formula in _FORMULAS.items():
    expands(_name)(on_floats(_formula))


@expands("angle")
def _angle(z: Array, deg: bool = False) -> Array:
    return np.arctan2(np.imag(z), np.real(z)) * (180 / math.pi if deg else 1)


@expands("clip", "ndarray.clip")
def _clip(a: Array, a_min: Array = None, a_max: Array = None, *_: None, **options: Array) -> Array:
    if options.keys() - {"min", "max", "out"}:
        raise NotImplementedError
    a, low, high = array_of(a), options.get("min", a_min), options.get("max", a_max)
    for limit, bound in ((np.maximum, low), (np.minimum, high)):
        if type(bound) is int and a.dtype.kind in "iu":  # it may lie outside the dtype's range
            bound = sorted((np.iinfo(a.dtype).min, bound, np.iinfo(a.dtype).max))[1]
        a = a if bound is None else limit(a, bound)
    return a


@expands("round", "around")
def _round(a: Array, decimals: int = 0, out: None = None) -> Array:
    if a.dtype.kind != "f" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@expands("nan_to_num")
def _nan_to_num(
    x: Array, copy: bool = True, nan: Array = 0.0, posinf: Array = None, neginf: Array = None
) -> Array:
    if x.dtype.kind != "f":
        return NotImplemented if x.dtype.kind == "c" else x
    limits = np.finfo(x.dtype)
    result: Array = np.where(np.isnan(x), nan, x)
    result = np.where(x == np.inf, limits.max if posinf is None else posinf, result)
    return np.where(x == -np.inf, limits.min if neginf is None else neginf, result)


@expands("isclose")
def _isclose(a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8) -> Array:
    b = (b if isinstance(b, int | float) else array_of(b)) * 1.0  # so integers cannot wrap around
    return ((np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | (a == b)


@expands("polyval")
def _polyval(p: Array, x: Array) -> Array:
    x = array_of(x)
    return reduce(lambda total, term: total * x + term, array_of(p), np.zeros(x.shape, x.dtype))


@expands("vander")
def _vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    powers = np.arange(len(x) if N is None else N)
    return x[:, None] ** (powers if increasing else powers[::-1].copy())


@expands("linspace")
def _linspace(
    start: Array, stop: Array, num: int = 50, endpoint: bool = True, *, dtype: DTypeLike = float
) -> Array:
    # NumPy's own steps, since a last bit decides which side of a bin's edge a number lies on.
    ends = [end if isinstance(end, int | float) else array_of(end).dtype for end in (start, stop)]
    start, stop = (array_of(end).astype(np.result_type(*ends, 0.5)) for end in (start, stop))
    span, parts = stop - start, num - 1 if endpoint else num
    counts = np.arange(num, dtype=start.dtype).reshape((-1,) + (1,) * span.ndim)
    points = counts * (span / parts if parts > 0 else span) + start
    if endpoint and num > 1:
        points = np.where(counts == parts, stop, points)
    return np.floor(points) if np.dtype(dtype).kind in "iu" else points


@expands("unravel_index")
def _unravel_index(indices: Array, shape: Any) -> Array:
    lengths = np.atleast_1d(shape).tolist()
    return [indices // math.prod(lengths[at + 1 :]) % length for at, length in enumerate(lengths)]


@expands("unwrap")
def _unwrap(p: Array, discont: None = None, axis: int = -1, *, period: float = 2 * np.pi) -> Array:
    if discont is not None:
        raise NotImplementedError
    steps = np.diff(p, axis=axis, prepend=along(p, axis, slice(1)))
    turns = np.ceil(np.abs(steps) / period - 0.5) * np.sign(steps)
    return p - period * np.cumsum(turns, axis)
