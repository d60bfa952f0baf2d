"""Rules for elementwise functions."""

import math
from functools import partial
from importlib import import_module

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.derivatives.table import Formula, Shares, rule, unlisted
from jitviz.transforms.expansions.symbolic import conjugate, is_complex
from jitviz.transforms.functional import full_name

_ROUNDING = ("floor", "ceil", "rint", "trunc", "fix", "round", "around", "floor_divide")
_FILLING = ("zeros_like", "ones_like", "empty_like")
# Their results are constant wherever they are smooth, or read no operand's elements.
FLAT = {"python.round", "numpy.operator.floordiv", *map(full_name, _ROUNDING + _FILLING)}


def _special(name: str) -> Array:
    return getattr(import_module("scipy.special"), name)


def _power_by_base(y: Array, x: Array, n: Array) -> Array:
    if isinstance(n, int | float):
        return 0 if n == 0 else 2 * x if n == 2 else n * x ** (n - 1)
    return n * x ** np.where(n == 0, 1, n - 1)


def _share_of_larger(a: Array, b: Array) -> Array:
    """A tie is shared evenly, as a central difference would find."""
    return (a > b) + 0.5 * (a == b)


# The derivative by each operand, from the result and the operands.
_SLOPES: dict[str, list[Formula]] = {
    "multiply": [lambda y, a, b: b, lambda y, a, b: a],
    "power": [_power_by_base, lambda y, x, n: y * np.log(np.where(x == 0, 1, x))],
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


def _sign(g: Array, y: Array, x: Array) -> Array:
    return 1j * y * np.imag(g * np.conjugate(y)) / np.abs(x) if is_complex(x) else np.zeros_like(g)


# The cotangent of each operand, from the result's, the result and the operands.
_SHARES: dict[str, list[Formula]] = {
    "divide": [lambda g, y, a, b: g / conjugate(b), lambda g, y, a, b: -g * conjugate(y / b)],
    "log": [lambda g, y, x: g / conjugate(x)],
    "absolute": [lambda g, y, x: g * np.sign(x)],
    "sign": [_sign],
}
_LINEAR_SHARES: dict[str, list[Formula]] = {
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "subtract": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "negative": [lambda g, y, x: -g],
    "imag": [lambda g, y, x: g * 1j],
    "conjugate": [lambda g, y, x: conjugate(g)],
}


def _times(slope: Formula, g: Array, *args: Array) -> Array:
    return g * conjugate(slope(*args))


def _shares(own: list[Formula], g: Array, y: Array, *args: Array, dtype: object = None) -> Shares:
    arrays = list(map(unlisted, args))
    for operand, formula in zip(args, own, strict=True):
        yield operand, partial(formula, g, y, *arrays)


_SHARES |= {name: [partial(_times, slope) for slope in own] for name, own in _SLOPES.items()}
for _name, _formulas in (_SHARES | _LINEAR_SHARES).items():
    rule(_name, linear=_name in _LINEAR_SHARES)(partial(_shares, _formulas))


@rule("where", linear=True)
def _where(g: Array, y: Array, condition: Array, a: Array, b: Array) -> Shares:
    yield condition, lambda: np.zeros_like(g)
    yield a, lambda: np.where(condition, g, 0)
    yield b, lambda: np.where(condition, 0, g)
