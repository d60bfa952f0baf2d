"""Adding up the cotangents of a backward pass, in place where that is safe."""

from typing import Any

import numpy as np

from jitviz.capture.numpy.derivatives import Part
from jitviz.dialects import plain
from jitviz.ir import Value
from jitviz.runtime.pure.builder import dtype_of, shape_of


def picks_once(index: Any) -> bool:
    """Whether an index can name no element twice."""
    items = index if type(index) is tuple else (index,)
    arrays = [np.asarray(plain(item)) for item in items if not isinstance(item, list | tuple)]
    return len(arrays) == len(items) and all(a.ndim == 0 or a.dtype == bool for a in arrays)


class Cotangents:
    """A loop over single elements would cost a whole array at each turn, were all sums copies."""

    def __init__(self) -> None:
        self._sums: dict[Value, Any] = {}
        self._owned: set[Value] = set()  # arrays that nothing else holds

    def __contains__(self, value: Value) -> bool:
        return value in self._sums

    def pop(self, value: Value) -> Any:
        self._owned.discard(value)
        return self._sums.pop(value, None)

    def pop_own(self, value: Value) -> Any:
        """The cotangent as an array that the caller may write."""
        owned = value in self._owned
        cotangent = self.pop(value)
        return cotangent if owned else np.copy(cotangent, order="C")

    def add(self, value: Value, share: Any, *, owned: bool = False) -> None:
        if isinstance(share, Part):
            self._add_part(value, share)
            return
        share = _fitted(share, value)
        if value in self._sums:
            share, owned = self._sums[value] + share, True
        self._sums[value] = share
        if owned and type(plain(share)) is np.ndarray:
            self._owned.add(value)
        else:
            self._owned.discard(value)

    def _add_part(self, value: Value, part: Part) -> None:
        if value in self._sums:
            total = self.pop_own(value)
            if picks_once(part.index):
                total[part.index] = total[part.index] + part.values
        else:
            total = np.zeros_like(part.values, dtype_of(value), "C", shape=shape_of(value))
            if picks_once(part.index):
                total[part.index] = part.values
        if not picks_once(part.index):
            np.add.at(total, part.index, part.values)
        self._sums[value] = total
        self._owned.add(value)


def _fitted(share: Any, value: Value) -> Any:
    """Undo the broadcasting and casting that `value` went through."""
    shape, dtype = shape_of(value), dtype_of(value)
    if share.shape != shape:
        added = share.ndim - len(shape)
        axes = tuple(
            at
            for at, length in enumerate(share.shape)
            if length != 1 and (at < added or shape[at - added] == 1)
        )
        share = np.sum(share, axes) if axes else share
        share = share if share.shape == shape else np.reshape(share, shape)
    if share.dtype.kind == "c" and dtype.kind != "c":
        share = np.real(share)
    return share if share.dtype == dtype else share.astype(dtype)
