"""Literals as plain MessagePack data.

None, booleans, 64-bit integers, floats, text and bytes stand for themselves. Anything else is a
list that starts with a tag. No tag names code: what is not listed here is kept as its text alone.
"""

import reprlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named, dialect_of
from jitviz.errors import FormatError, ReplayError
from jitviz.ir import Symbol, Value
from jitviz.ir.tree import Attribute
from jitviz.storage.arrays import ArrayWriter, StoredArray
from jitviz.storage.numpy_arrays import describe_dtype, dtype_from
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
_COLLECTIONS: dict[Any, Tag] = {
    **{tuple: Tag.TUPLE, list: Tag.LIST},
    **{set: Tag.SET, frozenset: Tag.FROZENSET},
}
_COLLECTION_TYPES = {tag: kind for kind, tag in _COLLECTIONS.items()}
_NAMED: dict[str, Any] = {
    "...": Ellipsis,
    "numpy._NoValue": vars(np)["_NoValue"],
    **{
        kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, *_COLLECTIONS, dict)
    },
    **{
        f"numpy.{kind.__name__}": kind
        for kind in vars(np).values()
        if isinstance(kind, type) and issubclass(kind, np.generic) and kind is not np.object_
    },
    "numpy.ndarray": np.ndarray,
}
_NAMES = {id(item): name for name, item in _NAMED.items()}
_TORCH_LITERALS = ("dtype", "layout", "memory_format", "qscheme", "device")


class Encoder:
    """With `strict` it refuses what it cannot store. `unsaved` lists what it could not."""

    def __init__(self, arrays: ArrayWriter, strict: bool) -> None:
        self._arrays = arrays
        self._strict = strict
        self._numbers: dict[int, int] = {}
        self.unsaved: list[Any] = []
        self.takes_arrays = True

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
        return self._atom(item) or self.give_up(item)

    def _atom(self, item: Any) -> list[Any] | None:
        kind = type(item)
        if id(item) in _NAMES:
            return [Tag.NAMED, _NAMES[id(item)]]
        if kind is Symbol:
            return [Tag.SYMBOL, item.library, item.name]
        if kind.__module__ == "torch" and kind.__name__ in _TORCH_LITERALS:
            name = f"device:{item}" if kind.__name__ == "device" else str(item)
            return [Tag.SYMBOL, "torch", name.removeprefix("torch.")]
        if isinstance(item, np.dtype):
            dtype = describe_dtype(item)
            return dtype and [Tag.DTYPE, dtype]
        if isinstance(item, np.generic):
            dtype = describe_dtype(np.asarray(item).dtype)
            return dtype and [Tag.SCALAR, dtype, np.asarray(item).tobytes()]
        if dialect_of(item) and (self.takes_arrays or kind is np.ndarray):
            index = self._arrays.add(item)
            return None if index is None else [Tag.ARRAY, index]
        return None

    def give_up(self, item: Any) -> Encoded:
        text = item.text if type(item) is Unsaved else describe(item)
        if self._strict:
            raise FormatError(
                f"cannot store {text}: only arrays, generators, numbers, text, dtypes, devices, "
                f"slices, and tuples, lists and dicts of these, at most {MAX_NESTING} deep"
            )
        self.unsaved.append(item)
        return [Tag.UNSAVED, self._numbers.setdefault(id(item), len(self._numbers)), text]


def describe(item: Any) -> str:
    """Names the object without its contents, which may be large or private."""
    if type(item) is Unsaved:
        return item.text
    if isinstance(item, type) or (callable(item) and hasattr(item, "__name__")):
        return storable(str(item.__name__))
    return type(item).__qualname__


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
    if kind is getattr(sys.modules.get("torch"), "Size", None):
        return Tag.SIZE, item
    return None


def _no_value(node: int, index: int) -> Value:
    raise ValueError("a value lies outside any graph")


class Decoder:
    """`unsaved` lists each stand-in that it has given out.

    Inside a graph, where `value_at` is set, it never imports PyTorch.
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
        if tag in _COLLECTION_TYPES or tag in _BUILDERS:
            check(depth < MAX_NESTING, f"a literal is nested more than {MAX_NESTING} deep")
            parts = [self.decode(part, depth + 1) for part in item[1:]]
            if tag == Tag.SIZE and self._may_use_torch():
                dialect_named("torch")
                return sys.modules["torch"].Size(parts)
            return (
                _COLLECTION_TYPES[tag](parts) if tag in _COLLECTION_TYPES else _BUILDERS[tag](parts)
            )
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
                return self._symbol(first, second)
            case Tag.ARRAY:
                array = self._arrays[first]
                outside = self.value_at is _no_value
                check(outside or array.record.library == "numpy", "a graph's literal is a tensor")
                return array.get()
            case Tag.UNSAVED:
                check(type(second) is str, "a description is not text")
                self.unsaved.append(self._stand_ins.setdefault(first, Unsaved(second)))
                return self.unsaved[-1]
        raise ValueError(f"a literal has the unknown tag {reprlib.repr(tag)}")

    def _may_use_torch(self) -> bool:
        return self.value_at is _no_value or sys.modules.get("torch") is not None

    def _symbol(self, library: str, name: str) -> Any:
        check(library in ("numpy", "torch") and type(name) is str, "a symbol has no library")
        if library == "numpy" or self._may_use_torch():
            with suppress(ReplayError):  # a later PyTorch's dtype can still be shown
                return dialect_named(library).literal(name)
        return Symbol(library, name)


def _attribute(parts: list[Any]) -> Attribute:
    check(type(parts[0]) is str, "an attribute's name is not text")
    return Attribute(*parts)


_BUILDERS: dict[int, Callable[[list[Any]], Any]] = {
    Tag.DICT: lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    Tag.SLICE: lambda parts: slice(*parts),
    Tag.RANGE: lambda parts: range(*parts),
    Tag.COMPLEX: lambda parts: complex(*parts),
    Tag.ATTRIBUTE: _attribute,
    Tag.SIZE: tuple,
}
