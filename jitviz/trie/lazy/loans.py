"""Memory that plain code can reach, and so may read or write at any moment."""

from typing import Any
from weakref import ref

import numpy as np
from numpy.lib.stride_tricks import as_strided

# A loan ends by a callback written in C, since one in Python could swallow an interrupt.
LOANS: set[ref[Any]] = set()
_BY_OWNER: dict[int, list[ref[Any]]] = {}  # by the id of the array that owns the memory


def _owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def lend(data: Any) -> Any:
    """A plain array on the same memory. The loan lasts as long as it, or any view of it."""
    if not isinstance(data, np.ndarray) or data.dtype.hasobject:
        return data
    if len(_BY_OWNER) > 2 * len(LOANS) + 16:
        for owner, loans in list(_BY_OWNER.items()):
            if LOANS.isdisjoint(loans):
                _BY_OWNER.pop(owner, None)
    # Unlike a plain view, this one stays the base of its own views.
    lent = as_strided(data, subok=True)
    holder = lent.base
    while isinstance(holder, np.ndarray):
        holder = holder.base
    loan, owner = ref(holder, LOANS.discard), id(_owner(data))
    LOANS.add(loan)
    _BY_OWNER[owner] = [*LOANS.intersection(_BY_OWNER.get(owner, ())), loan]
    return lent


def is_lent(data: Any) -> bool:
    if not LOANS or type(data) is not np.ndarray:
        return False
    return not LOANS.isdisjoint(_BY_OWNER.get(id(_owner(data)), ()))
