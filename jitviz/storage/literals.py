"""Literals as plain MessagePack data.

None, booleans, 64-bit integers, floats, text and bytes stand for themselves. Anything else is a
list that starts with a tag. No tag names code: what is not listed here is kept as its text alone.
"""

import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from jitviz.dialects import LIBRARIES, dialect_named, dialect_of, imported_dialects
from jitviz.dialects.codec import codec_named
from jitviz.dialects.numpy.codec import describe_dtype, dtype_from
from jitviz.errors import FormatError, ReplayError
from jitviz.ir import Symbol, Value
from jitviz.ir.tree import Attribute
from jitviz.storage.arrays import ArrayWriter, StoredArray
from jitviz.storage.records import MAX_NESTING, Encoded, check, storable


class Tag(IntEnum):
    VALUE = 0
    TUPLE = 1
    LIST = 2
    DICT = 3
    SLICE = 4
    SET = 5
    FROZENSET = 6
    RANGE = 7
    COMPLEX = 8
    INTEGER = 9
    TEXT = 10
    NAMED = 11
    DTYPE = 12
    SCALAR = 13
    SYMBOL = 14
    ARRAY = 15
    ATTRIBUTE = 16
    UNSAVED = 17
    SIZE = 18


@dataclass(frozen=True, slots=True, eq=False)
class Unsaved:
    """Stands where an object was that a file cannot hold. It equals nothing else."""

    text: str

    def __repr__(self) -> str:
        return f"<unsaved {self.text}>"


_PLAIN = frozenset({type(None), bool, float, bytes})
_SELF_STANDING = _PLAIN | {int, str}
_COLLECTIONS: Mapping[Any, Tag]
_COLLECTIONS = {tuple: Tag.TUPLE, list: Tag.LIST, set: Tag.SET, frozenset: Tag.FROZENSET}
_NAMED: dict[str, Any] = {
    "...": Ellipsis,
    "numpy._NoValue": vars(np)["_NoValue"],
    **{cls.__name__: cls for cls in (bool, int, float, complex, str, bytes, *_COLLECTIONS, dict)},
    **{
        f"numpy.{kind.__name__}": kind
        for kind in vars(np).values()
        if isinstance(kind, type) and issubclass(kind, np.generic) and kind is not np.object_
    },
    "numpy.ndarray": np.ndarray,
}
_NAMES = {id(item): name for name, item in _NAMED.items()}
_SIZE = Symbol("torch", "Size")  # the subclass of tuple that `Tag.SIZE` stands for


@dataclass(eq=False)
class Encoder:
    """With `strict` it refuses what it cannot store. Without `takes_arrays`, only NumPy's pass."""

    arrays: ArrayWriter
    strict: bool = False
    takes_arrays: bool = True
    _unsaved: dict[int, tuple[int, object]] = field(default_factory=dict)  # by id, with the object

    def encode(self, item: Any, depth: int = 0) -> Encoded:
        kind = type(item)
        if kind is Value:
            return [Tag.VALUE, item.node, item.index]
        if kind in _PLAIN:
            return item
        if kind is int:
            return item if -(2**63) <= item < 2**64 else [Tag.INTEGER, hex(item)]
        if kind is str:
            if storable(item) == item:
                return item
            return [Tag.TEXT, item.encode(errors="surrogatepass")]
        if depth < MAX_NESTING and (found := _contents(item)):
            return [found[0], *[self.encode(part, depth + 1) for part in found[1]]]
        return self._atom(item) or self._give_up(item)

    def _atom(self, item: Any) -> list[Any] | None:
        kind = type(item)
        if id(item) in _NAMES:
            return [Tag.NAMED, _NAMES[id(item)]]
        if symbol := item if kind is Symbol else _symbol_of(item):
            return [Tag.SYMBOL, symbol.library, symbol.name]
        if isinstance(item, np.dtype):
            dtype = describe_dtype(item)
            return dtype and [Tag.DTYPE, dtype]
        if isinstance(item, np.generic):
            dtype = describe_dtype(np.asarray(item).dtype)
            return dtype and [Tag.SCALAR, dtype, np.asarray(item).tobytes()]
        if dialect_of(item) and (self.takes_arrays or kind is np.ndarray):
            index = self.arrays.add(item)
            return None if index is None else [Tag.ARRAY, index]
        return None

    def _give_up(self, item: object) -> Encoded:
        """Name the object without its contents, which may be large or private."""
        text = type(item).__qualname__
        if type(item) is Unsaved:
            text = item.text
        elif isinstance(item, type) or (callable(item) and hasattr(item, "__name__")):
            text = storable(str(item.__name__))
        if self.strict:
            raise FormatError(
                f"cannot store {text}: only arrays, generators, numbers, text, dtypes, devices, "
                f"slices, and tuples, lists and dicts of these, at most {MAX_NESTING} deep"
            )
        number, _ = self._unsaved.setdefault(id(item), (len(self._unsaved), item))
        return [Tag.UNSAVED, number, text]


def _contents(item: Any) -> tuple[Tag, Any] | None:
    kind = type(item)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind], item
    if kind is dict:
        return Tag.DICT, [part for pair in item.items() for part in pair]
    if kind is slice or kind is range:
        return Tag.SLICE if kind is slice else Tag.RANGE, (item.start, item.stop, item.step)
    if kind is complex:
        return Tag.COMPLEX, (item.real, item.imag)
    if kind is Attribute:
        return Tag.ATTRIBUTE, item
    if issubclass(kind, tuple) and _symbol_of(kind) == _SIZE:
        return Tag.SIZE, item
    return None


def _symbol_of(item: object) -> Symbol | None:
    for dialect in imported_dialects():
        if name := codec_named(dialect.name).symbol_of(item):
            return Symbol(dialect.name, name)
    return None


def _no_value(node: int, index: int) -> Value:
    raise ValueError("a value lies outside any graph")


class Decoder:
    """`unsaved` lists each stand-in that it has given out.

    Inside a graph, where `value_at` is set, it imports no library.
    """

    def __init__(self, arrays: list[StoredArray]) -> None:
        self._arrays = arrays
        self._stand_ins: dict[int, Unsaved] = {}
        self.unsaved: list[Unsaved] = []
        self.value_at: Callable[[int, int], Value] = _no_value

    def decode(self, item: Encoded, depth: int = 0) -> Any:
        if type(item) in _SELF_STANDING:
            return item
        check(type(item) is list, "a literal is of no known kind")
        tag = item[0]
        if tag == Tag.VALUE:
            return self.value_at(item[1], item[2])
        if tag in _BUILDERS:
            check(depth < MAX_NESTING, f"a literal is nested more than {MAX_NESTING} deep")
            parts = [self.decode(part, depth + 1) for part in item[1:]]
            if tag == Tag.SIZE and self._may_use(_SIZE.library):
                return dialect_named(_SIZE.library).literal(_SIZE.name)(parts)
            return _BUILDERS[tag](parts)
        return self._atom(*item)

    def _atom(self, tag: int, first: Any, second: Any = None) -> Any:
        match tag:
            case Tag.INTEGER:
                return int(first, 16)
            case Tag.TEXT:
                return first.decode(errors="surrogatepass")
            case Tag.NAMED:
                return _NAMED[first]
            case Tag.DTYPE:
                return dtype_from(first)
            case Tag.SCALAR:
                return np.frombuffer(second, dtype_from(first))[0]
            case Tag.SYMBOL:
                check(first in LIBRARIES and type(second) is str, "a symbol has no library")
                if self._may_use(first):
                    with suppress(ReplayError):  # a later release's dtype can still be shown
                        return dialect_named(first).literal(second)
                return Symbol(first, second)
            case Tag.ARRAY:
                array = self._arrays[first]
                is_free = self.value_at is _no_value or not LIBRARIES[array.record.library].requires
                check(is_free, "a graph's literal is a tensor")
                return array.get()
            case Tag.UNSAVED:
                check(type(second) is str, "a description is not text")
                self.unsaved.append(self._stand_ins.setdefault(first, Unsaved(second)))
                return self.unsaved[-1]
        raise ValueError(f"a literal has the unknown tag {reprlib.repr(tag)}")

    def _may_use(self, library: str) -> bool:
        return self.value_at is _no_value or LIBRARIES[library].is_imported


def _attribute(parts: list[Any]) -> Attribute:
    check(type(parts[0]) is str, "an attribute's name is not text")
    return Attribute(*parts)


_BUILDERS: dict[int, Callable[[list[Any]], Any]] = {
    **{tag: kind for kind, tag in _COLLECTIONS.items()},
    Tag.DICT: lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    Tag.SLICE: lambda parts: slice(*parts),
    Tag.RANGE: lambda parts: range(*parts),
    Tag.COMPLEX: lambda parts: complex(*parts),
    Tag.ATTRIBUTE: _attribute,
    Tag.SIZE: tuple,
}
