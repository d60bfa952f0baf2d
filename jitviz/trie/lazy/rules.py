"""Which NumPy calls can wait. All others run at once."""

from functools import cache
from typing import NamedTuple

import numpy as np

from jitviz.dialects.numpy.duck import Arguments, Keywords
from jitviz.dialects.numpy.ops import Function, function_named
from jitviz.dialects.numpy.result_types import Results, result_types
from jitviz.ir import map_leaves, values_in
from jitviz.trie.lazy.base import NUMERIC_KINDS
from jitviz.trie.op import ScalarInput

_ALL = 1 << 30


class Deferral(NamedTuple):
    """The types of the results follow from the types of the first `data` arguments."""

    data: int
    fresh: bool  # or else a result may be a view of the first array


def _rules(data: int, names: str, *, fresh: bool) -> dict[str, Deferral]:
    return {f"numpy.{name}": Deferral(data, fresh) for name in names.split()}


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
_UFUNC_METHODS = {"reduce": 1, "accumulate": 1, "outer": 2}  # with their `data`
_UFUNC = Deferral(_ALL, fresh=True)
# Each is one call of compiled code, so an interrupt cannot leave it half done.
_ATOMIC_WRITES = ("numpy.setitem", "numpy.ipow", "numpy.imatmul")


@cache
def rule_of(op: str) -> Deferral | None:
    if op in _RULES:
        return _RULES[op]
    if isinstance(function_named(op), np.ufunc):
        return _UFUNC
    data = _UFUNC_METHODS.get(op.rpartition(".")[2]) if op.count(".") > 1 else None
    return Deferral(data, fresh=True) if data else None


def infer(
    op: str, function: Function, args: Arguments, kwargs: Keywords, writes: bool
) -> Results | None:
    """What the call will return, or None if it cannot wait."""
    if not _can_wait(op, args, kwargs, writes):
        return None
    try:
        results = result_types(op, function, *map_leaves((args, dict(kwargs)), _example))
    except Exception:
        return None  # the real call raises this, where eager NumPy would
    if writes:
        return Results([], None)
    is_numeric = all(np.dtype(item.dtype).kind in NUMERIC_KINDS for item in results.types)
    return results if results.types and is_numeric else None


def _can_wait(op: str, args: Arguments, kwargs: Keywords, writes: bool) -> bool:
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


def _example(leaf: object) -> object:
    return leaf.kind(1) if type(leaf) is ScalarInput else leaf
