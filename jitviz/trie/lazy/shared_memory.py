"""Memory that plain code can reach, and so may read or write at any moment."""

from typing import Any
from weakref import ref

import numpy as np
from numpy.lib.stride_tricks import as_strided

# The plain arrays on it. A callback in C removes each, as one in Python could drop an interrupt.
BORROWERS: set[ref[Any]] = set()
_BY_OWNER: dict[int, list[ref[Any]]] = {}  # by the id of the array that owns the memory


def _owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def lend(data: Any) -> Any:
    """A plain array on the same memory. That is shared for as long as it or a view of it lives."""
    if not isinstance(data, np.ndarray) or data.dtype.hasobject:
        return data
    if len(_BY_OWNER) > 2 * len(BORROWERS) + 16:
        for owner, borrowers in list(_BY_OWNER.items()):
            if BORROWERS.isdisjoint(borrowers):
                _BY_OWNER.pop(owner, None)
    # Unlike a plain view, this one stays the base of its own views.
    lent = as_strided(data, subok=True)
    holder = lent.base
    while isinstance(holder, np.ndarray):
        holder = holder.base
    borrower, owner = ref(holder, BORROWERS.discard), id(_owner(data))
    BORROWERS.add(borrower)
    _BY_OWNER[owner] = [*BORROWERS.intersection(_BY_OWNER.get(owner, ())), borrower]
    return lent


def is_lent(data: Any) -> bool:
    if not BORROWERS or type(data) is not np.ndarray:
        return False
    return not BORROWERS.isdisjoint(_BY_OWNER.get(id(_owner(data)), ()))
