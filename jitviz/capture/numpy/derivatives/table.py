"""The table of rules, and what they share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

# An operand, and what computes its cotangent. That may be broadcast or of a wider dtype.
Share = tuple[Any, Callable[[], Any]]
Shares = Iterable[Share]


class Part(NamedTuple):
    """A cotangent that is zero outside `index`."""

    index: Any
    values: Any


class Rule(NamedTuple):
    """`shares(cotangent, result, *args, **kwargs)` takes the op's arguments as NumPy names them.

    An op with several results gives a list for each of the first two. A `linear` rule reads only
    the types of the result and of floating-point operands.
    """

    shares: Callable[..., Shares]
    linear: bool


RULES: dict[str, Rule] = {}


def rule(*names: str, linear: bool = False) -> Callable[[Any], Any]:
    def register(shares: Any) -> Any:
        for name in names:
            qualified = name.startswith(("pure.", "scipy."))
            RULES[name if qualified else f"numpy.{name}"] = Rule(shares, linear)
        return shares

    return register


def is_complex(array: Any) -> bool:
    return isinstance(array, complex) or getattr(array, "dtype", np.dtype(float)).kind == "c"


def conjugate(array: Any) -> Any:
    return np.conjugate(array) if is_complex(array) else array


def adjoint(matrix: Any) -> Any:
    return conjugate(np.swapaxes(matrix, -1, -2))
