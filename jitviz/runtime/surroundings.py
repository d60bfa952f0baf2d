"""The live objects around a traced call that are not its arguments: modules, owners, globals.

A replay finds each weight where the call found it, so that it follows training even where that
rebinds names. It refuses if Python state that the call may have read has changed since.
"""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from jitviz.dialects import plain
from jitviz.errors import ReplayError
from jitviz.ir import Value
from jitviz.ir.tree import Attribute, Tree, child_path
from jitviz.runtime.contents import (
    ABSENT,
    BACKWARD_HOOKS,
    CODE,
    FORWARD_HOOKS,
    class_member,
    contents_of,
    length_of,
    same_state,
    set_content,
)
from jitviz.runtime.trees import Binding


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
    kind: type | None = None  # as the call left it: `__class__` can be assigned


class Slot(NamedTuple):
    holder: Holder
    key: Any

    @property
    def label(self) -> str:
        return child_path(self.holder.path, self.key)


class Probe(NamedTuple):
    """State that no holder has, such as a library class's method."""

    label: str
    read: Callable[[], Any]
    expected: Any


@dataclass(eq=False)
class Surroundings:
    holders: list[Holder] = field(default_factory=list)  # each after its parent
    slots: dict[Value, Slot] = field(default_factory=dict)  # where parameters live
    stores: list[tuple[Slot, Tree]] = field(default_factory=list)  # what the call rebinds
    unsteady: list[Slot] = field(default_factory=list)  # what it both reads and changes
    aliases: list[tuple[Slot, Slot]] = field(default_factory=list)  # pairs that held one object
    probes: list[Probe] = field(default_factory=list)

    def revisit(self, substitutes: Mapping[int, Any] | None = None) -> "Visit":
        """Look at everything again, and raise `ReplayError` if its Python state has changed.

        `substitutes` has, by id, what to look at in place of an object.
        """
        visit = Visit(self)
        for holder in self.holders:
            obj = holder.obj if holder.parent is None else visit.content(holder.parent)
            if substitutes:
                obj = substitutes.get(id(holder.obj), obj)
            if obj is holder.obj and holder.kind not in (None, type(obj)):
                name = f"the class of {holder.path or 'the model'}"
                raise _changed(name, holder.kind, type(obj))
            contents = contents_of(obj) if type(obj) is type(holder.obj) else None
            if contents is None and type(obj) is list and holder.length is None:
                contents = {}  # a log that has grown past what is looked into
            is_code = type(obj) is FunctionType or isinstance(obj, type)
            if contents is None or (is_code and obj is not holder.obj):
                name = holder.parent.label if holder.parent else holder.path
                raise _changed(name, holder.obj, obj)
            if (
                type(obj) is FunctionType
                and holder.expected.get(CODE, obj.__code__) != obj.__code__
            ):
                raise _refusal(f"the code of {obj.__name__} is not what was traced")
            if holder.length is not None and length_of(obj) != holder.length:
                if holder.parent and holder.parent.key in (FORWARD_HOOKS, BACKWARD_HOOKS):
                    raise _hooks_changed(holder.parent)
                raise _changed(
                    f"the length of {holder.path or type(obj).__name__}",
                    holder.length,
                    length_of(obj),
                )
            for key, expected in holder.expected.items():
                found = contents.get(key, ABSENT)
                if found is not expected and not same_state(expected, found):
                    if expected is ABSENT and _is_own_method(obj, key, found):
                        continue
                    if key in (FORWARD_HOOKS, BACKWARD_HOOKS):
                        raise _hooks_changed(Slot(holder, key))
                    raise _changed(Slot(holder, key).label, expected, found)
            visit.found[holder] = (obj, contents)
        for first, second in self.aliases:
            if plain(visit.content(first)) is not plain(visit.content(second)):
                raise _refusal(f"{second.label} was also {first.label} when traced, and is not now")
        for label, read, expected in self.probes:
            if not same_state(expected, found := read()):
                raise _changed(label, expected, found)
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


def _is_own_method(obj: Any, key: Any, found: Any) -> bool:
    """Tools that patch `forward` put it back as an attribute, where the class had it before."""
    if type(found) is not MethodType or type(key) is not Attribute:
        return False
    return found.__self__ is obj and found.__func__ is class_member(type(obj), key.name)


def _refusal(change: str, mend: str = "Trace again.") -> ReplayError:
    return ReplayError(f"Python state has changed: {change}. {mend}")


def _hooks_changed(slot: Slot) -> ReplayError:
    owner = slot.holder.path or type(slot.holder.obj).__name__
    return _refusal(f"the {slot.key.name.strip('<>')} of module {owner} are not those traced")


def _changed(name: str, was: Any, now: Any) -> ReplayError:
    before, found = ("absent" if item is ABSENT else reprlib.repr(item) for item in (was, now))
    change = f"was {before} when traced, and is {found} now"
    if before == found:
        change = "is not what it was when traced"
    return _refusal(f"{name} {change}", "Trace again, or keep changing state in an array.")
