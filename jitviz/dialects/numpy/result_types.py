"""The types that a NumPy call will return, found by trying it on zeros."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitviz.dialects import arrays_in
from jitviz.dialects.numpy.dialect import DIALECT
from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import Array, ArrayType, Form, Value, map_values, values_in


class Results(NamedTuple):
    types: list[ArrayType]
    container: type | None  # the class of the tuple or list that holds them, if one does


def result_types(
    op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Results:
    """The arguments have a `Value` for each array. Raises what the real call would raise."""
    are_simple = (type(item) is Value or np.isscalar(item) for item in args)
    with np.errstate(all="ignore"):
        if elementwise_ufunc(op) and not kwargs and all(are_simple):
            return _elementwise(function, args)
        zeros, keywords = map_values((args, dict(kwargs)), _zeros)
        if op == "numpy.matmul" and not kwargs:
            zeros = _without_work(*zeros)
        elif op == "numpy.linalg.inv":
            np.einsum("...ii->...i", zeros[0])[...] = 1
        result = function(*zeros, **keywords)
    container = type(result) if isinstance(result, tuple | list) else None
    return Results([DIALECT.type_of(array) for array in arrays_in(result)], container)


def elementwise_ufunc(op: str) -> np.ufunc | None:
    function = function_named(op)
    if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1:
        return function
    return None


def _zeros(value: Value, shrunk: bool = False) -> Array:
    if value.type.dtype in ("int", "float"):  # a Python number, which has no say in the dtype
        return np.dtype(value.type.dtype).type(0).item()
    shape: Any = value.type.shape
    array = np.zeros([min(length, 1) for length in shape] if shrunk else shape, value.type.dtype)
    return array[()] if value.type.form is Form.SCALAR else array


def _elementwise(function: Callable[..., Any], args: tuple[Any, ...]) -> Results:
    """One element shows the dtype, and broadcasting gives the shape."""
    shapes: list[Any] = [value.type.shape for value in values_in(args)]
    shape = np.broadcast_shapes(*shapes)
    result = function(*map_values(args, lambda value: _zeros(value, shrunk=True)))
    types = [DIALECT.type_of(array)._replace(shape=shape) for array in arrays_in(result)]
    return Results(types, None)


def _without_work(left: Array, right: Array) -> tuple[Array, Array]:
    """Operands of a matrix product with the same result type, and nothing to sum."""
    if np.ndim(left) and np.ndim(right) > 1 and np.shape(left)[-1] == np.shape(right)[-2]:
        return np.asarray(left)[..., :0], np.asarray(right)[..., :0, :]
    return left, right
