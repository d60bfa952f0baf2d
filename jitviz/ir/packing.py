"""Putting away what a trace may never be asked for, in little room.

Every step runs in C, since a trace of tiny ops has no time for a loop in Python.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice, repeat
from operator import is_
from types import NoneType
from typing import Any

from msgspec import Struct
from msgspec.msgpack import decode, encode

# Call it to get the items back.
Packed = Callable[[], Iterable[Any]]

_ENCODED = {int, str, NoneType}
_SAMPLE = 128


class _Repeated(Struct):
    item: object
    length: int

    def __call__(self) -> Iterable[Any]:
        return repeat(self.item, self.length)


class _Text(Struct):
    compressed: bytes

    def __call__(self) -> Iterable[Any]:
        items = decode(zlib.decompress(self.compressed))
        shared: dict[object, object] = {}
        return map(shared.setdefault, items, items)


class _Numbered(Struct):
    """A few objects, many times over."""

    distinct: tuple[object, ...]
    numbers: bytes

    def __call__(self) -> Iterable[Any]:
        return map(self.distinct.__getitem__, self.numbers)


class _Tuples(Struct):
    items: Packed
    lengths: Packed

    def __call__(self) -> Iterable[Any]:
        return map(tuple, map(islice, repeat(iter(self.items())), self.lengths()))


class _Rows(Struct):
    columns: list[Packed]

    def __call__(self) -> Iterable[Any]:
        return zip(*(column() for column in self.columns), strict=True)


def pack(column: Sequence[Any]) -> Packed:
    """Numbers, text and tuples come back as equals, and all else as the same objects."""
    if not column or all(map(is_, column, repeat(column[0]))):
        return _Repeated(column[0] if column else None, len(column))
    # The first item suggests which way to try, which spares most columns a pass.
    if type(column[0]) is tuple and {*map(type, column)} == {tuple}:
        lengths = partial(decode, encode([*map(len, column)]))
        return _Tuples(_pack_objects(tuple(chain.from_iterable(column))), lengths)
    if type(column[0]) in _ENCODED and (kinds := {*map(type, column)}) <= _ENCODED:
        with suppress(UnicodeError, OverflowError):  # a lone surrogate, or more than 64 bits
            encoded = encode(column)
            return _Text(zlib.compress(encoded, 1)) if str in kinds else partial(decode, encoded)
    return _pack_objects(tuple(column))


def _pack_objects(items: tuple[object, ...]) -> Packed:
    if len({*map(id, items[-_SAMPLE:])}) < _SAMPLE // 2:
        ids = list(map(id, items))
        distinct = dict(zip(ids, items, strict=True))
        if len(distinct) <= 256:
            numbers = dict(zip(distinct, count()))
            return _Numbered(tuple(distinct.values()), bytes(map(numbers.__getitem__, ids)))
    return items.__iter__


def pack_rows(rows: Iterable[Sequence[Any]]) -> Packed:
    return _Rows([pack(column) for column in zip(*rows, strict=True)])


def pack_dict(mapping: Mapping[Any, Any]) -> Packed:
    """It gives the pairs."""
    return _Rows([pack(tuple(mapping)), pack(tuple(mapping.values()))])
