"""Which NumPy calls can wait, and the types of their results. All others run at once."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jitviz.dialects.numpy import DIALECT
from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import ArrayType, Form, Value, map_leaves, values_in
from jitviz.trie.lazy.base import is_numeric
from jitviz.trie.op import ScalarInput

_ALL = 1 << 30


class Rule(NamedTuple):
    """The types of the results follow from the types of the first `data` arguments."""

    data: int
    fresh: bool  # or else a result may be a view of the first array


def _rules(data: int, names: str, *, fresh: bool) -> dict[str, Rule]:
    return {f"numpy.{name}": Rule(data, fresh) for name in names.split()}


_RULES = {
    **_rules(1, "sum prod mean std var max min amax amin all any argmax argmin ptp", fresh=True),
    **_rules(1, "cumsum cumprod sort argsort trace linalg.norm nansum nanmean", fresh=True),
    **_rules(1, "copy ndarray.copy ndarray.flatten zeros_like ones_like tril triu", fresh=True),
    **_rules(1, "concatenate stack hstack vstack roll tile repeat pad", fresh=True),
    **_rules(2, "dot outer inner tensordot take take_along_axis full_like pow", fresh=True),
    **_rules(3, "where clip ndarray.clip", fresh=True),
    **_rules(1, "transpose matrix_transpose swapaxes moveaxis flip diagonal diag", fresh=False),
    **_rules(1, "reshape ndarray.reshape ravel squeeze expand_dims broadcast_to", fresh=False),
    **_rules(1, "ndarray.astype astype real imag round diff split array_split", fresh=False),
    **_rules(2, "getitem ipow imatmul", fresh=False),
    **_rules(3, "setitem", fresh=False),
    **_rules(_ALL, "einsum", fresh=False),
}
_UFUNC_METHODS = {"reduce": Rule(1, True), "accumulate": Rule(1, True), "outer": Rule(2, True)}
_UFUNC = Rule(_ALL, True)
# Each is one call of compiled code, so an interrupt cannot leave it half done.
_ATOMIC_WRITES = ("numpy.setitem", "numpy.ipow", "numpy.imatmul")


@cache
def rule_of(op: str) -> Rule | None:
    if op in _RULES:
        return _RULES[op]
    if isinstance(function_named(op), np.ufunc):
        return _UFUNC
    return _UFUNC_METHODS.get(op.rpartition(".")[2]) if op.count(".") > 1 else None


def elementwise_ufunc(op: str) -> np.ufunc | None:
    function = function_named(op)
    if isinstance(function, np.ufunc) and function.signature is None and function.nout == 1:
        return function
    return None


class Results(NamedTuple):
    types: list[ArrayType]
    container: type | None


def infer(
    op: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    writes: bool,
) -> Results | None:
    """What the call will return, by a trial on zeros; or None if it cannot wait."""
    if not _can_wait(op, args, kwargs, writes):
        return None
    try:
        with np.errstate(all="ignore"):
            if elementwise_ufunc(op) and not kwargs and not any(map(_is_sequence, args)):
                return _elementwise(function, args)
            stand_ins, keywords = map_leaves((args, dict(kwargs)), _zeros)
            if op == "numpy.matmul" and not kwargs:
                stand_ins = _without_work(*stand_ins)
            result = function(*stand_ins, **keywords)
    except Exception:
        return None  # the real call raises this, where eager NumPy would
    if writes:
        return Results([], None)
    container = type(result) if type(result) in (tuple, list) else None
    arrays = result if container else [result]
    if not arrays or not all(map(is_numeric, arrays)):
        return None
    return Results([DIALECT.type_of(array) for array in arrays], container)


def _can_wait(op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], writes: bool) -> bool:
    rule = rule_of(op)
    if rule is None or "where" in kwargs or (op == "numpy.where" and len(args) < 3):
        return False
    if writes and op not in _ATOMIC_WRITES and (rule is not _UFUNC or len(kwargs["out"]) > 1):
        return False
    settings = (args[rule.data :], {key: item for key, item in kwargs.items() if key != "out"})
    # An empty array makes some trials warn.
    if any(values_in(settings)) or not all(value.type.size for value in values_in(args)):
        return False
    if op not in ("numpy.getitem", "numpy.setitem"):
        return True
    index = args[1] if type(args[1]) is tuple else (args[1],)
    if any(type(item) is slice and any(values_in(item)) for item in index):
        return False
    return writes or not any(value.type.dtype == "bool" for value in values_in(index))


def _is_sequence(argument: Any) -> bool:
    return type(argument) in (tuple, list)


def _zeros(leaf: Any, shrunk: bool = False) -> Any:
    if type(leaf) is ScalarInput:
        return leaf.kind(1)
    if type(leaf) is not Value:
        return leaf
    shape: Any = leaf.type.shape
    array = np.zeros((1,) * len(shape) if shrunk else shape, leaf.type.dtype)
    return array[()] if leaf.type.form is Form.SCALAR else array


def _elementwise(function: Callable[..., Any], args: tuple[Any, ...]) -> Results | None:
    shapes: list[Any] = [value.type.shape for value in values_in(args)]
    shape = np.broadcast_shapes(*shapes)
    result = function(*(_zeros(item, shrunk=True) for item in args))
    if not is_numeric(result):
        return None
    return Results([DIALECT.type_of(result)._replace(shape=shape)], None)


def _without_work(left: Any, right: Any) -> tuple[Any, Any]:
    """Operands of a matrix product with the same result type, and nothing to sum."""
    if np.ndim(left) and np.ndim(right) > 1 and np.shape(left)[-1] == np.shape(right)[-2]:
        return np.asarray(left)[..., :0], np.asarray(right)[..., :0, :]
    return left, right
