"""The table of derivative rules."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.functional import full_name

# An operand, and what computes its cotangent. That may be broadcast or of a wider dtype.
Shares = Iterable[tuple[Array, Callable[[], Array]]]
_Function = Callable[..., Shares]
Formula = Callable[..., Array]


class IndexedShare(NamedTuple):
    """A cotangent that is zero outside `index`."""

    index: Any
    values: Array


class Derivative(NamedTuple):
    """`shares(cotangent, result, *args, **kwargs)` takes the op's arguments as NumPy names them.

    An op with several results gives a list for each of the first two. A `linear` rule reads only
    the types of the result and of floating-point operands.
    """

    shares: Callable[..., Shares]
    linear: bool


RULES: dict[str, Derivative] = {}


def rule(*names: str, linear: bool = False) -> Callable[[_Function], _Function]:
    def register(shares: _Function) -> _Function:
        RULES.update(dict.fromkeys(map(full_name, names), Derivative(shares, linear)))
        return shares

    return register


def unary_rule(*names: str, linear: bool = False) -> Callable[[Formula], Formula]:
    """For ops that are smooth in their first argument only. The formula returns its cotangent."""

    def register(formula: Formula) -> Formula:
        @rule(*names, linear=linear)
        def shares(g: Array, y: Array, a: Array, *args: object, **kwargs: object) -> Shares:
            yield a, lambda: formula(g, y, a, *args, **kwargs)

        return formula

    return register


def unlisted(operand: Array) -> Array:
    """A list as an array. A number stays one, so that it has no say in a dtype."""
    return np.array(operand) if isinstance(operand, list | tuple) else operand
