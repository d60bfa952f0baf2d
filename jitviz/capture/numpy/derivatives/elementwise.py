"""Rules for elementwise functions."""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.capture.numpy.derivatives.table import Shares, conjugate, is_complex, rule

# Their results are constant wherever they are smooth, or read no operand's elements.
FLAT = frozenset(
    f"numpy.{name}"
    for name in (
        *("floor", "ceil", "rint", "trunc", "fix", "round", "around", "floor_divide"),
        *("operator.floordiv", "zeros_like", "ones_like", "empty_like"),
    )
) | {"python.round"}


def _special(name: str) -> Any:
    return getattr(import_module("scipy.special"), name)


def _power_by_base(y: Any, x: Any, n: Any) -> Any:
    if isinstance(n, int | float):
        return 0 if n == 0 else 2 * x if n == 2 else n * x ** (n - 1)
    return n * x ** np.where(n == 0, 1, n - 1)


def _power_by_exponent(y: Any, x: Any, n: Any) -> Any:
    return y * np.log(np.where(x == 0, 1, x))


def _share_of_larger(a: Any, b: Any) -> Any:
    """A tie is shared evenly, as a central difference would find."""
    return (a > b) + 0.5 * (a == b)


# The derivative by each operand, from the result and the operands.
_SLOPES: dict[str, list[Callable[..., Any]]] = {
    "multiply": [lambda y, a, b: b, lambda y, a, b: a],
    "power": [_power_by_base, _power_by_exponent],
    "reciprocal": [lambda y, x: -y * y],
    "square": [lambda y, x: 2 * x],
    "sqrt": [lambda y, x: 0.5 / y],
    "cbrt": [lambda y, x: 1 / (3 * y * y)],
    "exp": [lambda y, x: y],
    "expm1": [lambda y, x: y + 1],
    "log1p": [lambda y, x: 1 / (1 + x)],
    "sin": [lambda y, x: np.cos(x)],
    "cos": [lambda y, x: -np.sin(x)],
    "tan": [lambda y, x: 1 + y * y],
    "arcsin": [lambda y, x: 1 / np.sqrt(1 - x * x)],
    "arccos": [lambda y, x: -1 / np.sqrt(1 - x * x)],
    "arctan": [lambda y, x: 1 / (1 + x * x)],
    "sinh": [lambda y, x: np.cosh(x)],
    "cosh": [lambda y, x: np.sinh(x)],
    "tanh": [lambda y, x: 1 - y * y],
    "arcsinh": [lambda y, x: 1 / np.cosh(y)],
    "arccosh": [lambda y, x: 1 / np.sinh(y)],
    "arctanh": [lambda y, x: 1 / (1 - x * x)],
    "arctan2": [lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)],
    "hypot": [lambda y, a, b: a / y, lambda y, a, b: b / y],
    "logaddexp": [lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)],
    "maximum": [lambda y, a, b: _share_of_larger(a, b), lambda y, a, b: _share_of_larger(b, a)],
    "minimum": [lambda y, a, b: _share_of_larger(b, a), lambda y, a, b: _share_of_larger(a, b)],
    "remainder": [lambda y, a, b: 1, lambda y, a, b: -np.floor_divide(a, b)],
    "fmod": [lambda y, a, b: 1, lambda y, a, b: -np.trunc(a / b)],
    "scipy.special.expit": [lambda y, x: y * (1 - y)],
    "scipy.special.erf": [lambda y, x: 2 / math.sqrt(math.pi) * np.exp(-x * x)],
    "scipy.special.erfinv": [lambda y, x: math.sqrt(math.pi) / 2 * np.exp(y * y)],
    "scipy.special.gammaln": [lambda y, x: _special("psi")(x)],
    "scipy.special.gamma": [lambda y, x: y * _special("psi")(x)],
}


def _times(g: Any, slope: Callable[..., Any], *args: Any) -> Any:
    return g * conjugate(slope(*args))


def _sloped(
    slopes: list[Callable[..., Any]], g: Any, y: Any, *args: Any, dtype: Any = None
) -> Shares:
    arrays = [np.array(item) if isinstance(item, list | tuple) else item for item in args]
    for operand, slope in zip(args, slopes, strict=True):
        yield operand, partial(_times, g, slope, y, *arrays)


for _name, _slopes in _SLOPES.items():
    rule(_name)(partial(_sloped, _slopes))


@rule("add", linear=True)
def _add(g: Any, y: Any, a: Any, b: Any, dtype: Any = None) -> Shares:
    return (a, lambda: g), (b, lambda: g)


@rule("subtract", linear=True)
def _subtract(g: Any, y: Any, a: Any, b: Any, dtype: Any = None) -> Shares:
    return (a, lambda: g), (b, lambda: -g)


@rule("negative", linear=True)
def _negative(g: Any, y: Any, x: Any) -> Shares:
    yield x, lambda: -g


@rule("divide")
def _divide(g: Any, y: Any, a: Any, b: Any, dtype: Any = None) -> Shares:
    return (a, lambda: g / conjugate(b)), (b, lambda: -g * conjugate(y / b))


@rule("log")
def _log(g: Any, y: Any, x: Any) -> Shares:
    yield x, lambda: g / conjugate(x)


@rule("absolute")
def _absolute(g: Any, y: Any, x: Any) -> Shares:
    yield x, lambda: g * np.sign(x)


@rule("sign")
def _sign(g: Any, y: Any, x: Any) -> Shares:
    if is_complex(x):
        yield x, lambda: 1j * y * np.imag(g * np.conjugate(y)) / np.abs(x)
    else:
        yield x, lambda: np.zeros_like(g)


@rule("ndarray.astype", "real", linear=True)
def _cast(g: Any, y: Any, x: Any, *_: Any, **__: Any) -> Shares:
    yield x, lambda: g


@rule("imag", linear=True)
def _imag(g: Any, y: Any, x: Any) -> Shares:
    yield x, lambda: g * 1j


@rule("conjugate", linear=True)
def _conjugate(g: Any, y: Any, x: Any) -> Shares:
    yield x, lambda: conjugate(g)


@rule("where", linear=True)
def _where(g: Any, y: Any, condition: Any, a: Any, b: Any) -> Shares:
    yield condition, lambda: np.zeros_like(g)
    yield a, lambda: np.where(condition, g, 0)
    yield b, lambda: np.where(condition, 0, g)
