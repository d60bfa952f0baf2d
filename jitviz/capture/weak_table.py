"""A table by objects' identity, which keeps none of them alive and never calls their code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeVar
from weakref import ref

from jitviz import speedups

_Item = TypeVar("_Item")


class WeakTable(Generic[_Item]):
    def __init__(self) -> None:
        # By id. The weak reference tells a row from that of an earlier object there.
        self._rows: dict[int, tuple[ref[Any], _Item]] = {}

    def get(self, obj: object, /) -> _Item | None:
        row = self._rows.get(id(obj))
        return row[1] if row is not None and obj is not None and row[0]() is obj else None

    def put(self, obj: object, item: _Item, reference: ref[Any] | None = None, /) -> None:
        """To give a `reference` to the object saves making one."""
        self._rows[id(obj)] = ref(obj) if reference is None else reference, item

    def put_all(self, objects: Sequence[object], items: Sequence[_Item], /) -> None:
        rows = zip(map(ref, objects), items, strict=True)
        self._rows.update(zip(map(id, objects), rows, strict=True))

    def discard(self, obj: object, /) -> None:
        self._rows.pop(id(obj), None)

    def clear(self) -> None:
        self._rows.clear()

    def items(self, but_those_in: WeakTable[Any] | None = None, /) -> list[tuple[Any, _Item]]:
        """The live objects with their items, in no order."""
        pairs = [(reference(), item) for reference, item in list(self._rows.values())]
        live = [(obj, item) for obj, item in pairs if obj is not None]
        return [pair for pair in live if not but_those_in or but_those_in.get(pair[0]) is None]


def new_table() -> WeakTable[Any]:
    return speedups.native.WeakTable() if speedups.ENABLED else WeakTable()
