"""Adding up the cotangents of a backward pass, in place where that is safe."""

import numpy as np

from jitviz.dialects import plain
from jitviz.ir import Array, Value
from jitviz.transforms.derivatives import IndexedShare
from jitviz.transforms.functional import dtype_of, shape_of


def picks_once(index: object) -> bool:
    """Whether an index can name no element twice."""
    items = index if type(index) is tuple else (index,)
    arrays = [np.asarray(plain(item)) for item in items if not isinstance(item, list | tuple)]
    return len(arrays) == len(items) and all(a.ndim == 0 or a.dtype == bool for a in arrays)


class Cotangents:
    """A loop over single elements would cost a whole array at each turn, were all sums copies."""

    def __init__(self) -> None:
        self._sums: dict[Value, Array] = {}
        self._owned: set[Value] = set()  # arrays that nothing else holds

    def __contains__(self, value: Value) -> bool:
        return value in self._sums

    def pop(self, value: Value) -> Array:
        self._owned.discard(value)
        return self._sums.pop(value, None)

    def pop_own(self, value: Value) -> Array:
        """The cotangent as an array that the caller may write."""
        owned = value in self._owned
        cotangent = self.pop(value)
        return cotangent if owned else np.copy(cotangent, order="C")

    def add(self, value: Value, share: Array, *, owned: bool = False) -> None:
        if isinstance(share, IndexedShare):
            self._add_part(value, share)
            return
        share = _fitted(share, value)
        if value in self._sums:
            share, owned = self.pop(value) + share, True
        self._sums[value] = share
        if owned and type(plain(share)) is np.ndarray:
            self._owned.add(value)

    def _add_part(self, value: Value, part: IndexedShare) -> None:
        if is_first := value not in self._sums:
            total = np.zeros_like(part.values, dtype_of(value), "C", shape=shape_of(value))
        else:
            total = self.pop_own(value)
        if picks_once(part.index):
            total[part.index] = part.values if is_first else total[part.index] + part.values
        else:
            np.add.at(total, part.index, part.values)
        self._sums[value] = total
        self._owned.add(value)


def _fitted(share: Array, value: Value) -> Array:
    """Undo the broadcasting and casting that `value` went through."""
    shape, dtype = shape_of(value), dtype_of(value)
    if share.shape != shape:
        padded = ((1,) * share.ndim + shape)[len(shape) :]  # to as many axes as the share has
        axes = tuple(at for at in range(share.ndim) if padded[at] == 1 and share.shape[at] != 1)
        share = np.sum(share, axes) if axes else share
        share = share if share.shape == shape else np.reshape(share, shape)
    if share.dtype.kind == "c" and dtype.kind != "c":
        share = np.real(share)
    return share if share.dtype == dtype else share.astype(dtype)
