"""Expansions of elementwise functions into those that every back end has."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitviz.dialects.numpy import ops
from jitviz.runtime.pure.symbolic import Symbolic, along, array_of, expands

for _operator, _ufunc in (ops.OPERATORS | ops.COMPARISONS | ops.UNARY_OPERATORS).items():
    expands(f"operator.{_operator}")(getattr(np, _ufunc))
expands("pow")(np.power)
expands("ndarray.conj", "ndarray.conjugate")(np.conjugate)
expands("divmod")(lambda a, b: [a // b, a % b])
expands("modf")(lambda x: [np.where(np.isinf(x), 0, x - np.trunc(x)), np.trunc(x)])
expands("square")(lambda x: np.power(x, 2))
expands("isfinite")(lambda x: ~(np.isnan(x) | np.isinf(x)))
expands("isposinf")(lambda x: x == np.inf)
expands("isneginf")(lambda x: x == -np.inf)
expands("fmax")(lambda a, b: np.where((a >= b) | np.isnan(b), a, b))
expands("fmin")(lambda a, b: np.where((a <= b) | np.isnan(b), a, b))
expands("trunc", "fix")(lambda x: np.where(x < 0, np.ceil(x), np.floor(x)))


def on_floats(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Integers and float16 are widened first, as NumPy's own loops widen them."""

    def convert(item: Any) -> Any:
        if not isinstance(item, Symbolic):
            return item
        least = np.float32 if item.dtype.kind in "fc" else np.float64
        return item.astype(np.result_type(item.dtype, least))

    return lambda *args: formula(*map(convert, args))


def _log1p(x: Any) -> Any:
    """The quotient makes up for what rounding `1 + x` loses."""
    rounded = 1 + x
    exact = np.log(rounded) * (x / (rounded - 1))
    return np.where((rounded == 1) | (x == np.inf), x, exact)


def _expm1(x: Any) -> Any:
    half = np.tanh(x / 2)
    return np.where(np.abs(x) < 1, 2 * half / (1 - half), np.exp(x) - 1)


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + np.log1p(np.exp(-_distance(a, b)))


def _logaddexp2(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + np.log1p(np.exp2(-_distance(a, b))) / math.log(2)


def _distance(a: Any, b: Any) -> Any:
    """0 between equal infinities."""
    return np.abs(np.where(a == b, 0, a - b))


def _hypot(a: Any, b: Any) -> Any:
    large, small = np.maximum(np.abs(a), np.abs(b)), np.minimum(np.abs(a), np.abs(b))
    length = large * np.sqrt(1 + np.square(small / np.where(large == 0, 1, large)))
    return np.where(np.isinf(a) | np.isinf(b), np.inf, length)


def _cbrt(x: Any) -> Any:
    """A step of Newton's method makes the root of a cube whole."""
    root = np.sign(x) * np.abs(x) ** (1 / 3)
    return np.where((x == 0) | np.isinf(x), x, root - (root - x / (root * root)) / 3)


def _half_exp(x: Any) -> Any:
    """`exp(x) / 2`, which is finite a little longer than `exp(x)`."""
    root = np.exp(x / 2)
    return root / 2 * root


def _sinh(x: Any) -> Any:
    small = (np.expm1(x) - np.expm1(-x)) / 2
    return np.where(np.abs(x) < 1, small, _half_exp(x) - _half_exp(-x))


def _is_negative(x: Any) -> Any:
    """True of -0.0 too."""
    return (x < 0) | (np.divide(1.0, x) < 0)


def _arctan2(y: Any, x: Any) -> Any:
    slope = np.where(np.isinf(y) & np.isinf(x), np.sign(y) * np.sign(x), np.divide(y, x))
    angle = np.arctan(np.where((y == 0) & (x == 0), y, slope))
    return np.where(_is_negative(x), np.where(_is_negative(y), angle - np.pi, angle + np.pi), angle)


def _arcsinh(x: Any) -> Any:
    size = np.abs(x)
    small = np.log1p(size + size * (size / (1 + np.sqrt(size * size + 1))))
    return np.sign(x) * np.where(size < 1, small, _log_of_sum(size, 1))


def _arccosh(x: Any) -> Any:
    small = np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))
    return np.where(x < 2, small, _log_of_sum(x, -1))


def _log_of_sum(x: Any, term: int) -> Any:
    """`log(x + sqrt(x * x + term))` for an `x` whose square may overflow."""
    return np.log(x) + np.log(1 + np.sqrt(1 + term / x / x))


def _sinc(x: Any) -> Any:
    angle = np.pi * np.where(x == 0, 1, x)
    return np.where(x == 0, 1, np.sin(angle) / angle)


def _special(name: str, x: Any) -> Any:
    return x.call(f"scipy.special.{name}", x)


_FORMULAS: dict[str, Callable[..., Any]] = {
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
    "logaddexp": _logaddexp,
    "logaddexp2": _logaddexp2,
    "sinc": _sinc,
    "signbit": _is_negative,
    "copysign": lambda a, b: np.where(_is_negative(b), -np.abs(a), np.abs(a)),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, (np.sign(x) + 1) / 2),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "scipy.special.erfc": lambda x: 1 - _special("erf", x),
    "scipy.special.ndtr": lambda x: (1 + _special("erf", x * math.sqrt(0.5))) / 2,
    "scipy.special.logit": lambda x: np.log(x / (1 - x)),
    "scipy.special.log_expit": lambda x: -np.logaddexp(0, -x),
    "scipy.special.xlogy": lambda x, y: x * np.log(np.where((x == 0) & ~np.isnan(y), 1, y)),
    "scipy.special.log1p": np.log1p,
    "scipy.special.expm1": np.expm1,
}
for _name, _formula in _FORMULAS.items():
    expands(_name)(on_floats(_formula))


@expands("real", "conjugate")
def _real(x: Any) -> Any:
    return NotImplemented if x.dtype.kind == "c" else x


@expands("imag")
def _imag(x: Any) -> Any:
    return NotImplemented if x.dtype.kind == "c" else np.zeros(x.shape, x.dtype)


@expands("angle")
def _angle(z: Any, deg: bool = False) -> Any:
    return np.arctan2(np.imag(z), np.real(z)) * (180 / math.pi if deg else 1)


@expands("clip", "ndarray.clip")
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    a = array_of(a)
    for limit, bound in zip((np.maximum, np.minimum) * 2, (a_min, a_max, min, max), strict=True):
        if type(bound) is int and a.dtype.kind in "iu":  # it may lie outside the dtype's range
            bound = sorted((np.iinfo(a.dtype).min, bound, np.iinfo(a.dtype).max))[1]
        a = a if bound is None else limit(a, bound)
    return a


@expands("round", "around")
def _round(a: Any, decimals: int = 0, out: None = None) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return a
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@expands("nan_to_num")
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        return NotImplemented if x.dtype.kind == "c" else x
    limits = np.finfo(x.dtype)
    result = np.where(np.isnan(x), nan, x)
    result = np.where(x == np.inf, limits.max if posinf is None else posinf, result)
    return np.where(x == -np.inf, limits.min if neginf is None else neginf, result)


@expands("isclose")
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    b = (b if isinstance(b, int | float) else array_of(b)) * 1.0  # so integers cannot wrap around
    return ((np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | (a == b)


@expands("polyval")
def _polyval(p: Any, x: Any) -> Any:
    x = array_of(x)
    result = np.zeros(x.shape, x.dtype)
    for coefficient in array_of(p):
        result = result * x + coefficient
    return result


@expands("vander")
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    powers = np.arange(len(x) if N is None else N)
    return x[:, None] ** (powers if increasing else powers[::-1].copy())


@expands("linspace")
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, **options: Any) -> Any:
    if options.keys() - {"dtype"}:
        raise NotImplementedError
    # NumPy's own steps, since a last bit decides which side of a bin's edge a number lies on.
    ends = (
        item if isinstance(item, int | float) else array_of(item).dtype for item in (start, stop)
    )
    dtype = np.result_type(*ends, 0.5)
    start, stop = array_of(start).astype(dtype), array_of(stop).astype(dtype)
    span, parts = stop - start, num - 1 if endpoint else num
    counts = np.arange(num, dtype=dtype).reshape((-1,) + (1,) * span.ndim)
    points = counts * (span / parts if parts > 0 else span) + start
    if endpoint and num > 1:
        points = np.where(counts == parts, stop, points)
    return np.floor(points) if np.dtype(options.get("dtype")).kind in "iu" else points


@expands("unravel_index")
def _unravel_index(indices: Any, shape: Any) -> Any:
    lengths = np.atleast_1d(shape).tolist()
    return [indices // math.prod(lengths[at + 1 :]) % length for at, length in enumerate(lengths)]


@expands("unwrap")
def _unwrap(p: Any, discont: None = None, axis: int = -1, *, period: float = 2 * np.pi) -> Any:
    if discont is not None:
        raise NotImplementedError
    steps = np.diff(p, axis=axis, prepend=along(p, axis, slice(1)))
    turns = np.ceil(np.abs(steps) / period - 0.5) * np.sign(steps)
    return p - period * np.cumsum(turns, axis)
