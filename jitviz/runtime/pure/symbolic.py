"""An array with no data, on which NumPy code adds nodes to a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitviz.dialects.numpy.ops import name_of
from jitviz.ir import Value
from jitviz.runtime.pure.builder import dtype_of, shape_of

Expansion = Callable[..., Any]

# By op: the same in simpler ops, or NotImplemented where the call is as simple as it gets.
# The results need only the right elements in the right order: shape and dtype are put right.
EXPANSIONS: dict[str, Expansion] = {}

NO_VALUE = vars(np)["_NoValue"]


def expands(*names: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        for name in names:
            qualified = name.startswith(("pure.", "scipy."))
            EXPANSIONS[name if qualified else f"numpy.{name}"] = expansion
        return expansion

    return register


class Symbolic(NDArrayOperatorsMixin):
    def __init__(self, value: Value, call: Callable[..., Any]) -> None:
        self.value = value
        self.call = call
        self.shape = shape_of(value)
        self.dtype = dtype_of(value)
        self.ndim = len(self.shape)
        self.size = value.type.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(name_of(ufunc), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return getattr(self, function.__name__)
        return self.call(name_of(function), *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise NotImplementedError("an argument that must be fixed is an array here")

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __getitem__(self, index: Any) -> Any:
        return self.call("numpy.getitem", self, index)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def astype(self, dtype: Any) -> Any:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else self.call("numpy.ndarray.astype", self, dtype)

    def reshape(self, shape: Any) -> Any:
        return self if shape == self.shape else self.call("numpy.reshape", self, shape)


def array_of(item: Any) -> Any:
    """An argument as an array, be it symbolic, plain, or a list that holds either."""
    if isinstance(item, list | tuple) and _holds_symbolic(item):
        return np.stack([array_of(part) for part in item])
    return item if isinstance(item, Symbolic) else np.asarray(item)


def _holds_symbolic(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(_holds_symbolic, item))
    return isinstance(item, Symbolic)


def along(array: Any, axis: int, index: Any) -> Any:
    return array[(slice(None),) * (axis % array.ndim) + (index,)]


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None or not ndim:
        return tuple(range(ndim))
    return tuple(int(item) % ndim for item in np.atleast_1d(axis))
