"""What a lazy array holds, and what a lazy op knows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitviz.dialects.numpy.dialect import DIALECT
from jitviz.dialects.numpy.ops import Function
from jitviz.ir import Array, Form, Value
from jitviz.trie.op import STEP_INPUT, TrieOp

NUMERIC_KINDS = "biufc"


class Lazy:
    """`_data` is the real array, or None while its op is pending or after that has failed.

    While `_stamp` is a cache's, `_value` is its position in that cache's step.
    """

    __slots__ = ("__weakref__", "_data", "_failure", "_stamp", "_value")
    _data: Array
    _failure: Exception
    _stamp: object
    _value: Value


# Filled by the module that defines them.
CLASSES: dict[Form, type[Lazy]] = {}
LAZY_TYPES: set[type] = set()  # `isinstance` would run a stand-in's `__class__`


@dataclass(slots=True, eq=False)
class LazyOp(TrieOp):
    """It has neither outputs nor writes if it always runs at once.

    Its operands are the values and scalar inputs in its arguments, in order.
    """

    function: Function = field(kw_only=True, repr=False)
    sources: tuple[Any, ...] = field(default=(), repr=False)  # a value or marker for each operand
    admitted: tuple[tuple[int, Value], ...] = field(default=(), repr=False)  # new step inputs
    written: tuple[int, ...] = field(default=(), repr=False)  # positions among the operands
    fresh: bool = field(default=False, repr=False)  # its result never shares an operand's memory
    container: type | None = field(default=None, repr=False)  # what holds several results
    result_class: type[Lazy] | None = field(default=None, repr=False)  # of a lone result
    plans: dict[Any, Any] | None = field(default=None, repr=False)  # of the runs that end here


def is_numeric(obj: Array) -> bool:
    """Subclasses run code of their own, and a record's fields are views."""
    is_plain = type(obj) is np.ndarray or issubclass(type(obj), np.generic)
    return is_plain and obj.dtype.kind in NUMERIC_KINDS


def wrap(data: Array, value: Value | None = None, stamp: object = None) -> Any:
    value = value or Value(STEP_INPUT, 0, DIALECT.type_of(data))
    array = object.__new__(CLASSES[value.type.form])
    array._data, array._value, array._stamp = data, value, stamp
    return array
