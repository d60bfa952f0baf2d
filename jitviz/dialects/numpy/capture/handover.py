"""Putting real arrays in place of the stand-ins among one library call's arguments."""

import copy
from collections import ChainMap, deque
from collections.abc import Collection, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from jitviz.capture.bytecode import (
    is_users_code,
    may_compute,
)
from jitviz.capture.libraries import is_opaque
from jitviz.dialects.numpy.capture.stand_ins import Flat, TracedNumber
from jitviz.dialects.numpy.capture.traced import note_unseen_callback, release
from jitviz.ir.tree import BranchKind
from jitviz.runtime.state import objects
from jitviz.runtime.state.contents import contents_of, set_content
from jitviz.runtime.state.objects import PRIMITIVES, holds_data, set_child

_KEYS, _VALUES, _ITEMS = (type(getattr({}, view)()) for view in ("keys", "values", "items"))
_MUTABLE = (list, deque, dict)
# An iterator that lies deeper among the arguments is not there for the library to read.
_ITERATOR_DEPTH = 3


class Handover:
    """Each stand-in escapes to `op`.

    Lists, dicts and closures are changed in place, since the library may change them too, and
    `close` changes them back. A library that `keeps` its arguments gets copies instead.
    """

    def __init__(self, op: str, *, keeps: bool = False) -> None:
        self.op = op
        self._keeps = keeps
        self._seen: dict[int, tuple[object, object]] = {}
        self._replaced: dict[int, object] = {}  # what each new object took the place of, by id
        self._changed: list[object] = []

    def real(self, item: Any, depth: int = 0) -> Any:
        if type(item) in PRIMITIVES or depth > objects.MAX_DEPTH:
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = (item, item)
            if (new := self._convert(item, depth + 1)) is not item:
                self._seen[id(item)] = (item, new)
                self._replaced[id(new)] = item
        return self._seen[id(item)][1]

    def close(self) -> None:
        while self._changed:
            holder = self._changed.pop()
            for key, item in _entries(holder):
                if id(item) in self._replaced:
                    _store(holder, key, self._replaced[id(item)])
        self._seen.clear()
        self._replaced.clear()

    def _convert(self, item: Any, depth: int) -> Any:
        kind = type(item)
        if issubclass(kind, TracedNumber):
            return release(item, self.op)
        if kind is Flat:
            return self.real(item._array).flat
        if kind is slice:
            return self._rebuilt(item, (item.start, item.stop, item.step), depth)
        if issubclass(kind, tuple) or kind in (set, frozenset, _KEYS, _VALUES, _ITEMS):
            return self._rebuilt(item, item, depth)
        if issubclass(kind, _MUTABLE) and (holds_data(kind) or kind.__name__ == "Counter"):
            return self._container(item, depth)
        if kind in (FunctionType, MethodType, partial) and not self._keeps:
            return self._callback(item, depth)
        if kind is BuiltinFunctionType and not self._keeps:  # such as a dict's `get`
            self.real(item.__self__, depth + _ITERATOR_DEPTH)
        elif kind is ChainMap or _is_holder(kind):
            self._in_place(item, depth)
        elif depth <= _ITERATOR_DEPTH and _is_standard_iterator(kind):
            return (Handover(self.op, keeps=True).real(part) for part in item)
        return item

    def _rebuilt(self, item: Any, parts: Collection[object], depth: int) -> Any:
        if PRIMITIVES.issuperset(map(type, parts)):
            return item
        parts = list(parts)
        reals = [self.real(part, depth) for part in parts]
        if all(real is part for real, part in zip(reals, parts, strict=True)):
            return item
        kind = type(item)
        if issubclass(kind, tuple):
            return objects.new_tuple(kind, dict(enumerate(reals)))
        if kind is _VALUES:
            return dict(enumerate(reals)).values()
        if kind in (_KEYS, _ITEMS):
            return dict.fromkeys(reals).keys() if kind is _KEYS else dict(reals).items()
        return slice(*reals) if kind is slice else kind(reals)

    def _container(self, holder: Any, depth: int) -> Any:
        if isinstance(holder, dict):
            keys = tuple(holder)
            if (real_keys := self._rebuilt(keys, keys, depth)) is not keys:
                items = [self.real(item, depth) for item in holder.values()]
                holder = copy.copy(holder)
                holder.clear()
                for key, item in zip(real_keys, items, strict=True):
                    set_child(holder, key, item)
                return holder
        parts = holder.values() if isinstance(holder, dict) else holder
        return holder if PRIMITIVES.issuperset(map(type, parts)) else self._swap(holder, depth)

    def _callback(self, callback: Any, depth: int) -> Any:
        """A function may give the library one of the arrays that it can reach."""
        function = callback.func if type(callback) is partial else callback
        function = getattr(function, "__func__", function)
        if type(function) is FunctionType and is_users_code(function.__code__):
            before = len(self._replaced)
            self._in_place(function, depth)
            self.real(getattr(callback, "__self__", None), depth)
            if len(self._replaced) > before and may_compute(function.__code__):
                note_unseen_callback(function.__qualname__, self.op)
        return callback

    def _in_place(self, holder: object, depth: int) -> None:
        """An object or a function is never copied, and so neither is what it holds."""
        keeps, self._keeps = self._keeps, False
        self._swap(holder, depth + _ITERATOR_DEPTH)
        self._keeps = keeps

    def _swap(self, holder: Any, depth: int) -> Any:
        entries = ((key, item, self.real(item, depth)) for key, item in _entries(holder))
        changes = [(key, real) for key, item, real in entries if real is not item]
        if changes and self._keeps:
            holder = copy.copy(holder)
        elif changes:
            self._changed.append(holder)
        for key, real in changes:
            _store(holder, key, real)
        return holder


def _is_standard_iterator(kind: type) -> bool:
    return kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator)


def _is_holder(kind: type) -> bool:
    """Whether this is the user's kind of object, or a container that some package defines."""
    if objects.branch_kind(kind) is not BranchKind.OBJECT or issubclass(kind, type | ModuleType):
        return False
    return holds_data(kind) or (issubclass(kind, Collection) and not is_opaque(kind.__module__))


def _entries(holder: Any) -> list[tuple[object, object]]:
    if issubclass(type(holder), _MUTABLE):
        return list(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))
    if type(holder) is ChainMap:
        return [(objects.attribute("maps"), holder.maps)]
    return list((contents_of(holder) or {}).items())


def _store(holder: object, key: object, item: object) -> None:
    (set_content if type(holder) is FunctionType else set_child)(holder, key, item)
