"""Putting real arrays back where the program has stored stand-ins.

The search starts from what the traced code could reach, and follows only the global variables
that some code names. So it costs the same however large the heap is. A stand-in that it does not
find goes on forwarding to its array.
"""

import gc
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import is_not
from types import CellType, CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from jitviz.capture.libraries import is_programs
from jitviz.capture.python_state.reach import names_in
from jitviz.capture.stand_ins import StandIns
from jitviz.dialects import per_class
from jitviz.ir.files import is_users_class
from jitviz.runtime.state.contents import is_users_module
from jitviz.runtime.state.objects import MAX_DEPTH, PRIMITIVES, branch_kind, children_of, set_child

_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict, set, tuple)
# In a container of more items than the first, only the newest are looked into. In one of more
# than the second, only those are looked at.
_LONG, _HUGE = 4096, 100_000
_MOST_VISITED = 100_000
# With these, code gets at a global variable that it does not name.
_OPENING = frozenset({"globals", "eval", "exec"})


def replace_leftovers(stand_ins: StandIns, roots: Iterable[object]) -> None:
    """Replace the stand-ins that are still alive, in whatever `roots` lead to."""
    alive = {key: ref for key, ref in stand_ins.alive.items() if ref() is not None}
    left = list(alive.values())
    search = _LeftoverSearch(stand_ins, set(alive))
    search.add(roots if left else ())
    for holder in islice(search.holders, _MOST_VISITED + 8 * len(left)):
        search.visit(holder)
        while left and left[-1]() is None:
            left.pop()
        if not left:
            break


class _LeftoverSearch:
    def __init__(self, stand_ins: StandIns, sought: set[int]) -> None:
        self.holders: list[object] = []  # breadth first. It grows as it is visited.
        self._stand_ins, self._sought = stand_ins, sought
        self._seen: set[int] = set()
        self._namespaces: set[int] = set()
        self._newest = 16 + 8 * len(sought)

    def add(self, objects: Iterable[object]) -> None:
        for obj in self._without_tuples(objects):  # to hold one would keep its stand-ins alive
            if not _is_dead_end(type(obj)) and id(obj) not in self._seen:
                self._seen.add(id(obj))
                self.holders.append(obj)

    def visit(self, obj: Any) -> None:
        kind = type(obj)
        if kind is FunctionType:
            self.add([*(obj.__closure__ or ()), vars(obj), obj.__defaults__, obj.__kwdefaults__])
            if is_programs(obj.__code__, obj.__globals__):
                names = names_in(obj.__code__)
                variables = names if _OPENING.isdisjoint(names) else list(obj.__globals__)
                self._visit_namespace(obj.__globals__, variables)
                self.add(map(sys.modules.get, names))  # what it imports
        elif issubclass(kind, ModuleType):
            name = str(vars(obj).get("__name__"))
            is_made = "__file__" not in vars(obj) and "." not in name  # as a notebook's is
            if is_users_module(obj) or (is_made and name not in sys.stdlib_module_names):
                self._visit_namespace(vars(obj), [n for n in vars(obj) if not n.startswith("__")])
        elif issubclass(kind, type):
            for base in filter(is_users_class, obj.__mro__):
                for name, item in list(vars(base).items()):
                    if (real := self._real(item)) is not item:
                        type.__setattr__(base, name, real)
                self.add(vars(base).values())
        elif kind is weakref.ref:
            self.add([obj()])
        elif kind is dict and "__builtins__" in obj:
            self._visit_namespace(obj, ())
        else:
            parts = self._parts_of(obj)
            is_long = kind in _CONTAINERS and _LONG < len(obj) <= _HUGE
            if self._has_any(parts) or (is_long and self._has_any(gc.get_referents(obj))):
                self._replace_in(obj)
            self.add(parts)

    def _visit_namespace(self, namespace: dict[str, object], names: Iterable[str]) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces.add(id(namespace))
            if self._has_any(list(namespace.values())):
                self._replace_in(namespace)
        self.add(map(namespace.get, names))

    def _parts_of(self, obj: Any) -> list[object]:
        if type(obj) not in _CONTAINERS or len(obj) <= _LONG:
            return gc.get_referents(obj)
        items = dict.values(obj) if issubclass(type(obj), dict) else obj
        return list(islice(items if type(obj) is set else reversed(items), self._newest))

    def _without_tuples(self, items: Iterable[object]) -> Iterator[object]:
        """The items, with each tuple's own in its place, as deep as a stand-in can be replaced."""
        for _ in range(MAX_DEPTH + 1):
            tuples = {}
            for item in items:
                if issubclass(type(item), tuple):
                    tuples[id(item)] = item
                else:
                    yield item
            if not tuples:
                return
            items = chain.from_iterable(map(self._parts_of, tuples.values()))

    def _has_any(self, items: list[object]) -> bool:
        """Whether one is a stand-in, or a tuple around one."""
        return not self._sought.isdisjoint(map(id, self._without_tuples(items)))

    def _real(self, item: object) -> object:
        return self._stand_ins.unwrap(item) if self._has_any([item]) else item

    def _replace_in(self, holder: Any) -> None:
        kind = type(holder)
        if hasattr(kind, "cache_clear"):
            holder.cache_clear()  # a `functools.lru_cache`, whose entries cannot be replaced
        elif kind is CellType:
            holder.cell_contents = self._real(holder.cell_contents)
        elif issubclass(kind, set):
            items = list(map(self._real, holder))
            set.clear(holder)
            set.update(holder, items)
        elif kind is list and len(holder) > _HUGE:
            for index in range(max(-self._newest, -len(holder)), 0):
                holder[index] = self._real(holder[index])
        elif branch_kind(kind):
            for key, child in (children_of(holder) or {}).items():
                if (real := self._real(child)) is not child:
                    set_child(holder, key, real)
            if issubclass(kind, dict):
                self._replace_keys(holder)

    def _replace_keys(self, holder: dict[object, object]) -> None:
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        keys, items = list(base.keys(holder)), list(base.values(holder))
        reals = list(map(self._real, keys))
        if any(map(is_not, reals, keys)):
            base.clear(holder)
            for key, item in zip(reals, items, strict=True):
                set_child(holder, key, item)


@per_class
def _is_dead_end(cls: type) -> bool:
    is_ours = str(cls.__module__).startswith("jitviz.")
    return is_ours or cls in PRIMITIVES or cls in (FrameType, TracebackType, CodeType)
