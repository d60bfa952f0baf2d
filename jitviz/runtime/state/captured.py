"""The live objects around a traced call that are not its arguments: modules, owners, globals.

A replay finds each weight where the call found it, so that it follows training even where that
rebinds names. It refuses if Python state that the call may have read has changed since.
"""

import reprlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from jitviz.dialects import plain
from jitviz.errors import ReplayError
from jitviz.ir import Array, Value
from jitviz.ir.packing import Packed
from jitviz.ir.tree import Attribute, Tree, child_path
from jitviz.runtime.state import contents
from jitviz.runtime.state.contents import ABSENT, CODE, HOOK_TABLES, class_member, same_state
from jitviz.runtime.state.trees import Binding

# Reentrant, since an interrupt can land just before it is released.
_COMPLETING = threading.RLock()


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
    order: tuple[object, ...] = ()  # of its keys, where that may matter. It counts with `length`.
    kind: type | None = None  # as the call left it: `__class__` can be assigned
    shadows: tuple[tuple[str, object], ...] = ()


class Slot(NamedTuple):
    holder: Holder
    key: Any

    @property
    def label(self) -> str:
        return child_path(self.holder.path, self.key)

    @property
    def old(self) -> object:
        """What it held before the call. Only a running trace knows."""
        return self.holder.contents.get(self.key, ABSENT)


class Probe(NamedTuple):
    """State that no holder has, such as a library's function."""

    label: str
    read: Callable[[], Any]
    expected: Any


@dataclass(eq=False)
class CapturedState:
    """What a replay checks and stores."""

    holders: list[Holder] = field(default_factory=list)  # each after its parent
    slots: dict[Value, Slot] = field(default_factory=dict)  # where parameters live
    stores: list[tuple[Slot, Tree]] = field(default_factory=list)  # what the call rebinds
    unsteady: list[Slot] = field(default_factory=list)  # what it both reads and changes
    aliases: list[tuple[Slot, Slot]] = field(default_factory=list)  # pairs that held one object
    probes: list[Probe] = field(default_factory=list)
    class_members: Packed = tuple  # each a class, a name, and what the call found there
    # Adds the holders, slots and aliases that a trace does not wait for. `RunData` calls it.
    pending: Callable[["CapturedState"], None] | None = None

    def completed(self) -> "CapturedState":
        with _COMPLETING:
            if self.pending:
                self.pending(self)
                self.pending = None
        return self

    def check_arguments(self, arrays: dict[Value, Array]) -> None:
        """Raise `ReplayError` where the state rules out the arrays of a call's arguments."""

    def revisit(self, substitutes: Mapping[int, Any] | None = None) -> "Visit":
        """Look at everything again, and raise `ReplayError` if its Python state has changed.

        `substitutes` has, by id, what to look at in place of an object.
        """
        visit = Visit(self.slots, {})
        for holder in self.holders:
            obj = holder.obj if holder.parent is None else visit.content(holder.parent)
            if substitutes:
                obj = substitutes.get(id(holder.obj), obj)
            if obj is holder.obj and holder.kind not in (None, type(obj)):
                name = f"the class of {holder.path or 'the model'}"
                raise _changed(name, holder.kind, type(obj))
            held = contents.contents_of(obj) if type(obj) is type(holder.obj) else None
            if held is None and type(obj) is list and holder.length is None:
                held = {}  # a log that has grown past what is looked into
            is_function = type(obj) is FunctionType
            is_code = is_function or isinstance(obj, type)
            if held is None or (is_code and obj is not holder.obj):
                name = holder.parent.label if holder.parent else holder.path
                raise _changed(name, holder.obj, obj)
            if is_function and holder.expected.get(CODE, obj.__code__) != obj.__code__:
                raise _refusal(f"the code of {obj.__name__} is not what was traced")
            if holder.length is not None and (length := contents.length_of(obj)) != holder.length:
                if holder.parent and holder.parent.key in HOOK_TABLES:
                    raise _hooks_changed(holder.parent)
                name = f"the length of {holder.path or type(obj).__name__}"
                raise _changed(name, holder.length, length)
            for key, expected in holder.expected.items():
                found = held.get(key, ABSENT)
                if found is not expected and not same_state(expected, found):
                    if expected is ABSENT and _is_own_method(obj, key, found):
                        continue
                    if key in HOOK_TABLES:
                        raise _hooks_changed(Slot(holder, key))
                    raise _changed(Slot(holder, key).label, expected, found)
            if holder.length and holder.order:
                _check_order(holder, contents.order_of(obj))
            if (shadows := contents.shadows_of(obj)) or holder.shadows:
                _check_shadows(holder, dict(shadows))
            visit.found[holder] = (obj, held)
        for first, second in self.aliases:
            if plain(visit.content(first)) is not plain(visit.content(second)):
                raise _refusal(f"{second.label} was also {first.label} when traced, and is not now")
        for cls, name, expected in self.class_members():
            found = class_member(cls, name)
            # A trace around this replay has put look-ups of its own on some classes.
            if not same_state(expected, found) and not contents.is_own_function(found):
                raise _changed(f"{cls.__name__}.{name}", expected, found)
        for label, read, expected in self.probes:
            if not same_state(expected, found := read()):
                raise _changed(label, expected, found)
        return visit

    def store(self, visit: "Visit", binding: Binding, arrays: dict[Value, Array]) -> None:
        """Once a replay has run: rebind what the traced call rebound."""
        for slot, tree in self.stores:
            owner, _ = visit.found[slot.holder]
            contents.set_content(owner, slot.key, binding.build(tree, arrays))


@dataclass(eq=False)
class Visit:
    """The captured state as one replay finds it."""

    slots: dict[Value, Slot]
    found: dict[Holder, tuple[Any, dict[Any, Any]]]  # each one's object and contents

    def content(self, slot: Slot) -> Any:
        return self.found[slot.holder][1].get(slot.key, ABSENT)

    def arrays(self) -> dict[Value, Array]:
        return {value: self.content(slot) for value, slot in self.slots.items()}


def _check_order(holder: Holder, order: tuple[object, ...]) -> None:
    # Keys are compared as a dict does it, since `==` on two tensors gives no truth value.
    was, now = ({key: at for at, key in enumerate(keys)} for keys in (holder.order, order))
    if was != now:
        raise _changed(f"the order of {holder.path or 'the model'}", holder.order, order)


def _check_shadows(holder: Holder, now: dict[str, object]) -> None:
    was = dict(holder.shadows)
    for name in was | now:
        label = child_path(holder.path, Attribute(name))
        if (name in was) != (name in now):
            how = "is now" if name in now else "is no longer"
            raise _refusal(f"{label} {how} hidden by an attribute of the module or its class")
        if not same_state(was[name], now[name]):
            raise _changed(label, was[name], now[name])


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
