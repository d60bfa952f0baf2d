"""What the scan has found before the call, with its weights named or given stand-ins."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from jitviz.capture.python_state import hidden
from jitviz.capture.python_state.attribute_log import AttributeLog
from jitviz.capture.python_state.plain_modules import PlainModules, Subtree, holders_of
from jitviz.capture.recorder import Recorder
from jitviz.dialects import Dialect
from jitviz.ir import Array, Form, Kind, Value
from jitviz.runtime.state.captured import Holder, Slot
from jitviz.runtime.state.contents import WRAPPERS, contents_of, set_content
from jitviz.runtime.state.objects import new_tuple


class Findings:
    """Each `int` key is an object's id."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.holders: dict[int, Holder] = {}
        # Those that a replay looks at again, each with its place in the order of finding.
        self.followed: dict[Holder, int] = {}
        self.roots: list[Holder] = []
        self.places: dict[int, list[Slot]] = defaultdict(list)  # every slot that held the object
        # What is inside these has no holder and no place.
        self.plain = PlainModules(self.holders, self.places)
        self.log = AttributeLog()
        self.named: set[int] = set()  # the arrays that need no stand-in
        # The keys of what could not be looked into.
        self.opaque: dict[Holder, list[object]] = defaultdict(list)
        # An object with state, the opaque object that it is or lies in, and how it was.
        self.hidden: dict[int, tuple[object, object, object]] = {}
        # Those that a block's variables lead to: a generator, its label, and how it was.
        self.generators: dict[int, tuple[object, str, object]] = {}
        # A library's object or a tensor, and its public attributes.
        self.attributes: dict[int, tuple[object, dict[str, object]]] = {}
        self.swapped_in: dict[Value, Slot] = {}  # where the weights with stand-ins live
        self.stand_ins: dict[Slot, int] = {}  # the id of what was put there
        self._in_tuples: dict[Holder, dict[Any, object]] = {}  # the stand-ins put in so far

    def follow(self, holder: Holder) -> None:
        self.followed[holder] = len(self.followed)
        if holder.parent is None:
            self.roots.append(holder)

    def are_plain_modules_apart(self, inputs: Iterable[int]) -> bool:
        """Whether no input, and no other object, is or holds something inside a plain module."""
        weights, met = self.plain.weights, self.places.keys()
        inside = (met & self.plain.paths.keys()) - self.holders.keys() | weights.intersection(met)
        holders = [slot.holder for key in inside for slot in self.places[key]]
        return weights.isdisjoint(inputs) and self.followed.keys().isdisjoint(holders)

    def expand_plain_modules(self) -> None:
        """Give them holders and places like all other objects."""
        places: dict[int, list[Slot]] = defaultdict(list)
        for top, subtree in self.plain.subtrees.items():
            for holder in holders_of(top, subtree.snapshots, self.plain.configs):
                if holder is not top:
                    self.holders[id(holder.obj)] = holder
                    self.follow(holder)
                for key, child in holder.contents.items():
                    if key not in holder.expected:
                        places[id(child)].append(Slot(holder, key))
        for key, slots in places.items():
            self.places[key][:0] = slots  # a weight's home is its module, and not an optimiser
        self.plain = PlainModules(self.holders, self.places)

    def name(self, array: Array, label: str, *, follow: bool, is_late: bool) -> None:
        """Name an array that needs no stand-in. If `is_late`, an op may have read it already."""
        recorder = self.recorder
        if id(array) in self.named:
            return
        self.named.add(id(array))
        if follow and getattr(array, "__dict__", None):
            self.attributes[id(array)] = (array, hidden.public_attributes(array))
        if capture := recorder.capture_of(array):
            value = capture.known(array) if is_late else None
            if value is not None and value in recorder.value_store.originals:
                earlier = recorder.graph.peek(value.node).label
                recorder.graph.amend(value.node, "label", earlier or label)
            capture.name(array, label)

    def name_all(self, subtree: Subtree) -> None:
        """Name the weights of plain modules. A tied weight keeps its first name."""
        _, arrays, labels, ids = subtree
        if len(ids) < len(arrays) or not ids.isdisjoint(self.named):
            for array, label in zip(arrays, labels, strict=True):
                self.name(array, label, follow=False, is_late=False)
        elif arrays and (capture := self.recorder.capture_of(arrays[0])):
            self.named |= ids
            capture.name_all(arrays, labels)

    def swap(
        self, array: Array, dialect: Dialect, slot: Slot, *, owned: bool, follow: bool
    ) -> bool:
        """Put a stand-in at `slot`, if the array is the traced object's own, or a generator."""
        stand_ins, capture = self.recorder.stand_ins, self.recorder.captures.get(dialect.name)
        is_source = follow and dialect.type_of(array).form is Form.GENERATOR
        is_source &= not hidden.is_global_generator(array)
        if not capture or stand_ins.owns(array) or not (owned or is_source) or _is_fixed(slot):
            return False
        stand_in = stand_ins.entered.get(id(array))
        if stand_in is None:
            _, stand_in = capture.enter(array, Kind.CONSTANT, slot.label)
        if value := stand_ins.known(stand_in):
            self.swapped_in.setdefault(value, slot)
        self._put(slot, stand_in)
        return True

    def _put(self, slot: Slot | None, item: object) -> None:
        """Rebuild the tuples around `slot`."""
        while slot is not None and isinstance(slot.holder.obj, tuple):
            holder = slot.holder
            swapped = self._in_tuples.setdefault(holder, {})
            swapped[slot.key] = item
            item = new_tuple(type(holder.obj), holder.contents | swapped)
            self.recorder.stand_ins.note_rebuilt(holder.obj, item)
            slot = holder.parent
        if slot is not None:
            self.stand_ins[slot] = id(item)
            set_content(slot.holder.obj, slot.key, item)

    def restore(self) -> None:
        """Put the real arrays back."""
        for holder, key in self.stand_ins:
            item = (contents_of(holder.obj) or {}).get(key)
            if (real := self.recorder.stand_ins.unwrap(item)) is not item:
                set_content(holder.obj, key, real)


def _is_fixed(slot: Slot | None) -> bool:
    """True inside a bound method or a `partial`."""
    while slot is not None and isinstance(slot.holder.obj, tuple):
        slot = slot.holder.parent
    return slot is not None and type(slot.holder.obj) in WRAPPERS
