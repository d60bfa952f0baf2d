"""What a NumPy call does besides returning arrays of known shapes."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import Form, Value


def _ops(*names: str) -> frozenset[str]:
    return frozenset(f"numpy.{name}" for name in names)


# They read types and shapes, never data.
METADATA = _ops(
    *("shape", "ndim", "size", "result_type", "can_cast", "common_type", "iscomplexobj"),
    *("isrealobj", "may_share_memory", "shares_memory"),
)

# The lengths of their results depend on the data.
DYNAMIC = _ops(
    *("nonzero", "flatnonzero", "argwhere", "extract", "compress", "ndarray.compress"),
    *("unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "bincount"),
    *("intersect1d", "union1d", "setdiff1d", "setxor1d", "trim_zeros", "roots", "linalg.lstsq"),
)
# The lengths of their results depend on the data of a traced argument after the first.
SIZED_BY_ARGUMENT = _ops("repeat", "delete", "split", "array_split", "tile", "reshape", "pad")
_SHAPED_BY_ANY_OPERAND = ("numpy.random.", "numpy.zeros", "numpy.ones", "numpy.arange")

_WRITES_FIRST = _ops(
    *("setitem", "setflat", "setshape", "ipow", "imatmul", "copyto", "put", "place", "putmask"),
    *("put_along_axis", "fill_diagonal", "random.shuffle"),
    *("ndarray.fill", "ndarray.partition", "ndarray.put", "ndarray.sort"),
)
_WRITES_FIRST_IF = {"copy": False, "overwrite_input": True}
_MAY_WRITE_FIRST = _ops(
    *("nan_to_num", "median", "nanmedian"),
    *("percentile", "nanpercentile", "quantile", "nanquantile"),
)
# For those written in C, which have no signature before NumPy 2.4.
_PARAMETERS = {
    "numpy.dot": ("a", "b", "out"),
    "numpy.concatenate": ("arrays", "axis", "out"),
    "numpy.copyto": ("dst",),
    "numpy.ndarray.clip": ("self", "min", "max", "out"),
}


@cache
def parameter_names(op: str) -> tuple[str, ...]:
    """The names of the positional parameters, as far as they are known."""
    function = function_named(op)
    if op in _PARAMETERS or function is None or isinstance(function, np.ufunc):
        return _PARAMETERS.get(op, ())
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    return tuple(item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD)


def written_by(op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that this call changes in place."""
    parameters = parameter_names(op)
    named = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    out = named.get("out")
    written = [item for item in (out if type(out) is tuple else (out,)) if item is not None]
    if op.startswith(("numpy.random.Generator.", "numpy.random.RandomState.")):
        return [*args[: 2 if op.endswith(".shuffle") else 1], *written]
    overwrites = op in _MAY_WRITE_FIRST and any(
        named.get(flag, not setting) == setting for flag, setting in _WRITES_FIRST_IF.items()
    )
    if overwrites or op in _WRITES_FIRST or op.endswith(".at"):
        written.append(args[0] if args else named[parameters[0]])
    return written


def is_dynamic(op: str, args: tuple[Any, ...], operands: list[Value]) -> bool:
    """Whether other data could give the results other lengths."""
    if op in DYNAMIC or any(value.type.dynamic for value in operands):
        return op != "numpy.setitem" or args[0].type.dynamic
    if op == "numpy.getitem":
        index = args[1] if type(args[1]) is tuple else (args[1],)
        return any(
            item.type.dtype == "bool"
            if type(item) is Value
            else type(item) is slice and Value in map(type, (item.start, item.stop, item.step))
            for item in index
        )
    if op == "numpy.where":
        return len(args) == 1
    if op in SIZED_BY_ARGUMENT or op == "numpy.ndarray.reshape":
        return len(operands) > 1
    sizes = (value.type.form is Form.SCALAR and "int" in value.type.dtype for value in operands)
    return op.startswith(_SHAPED_BY_ANY_OPERAND) and any(sizes)
