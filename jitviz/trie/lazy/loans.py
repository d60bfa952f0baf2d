"""Memory that plain code can reach, and so may read or write at any moment."""

import weakref
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

# By the id of the array that owns the memory: how many loans of it are alive.
LOANS: dict[int, set[int]] = {}


def _owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def lend(data: Any) -> Any:
    """A plain array on the same memory. The loan lasts as long as it, or any view of it."""
    if type(data) is not np.ndarray or data.dtype.hasobject:
        return data
    # Unlike a plain view, this one stays the base of its own views.
    lent = as_strided(data)
    owner, loan = id(_owner(data)), id(lent.base)
    weakref.finalize(lent.base, _end, owner, loan).atexit = False
    LOANS[owner] = LOANS.get(owner, set()) | {loan}
    return lent


def _end(owner: int, loan: int) -> None:
    others = LOANS.get(owner, set())
    others.discard(loan)
    if not others:
        LOANS.pop(owner, None)


def is_lent(data: Any) -> bool:
    return type(data) is np.ndarray and id(_owner(data)) in LOANS
