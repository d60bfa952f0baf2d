"""The live objects around a traced call that are not its arguments: modules, owners, globals.

A replay finds each weight where the call found it, so that it follows training even where that
rebinds names. It refuses if Python state that the call may have read has changed since.
"""

import dis
import reprlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from jitviz.errors import ReplayError
from jitviz.ir import Origin, Value
from jitviz.ir.files import is_users_class, origin_of
from jitviz.ir.tree import Attribute, Tree, child_path
from jitviz.runtime.objects import (
    attribute,
    children_of,
    is_module,
    is_primitive,
    same_primitive,
    set_child,
)
from jitviz.runtime.trees import Binding

ABSENT = object()


@lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The global variables that this code, and the code defined in it, reads."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = [step.argval for step in dis.get_instructions(code) if step.opname in loads]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += global_names(constant)
    return tuple(dict.fromkeys(names))


def contents_of(obj: Any) -> dict[Any, Any] | None:
    """Like `children_of`, but a function holds the variables that it reads from outside.

    The user's classes and Python modules hold their settings.
    """
    if is_namespace(obj):
        return _settings_of(obj)
    if type(obj) is not FunctionType:
        return children_of(obj)
    namespace = obj.__globals__
    found = {name: namespace[name] for name in global_names(obj.__code__) if name in namespace}
    for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return {attribute(name): item for name, item in found.items()}


def is_namespace(obj: Any) -> bool:
    return issubclass(type(obj), (type, ModuleType))


def _settings_of(namespace: Any) -> dict[Any, Any] | None:
    members = vars(namespace)
    if isinstance(namespace, type):
        if issubclass(namespace, Enum) or not is_users_class(namespace):
            return None
    elif origin_of(members.get("__file__") or "<frozen ") is not Origin.USER:
        return None
    return {
        attribute(name): item
        for name, item in members.items()
        if not name.startswith("__") and is_primitive(item)
    }


def length_of(obj: Any) -> int | None:
    """The number of items in a container, or of modules in a module."""
    if isinstance(obj, list | tuple | dict | deque):
        return len(obj)
    return len(vars(obj).get("_modules", ())) if is_module(obj) else None


def set_content(obj: Any, key: Any, item: Any) -> None:
    if is_namespace(obj):
        setattr(obj, key.name, item)
    elif type(obj) is not FunctionType:
        set_child(obj, key, item)
    elif obj.__closure__ and key.name in obj.__code__.co_freevars:
        obj.__closure__[obj.__code__.co_freevars.index(key.name)].cell_contents = item
    else:
        obj.__globals__[key.name] = item


@dataclass(slots=True, eq=False)
class Holder:
    """An object as the call found it. A replay reaches it from `parent`, if it has one."""

    obj: Any
    path: str
    parent: "Slot | None"
    contents: dict[Any, Any]
    # What a replay must find here.
    expected: dict[Any, Any] = field(default_factory=dict)
    length: int | None = None


class Slot(NamedTuple):
    holder: Holder
    key: Any

    @property
    def label(self) -> str:
        return child_path(self.holder.path, self.key)


@dataclass(eq=False)
class Surroundings:
    holders: list[Holder] = field(default_factory=list)  # each after its parent
    slots: dict[Value, Slot] = field(default_factory=dict)  # where parameters live
    stores: list[tuple[Slot, Tree]] = field(default_factory=list)  # what the call rebinds

    def revisit(self, substitutes: Mapping[int, Any] | None = None) -> "Visit":
        """Look at everything again, and raise `ReplayError` if its Python state has changed.

        `substitutes` has, by id, what to look at in place of an object.
        """
        visit = Visit(self)
        for holder in self.holders:
            obj = holder.obj if holder.parent is None else visit.content(holder.parent)
            if substitutes:
                obj = substitutes.get(id(holder.obj), obj)
            contents = contents_of(obj) if type(obj) is type(holder.obj) else None
            if contents is None or (type(obj) is FunctionType and obj is not holder.obj):
                name = holder.parent.label if holder.parent else holder.path
                raise _changed(name, holder.obj, obj)
            if holder.length is not None and length_of(obj) != holder.length:
                raise _changed(f"the length of {holder.path}", holder.length, length_of(obj))
            for key, expected in holder.expected.items():
                found = contents.get(key, ABSENT)
                if found is not expected and not (
                    is_primitive(expected) and same_primitive(expected, found)
                ):
                    raise _changed(Slot(holder, key).label, expected, found)
            visit.found[holder] = (obj, contents)
        return visit


class Visit:
    """The surroundings as one replay finds them."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self.found: dict[Holder, tuple[Any, dict[Any, Any]]] = {}

    def content(self, slot: Slot) -> Any:
        return self.found[slot.holder][1].get(slot.key, ABSENT)

    def arrays(self) -> dict[Value, Any]:
        return {value: self.content(slot) for value, slot in self._surroundings.slots.items()}

    def store(self, binding: Binding, arrays: dict[Value, Any]) -> None:
        for slot, tree in self._surroundings.stores:
            set_content(self.found[slot.holder][0], slot.key, binding.build(tree, arrays))


def name_of(slot: Slot) -> str | None:
    """The attribute or variable that `slot` is, or lies in."""
    place: Slot | None = slot
    while place is not None and type(place.key) is not Attribute:
        place = place.holder.parent
    return place.key.name if place else None


def _changed(name: str, was: Any, now: Any) -> ReplayError:
    before, found = ("absent" if item is ABSENT else reprlib.repr(item) for item in (was, now))
    return ReplayError(
        f"Python state has changed: {name} was {before} when traced, and is {found} "
        "now. Trace again, or keep changing state in an array."
    )
