"""What follows from each change that the call has made to Python state.

Changed state counts as read, unless `Reads` knows that it is not.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import is_
from types import FunctionType

import numpy as np

from jitviz.capture.flatten import Flattener
from jitviz.capture.python_state import hidden
from jitviz.capture.python_state.findings import Findings
from jitviz.capture.python_state.reads import Loads, Reads
from jitviz.capture.python_state.usage import Load, is_counting, is_set_up
from jitviz.capture.recorder import Recorder
from jitviz.capture.text import is_only_printed
from jitviz.dialects import arrays_in, dialect_of, op_info, plain
from jitviz.ir import PARAMETER, Kind, Node, Value
from jitviz.ir.tree import Attribute, tree_values
from jitviz.runtime.state import contents
from jitviz.runtime.state.captured import CapturedState, Holder, Probe, Slot
from jitviz.runtime.state.contents import ABSENT, class_member, contents_of, same_state
from jitviz.runtime.state.objects import is_primitive

_NUMBERS = (bool, int, float, complex, str, np.number)


@dataclass
class Changes:
    """Adds to the state what a replay must store, and mends what each holder expects."""

    _recorder: Recorder
    _found: Findings
    _reads: Reads
    _flattener: Flattener
    _state: CapturedState
    # Slots whose old content a replay need not find: it was overwritten unread, or is checked.
    replaced: set[Slot] = field(default_factory=set)
    _new_hooks: list[tuple[Slot, object]] = field(default_factory=list)
    _has_set_up: bool = False

    def note(self, holder: Holder) -> None:
        obj, before = holder.obj, holder.contents
        if type(obj) is contents.MEMOISED:
            self._check_memoised(holder)
            return
        now = contents_of(obj) or {}
        if list(now) == list(before) and all(map(is_, now.values(), before.values())):
            return
        keys = before | now
        changed = [k for k in keys if not self._is_same(before.get(k, ABSENT), now.get(k, ABSENT))]
        for key in changed:
            holder.expected.pop(key, None)
            self._note_change(Slot(holder, key), now.get(key, ABSENT))
        items = [key for key in changed if type(key) is not Attribute]
        if items and self._reads.item_loads(obj, items[0]) == [] and holder.parent:
            self._forget_unread_items(holder)
        elif now.keys() != before.keys():
            holder.length = None

    def expect_hooks(self) -> None:
        """Hooks that the call added may stay only if it did so once, in setting up."""
        for slot, hooks in self._new_hooks:
            slot.holder.expected[slot.key] = hooks if self._has_set_up else slot.old

    def _check_memoised(self, holder: Holder) -> None:
        """Later calls get what this one has cached, where a replay would make it anew."""
        results = contents.cached_results(holder.obj)
        name = getattr(holder.obj, "__name__", "a function")
        known = set(map(id, holder.contents.values()))
        if any(hidden.is_generator(item) and id(item) not in known for item in map(plain, results)):
            self._recorder.obstruct(f"{name} cached a random generator: trace a later call")
        for array in arrays_in(results):
            value = self._recorder.known(array)
            if value is None or value.buffer in self._recorder.value_store.originals:
                continue
            writer = self._recorder.last_writer.get(value.buffer)
            stack = writer and self._recorder.graph.peek(writer).stack
            is_edited = stack and not any(frame.function == name for frame in stack)
            if is_edited or any(map(self._draws, self._sources([value]))):
                what = "an array that was drawn or changed"
                self._recorder.obstruct(f"{name} cached {what}: trace a later call")
            self._expect_same_sources(f"what {name} cached", [value])

    def _sources(self, values: list[Value]) -> list[Node]:
        """The nodes that led to these values, in order."""
        found, pending = dict[int, Node](), [value.node for value in values]
        while pending:
            if (node_id := pending.pop()) not in found:
                found[node_id] = self._recorder.graph.peek(node_id)
                pending += found[node_id].inputs
        return [found[node_id] for node_id in sorted(found)]

    def _expect_same_sources(self, label: str, values: list[Value]) -> None:
        """A cache keeps what it made from the weights of that time."""
        store = self._recorder.value_store
        for node in self._sources([item for item in values if item.buffer not in store.originals]):
            if node.op == PARAMETER:
                read = partial(store.is_intact, node.outputs[0])
                claim = f"whether {label} is up to date with {node.label or 'a weight'}"
                self._state.probes.append(Probe(claim, read, True))

    def _forget_unread_items(self, holder: Holder) -> None:
        """A log that the call only adds to may be emptied or added to by anyone."""
        holder.length = None
        for key in holder.contents:
            if type(key) is not Attribute and self._reads.loads(Slot(holder, key)) == []:
                holder.expected.pop(key, None)
                self.replaced.add(Slot(holder, key))

    def _is_same(self, before: object, now: object) -> bool:
        stand_ins = self._recorder.stand_ins
        if before is now or stand_ins.original_of(now) is before:
            return True
        has_arrays = type(now) is tuple and any(map(dialect_of, now))
        return not stand_ins.owns(now) and not has_arrays and same_state(before, now)

    def _note_change(self, slot: Slot, new: object) -> None:
        """State that the call both reads and changes must start as it did, or be an array."""
        holder, key = slot
        if key in contents.HOOK_TABLES:
            self.replaced.add(slot)
            if key != contents.BACKWARD_HOOKS or self._recorder.has_backward:
                self._new_hooks.append((slot, new))
            return
        if type(holder.obj) is FunctionType and key.name.startswith("<import"):
            return
        seen = old = slot.old
        if old is ABSENT and type(key) is Attribute:
            seen = class_member(type(holder.obj), key.name)
        if old is ABSENT and is_primitive(new) and same_state(seen, new):
            holder.expected[key] = new  # it ends as the class has it, as after `+= 1` and `-= 1`
            return
        tree = None if new is ABSENT else self._flattener.result(new)
        values = [value for _, value in tree_values(tree)]
        loads = self._reads.loads(slot)
        reading = None if loads is None else [load for load in loads if load.may_see_old]
        is_live = reading != []
        if values and self._holds_parameters(slot):
            is_live = False  # a replay reads them afresh, and so carries them on
            if reading == []:
                self.replaced.add(slot)
        else:
            self.replaced.add(slot)
            is_count = reading and (seen is ABSENT or isinstance(seen, _NUMBERS))
            if is_count and loads and all(map(self._only_counts_or_prints, loads)):
                return
            if is_live and self._is_set_up(reading, seen, new, values):
                self._has_set_up = True
                self._expect_same_sources(slot.label, values)
                holder.expected[key] = self._recorder.stand_ins.unwrap(new)
                return
        if is_live:
            holder.expected[key] = old
            self._state.unsteady.append(slot)
        appended = old is ABSENT and type(key) is not Attribute and not isinstance(holder.obj, dict)
        if tree is not None and (is_live or (values and not appended)):
            self._state.stores.append((slot, tree))
            for path, value in tree_values(tree, slot.label):
                self._recorder.graph.add_side_result(path, value)

    def _only_counts_or_prints(self, load: Load) -> bool:
        if is_counting(load):
            return True
        variables = self._reads.variables_of(load.code)
        return load.only_fetches and is_only_printed(load.code, load.step, variables)

    def _is_set_up(self, loads: Loads, old: object, new: object, values: list[Value]) -> bool:
        if any(value.node in self._varying for value in values):
            return False
        if type(old) is cached_property:
            return True
        return is_set_up(loads, old, new, self._varying.values()) if loads else False

    def _holds_parameters(self, slot: Slot) -> bool:
        obj = slot.old
        if id(obj) in self._found.named or id(obj) in self._recorder.stand_ins.entered:
            return True
        if slot in self._found.stand_ins and dialect_of(obj):  # a NumPy scalar
            return True
        holder = self._found.holders.get(id(obj))
        if holder is None or holder.parent != slot:
            return False
        if subtree := self._found.plain.subtrees.get(holder):
            return bool(subtree.weights)
        return any(self._holds_parameters(Slot(holder, key)) for key in holder.contents)

    @cached_property
    def _varying(self) -> dict[int, Node]:
        """The nodes that vary from call to call, and the writes to what outlasts a call."""
        value_store, graph = self._recorder.value_store, self._recorder.graph
        found: dict[int, Node] = {}
        for node in map(graph.peek, range(len(graph))):
            writes = any(value.buffer in value_store.originals for value in node.writes)
            is_source = node.kind is Kind.INPUT or node.stage or self._draws(node) or writes
            if is_source or not found.keys().isdisjoint(node.inputs):
                found[node.id] = node
        return found

    def _draws(self, node: Node) -> bool:
        return node.id in self._recorder.value_store.random_states or op_info(node.op).is_kept
