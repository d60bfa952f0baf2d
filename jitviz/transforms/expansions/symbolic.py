"""An array with no data, on which NumPy code adds nodes to a graph."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from jitviz.dialects.numpy.ops import name_of
from jitviz.ir import Array, Value, leaves_in
from jitviz.transforms.functional import dtype_of, full_name, shape_of

Expansion = Callable[..., Array]
Axes = int | tuple[int, ...] | None

# By op: the same in simpler ops, or NotImplemented where the call is as simple as it gets.
# The results need only the right elements in the right order: shape and dtype are put right.
EXPANSIONS: dict[str, Expansion] = {}

NO_VALUE = vars(np)["_NoValue"]


def expands(*names: str) -> Callable[[Expansion], Expansion]:
    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(map(full_name, names), expansion))
        return expansion

    return register


class Symbolic(NDArrayOperatorsMixin):
    def __init__(self, value: Value, call: Callable[..., Array]) -> None:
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

    def __getitem__(self, index: object) -> Array:
        return self.call("numpy.getitem", self, index)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def astype(self, dtype: DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else self.call("numpy.ndarray.astype", self, dtype)

    def reshape(self, shape: object) -> Array:
        return self if shape == self.shape else self.call("numpy.reshape", self, shape)


def array_of(item: Array) -> Array:
    """An argument as an array, be it symbolic, plain, or a list that holds either."""
    if isinstance(item, list | tuple) and Symbolic in map(type, leaves_in(item)):
        return np.stack([array_of(part) for part in item])
    return item if isinstance(item, Symbolic) else np.asarray(item)


def as_float(item: Array) -> Array:
    array = array_of(item)
    return array if array.dtype.kind in "fc" else array.astype(np.float64)


def is_complex(array: Array) -> bool:
    return isinstance(array, complex) or getattr(array, "dtype", np.dtype(float)).kind == "c"


def conjugate(array: Array) -> Array:
    return np.conjugate(array) if is_complex(array) else array


def along(array: Array, axis: int, index: object) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (index,)]


def axes_of(axis: ArrayLike | None, ndim: int) -> tuple[int, ...]:
    if axis is None or not ndim:
        return tuple(range(ndim))
    return tuple(int(item) % ndim for item in np.atleast_1d(axis))
