"""`np.r_` and `np.c_`, which would take a traced array out of the trace to convert it."""

from typing import Any

import numpy as np

from jitviz.capture.numpy.traced import Traced
from jitviz.dialects import plain
from jitviz.ir import map_leaves


class Joiner:
    """Stands in for one of the two, and joins with `np.concatenate`."""

    def __init__(self, real: Any) -> None:
        self.__wrapped__ = real

    def __getitem__(self, key: Any) -> Any:
        real = self.__wrapped__
        items = key if type(key) is tuple else (key,)
        traced = any(isinstance(item, Traced) for item in items)
        if not traced or not all(map(_is_joinable, items)):
            return real[key]
        dtype = real[map_leaves(items, plain)].dtype
        return np.concatenate([self._part(item, dtype) for item in items], axis=real.axis)

    def _part(self, item: Any, dtype: np.dtype[Any]) -> Any:
        if not isinstance(item, Traced):
            return self.__wrapped__[(item,)].astype(dtype)
        array: Any = item if plain(item).dtype == dtype else item.astype(dtype)
        ndmin = self.__wrapped__.ndmin
        return np.reshape(array, (-1, 1)[:ndmin]) if array.ndim < ndmin else array


def _is_joinable(item: Any) -> bool:
    """False for a directive such as "0,2", and for a subclass, whose type the result takes."""
    if isinstance(item, Traced):
        return True
    return type(item) in (np.ndarray, slice, list, bool, int, float) or isinstance(item, np.number)
