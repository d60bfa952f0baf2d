"""What a replay must find unchanged, and what it must store, given what the call read and did."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np

from jitviz.capture.flatten import Flattener
from jitviz.capture.python_state import hidden, libraries
from jitviz.capture.python_state.findings import Findings
from jitviz.capture.python_state.reads import Reads
from jitviz.capture.python_state.set_up import is_set_up
from jitviz.capture.python_state.usage import Load, is_counting, is_filled_first
from jitviz.capture.recorder import Recorder
from jitviz.capture.text import is_only_printed
from jitviz.dialects import arrays_in, dialect_named, dialect_of, plain
from jitviz.ir import Form, Kind, Node, Value
from jitviz.ir.tree import Attribute, tree_values
from jitviz.runtime.contents import (
    ABSENT,
    BACKWARD_HOOKS,
    FORWARD_HOOKS,
    MEMOISED,
    cached_results,
    class_member,
    contents_of,
    is_namespace,
    is_own_function,
    is_standard_holder,
    length_of,
    same_state,
)
from jitviz.runtime.objects import attribute, is_module, is_primitive
from jitviz.runtime.surroundings import Holder, Probe, Slot, Surroundings

_TORCH = "jitviz.dialects.torch.private"
_NUMBERS = (bool, int, float, complex, str, np.number)


class Verdict:
    """Fills `surroundings`. Changed state counts as read, unless `reads` knows that it is not."""

    def __init__(
        self, recorder: Recorder, findings: Findings, reads: Reads, flattener: Flattener
    ) -> None:
        self._recorder, self._graph = recorder, recorder.graph
        self._found, self._reads, self._flattener = findings, reads, flattener
        self.surroundings = Surroundings()
        self._kept: set[Holder] = set()
        # Slots whose old content a replay need not find: it was overwritten unread, or is checked.
        self._replaced: set[Slot] = set()
        self._new_hooks: list[tuple[Slot, Any]] = []
        self._has_set_up = False
        self._lookups: set[tuple[type, str]] = set()

    def reach(self, inputs: dict[int, Value]) -> list[Value]:
        """Returns the parameters that have no home. `inputs` has each input's value by its id."""
        for holder in self._found.followed:
            if holder in self._reads.reach.holders and self._attach(holder):
                self._kept.add(holder)
                self.surroundings.holders.append(holder)
                self._expect(holder)
        for slot, hooks in self._new_hooks:  # or else each call adds some more
            slot.holder.expected[slot.key] = hooks if self._has_set_up else self._old(slot)
        self._check_hidden_state()
        self._check_generators()
        self._expect_aliases()
        self._expect_lookups()
        self._expect_outside_state()
        return self._place_arrays(inputs)

    def _is_checked(self, slot: Slot) -> bool:
        is_kept = slot.holder in self._kept and slot not in self._replaced
        if is_kept and is_standard_holder(self._old(slot)):  # others may use it meanwhile
            is_kept = self._reads.may_be_read(slot)
        return is_kept and self._reads.reach.includes(slot) and self._matters(slot.key)

    def _matters(self, key: Any) -> bool:
        return key != BACKWARD_HOOKS or self._has_backward

    def _attach(self, holder: Holder) -> bool:
        """Give it a parent that a replay visits. False if it needs no visit."""
        if holder.parent is None or self._is_checked(holder.parent):
            return True
        places = self._found.places[id(holder.obj)]
        holder.parent = next(filter(self._is_checked, places), None)
        # One that is visited later may hold it.
        return holder.parent is not None or any(
            slot.holder not in self._kept
            and self._found.followed.get(slot.holder, 0) > self._found.followed[holder]
            and self._reads.reach.includes(slot)
            for slot in places
        )

    def _expect(self, holder: Holder) -> None:
        obj, before, reads = holder.obj, holder.contents, self._reads
        now = contents_of(obj) or {}
        for key in self._found.opaque.get(holder, ()):
            if reads.may_be_read(Slot(holder, key)):
                holder.expected[key] = before[key]
        if is_namespace(obj):  # it serves other code too
            named = (key for key in holder.expected if reads.reach.includes(Slot(holder, key)))
            holder.expected = {key: holder.expected[key] for key in named}
        elif not self._has_backward:
            holder.expected.pop(BACKWARD_HOOKS, None)
        if (names := reads.fetched(obj)) is not None or is_module(obj):
            for name in (*(names or ()), *("forward", "__call__") * is_module(obj)):
                if attribute(name) not in before and not name.startswith("__d"):
                    holder.expected[attribute(name)] = ABSENT
                    self._lookups.add((type(obj), name))
        holder.length = length_of(obj)
        holder.kind = None if is_namespace(obj) else type(obj)
        if type(obj) is MEMOISED:
            self._check_memoised(holder)
            return
        if list(now) == list(before) and all(map(is_, now.values(), before.values())):
            return
        changed = [
            key
            for key in {**before, **now}
            if not self._is_same(before.get(key, ABSENT), now.get(key, ABSENT))
        ]
        for key in changed:
            holder.expected.pop(key, None)
            self._note_change(Slot(holder, key), now.get(key, ABSENT))
        items = [key for key in changed if type(key) is not Attribute]
        if items and self._reads.item_loads(obj, items[0]) == [] and holder.parent:
            self._forget_unread_items(holder)
        elif now.keys() != before.keys():
            holder.length = None

    def _check_memoised(self, holder: Holder) -> None:
        """Later calls get what this one has cached, where a replay would make it anew."""
        torch, results = self._recorder.torch, cached_results(holder.obj)
        name = getattr(holder.obj, "__name__", "a function")
        known = set(map(id, holder.contents.values()))
        if any(hidden.is_generator(item) and id(item) not in known for item in map(plain, results)):
            self._recorder.obstruct(f"{name} cached a random generator: trace a later call")
        for array in arrays_in(results):
            value = torch.tensors.known(array) if torch else None
            if self._recorder.numpy.owns(array):
                value = self._flattener.value_of(array)
            if value is None or value.buffer in self._recorder.recall.originals:
                continue
            writer = self._recorder.last_writer.get(value.buffer)
            stack = writer and self._graph.nodes[writer].stack
            is_edited = stack and not any(frame.function == name for frame in stack)
            if is_edited or self._sources(value)[0]:
                self._recorder.obstruct(
                    f"{name} cached an array that was drawn or changed: trace a later call"
                )
            self._expect_same_sources(f"what {name} cached", [value])

    def _sources(self, value: Value) -> tuple[bool, list[Node]]:
        """Whether a draw led to this value, and the parameters that did."""
        nodes, found = self._graph.nodes, {value.node}
        for node in reversed(nodes[: value.node + 1]):
            if node.id in found:
                found.update(node.inputs)
        is_drawn = any(self._draws(nodes[index]) for index in found)
        return is_drawn, [node for node in self._graph.parameters if node.id in found]

    def _expect_same_sources(self, label: str, values: list[Value]) -> None:
        """A cache keeps what it made from the weights of that time."""
        made = [value for value in values if value.buffer not in self._recorder.recall.originals]
        for node in {node.id: node for v in made for node in self._sources(v)[1]}.values():
            read = partial(self._recorder.recall.is_intact, node.outputs[0])
            claim = f"whether {label} is up to date with {node.label or 'a weight'}"
            self.surroundings.probes.append(Probe(claim, read, True))

    def _forget_unread_items(self, holder: Holder) -> None:
        """A log that the call only adds to may be emptied or added to by anyone."""
        holder.length = None
        for key in holder.contents:
            if type(key) is not Attribute and self._reads.loads(Slot(holder, key)) == []:
                holder.expected.pop(key, None)
                self._replaced.add(Slot(holder, key))

    def _is_same(self, before: Any, now: Any) -> bool:
        if before is now or self._recorder.numpy.original_of(now) is before:
            return True
        return (
            not self._recorder.numpy.owns(now)
            and same_state(before, now)
            and not (type(now) is tuple and any(map(dialect_of, now)))
        )

    def _old(self, slot: Slot) -> Any:
        return slot.holder.contents.get(slot.key, ABSENT)

    def _note_change(self, slot: Slot, new: Any) -> None:
        """State that the call both reads and changes must start as it did, or be an array."""
        holder, key = slot
        old = self._old(slot)
        if key in (FORWARD_HOOKS, BACKWARD_HOOKS):
            self._replaced.add(slot)
            self._new_hooks += [(slot, new)] * self._matters(key)
            return
        if type(holder.obj) is FunctionType and key.name.startswith("<import"):
            return
        if old is ABSENT and is_primitive(new) and same_state(self._inherited(slot), new):
            holder.expected[key] = new  # it ends as the class has it, as after `+= 1` and `-= 1`
            return
        tree = None if new is ABSENT else self._flattener.result(new)
        values = [value for _, value in tree_values(tree)]
        loads = self._reads.loads(slot)
        reading = None if loads is None else [load for load in loads if load.may_see_old]
        is_live = reading != []
        if values and self._holds_parameters(old, slot):
            is_live = False  # a replay reads them afresh, and so carries them on
            if reading == []:
                self._replaced.add(slot)
        else:
            self._replaced.add(slot)
            seen = old if old is not ABSENT else self._inherited(slot)
            if reading and loads and self._is_only_counted(seen, loads):
                return
            if is_live and self._is_set_up(slot, reading, seen, new, values):
                self._has_set_up = True
                self._expect_same_sources(slot.label, values)
                holder.expected[key] = self._recorder.numpy.unwrap(new)
                return
        if is_live:
            holder.expected[key] = old
            self.surroundings.unsteady.append(slot)
        appended = old is ABSENT and type(key) is not Attribute and not isinstance(holder.obj, dict)
        if tree is not None and (is_live or (values and not appended)):
            self.surroundings.stores.append((slot, tree))
            for path, value in tree_values(tree, slot.label):
                self._graph.add_side_result(path, value)

    def _inherited(self, slot: Slot) -> Any:
        is_attribute = type(slot.key) is Attribute
        return class_member(type(slot.holder.obj), slot.key.name) if is_attribute else ABSENT

    def _is_only_counted(self, old: Any, loads: Any) -> bool:
        return (old is ABSENT or isinstance(old, _NUMBERS)) and all(
            is_counting(load) or self._is_only_printed(load) for load in loads
        )

    def _is_only_printed(self, load: Load) -> bool:
        is_plain = load.step.op.startswith("LOAD_") or load.step.op == "BINARY_SUBSCR"
        variables = self._reads.variables_of(load.code)
        return is_plain and is_only_printed(load.code, load.step, variables)

    def _is_set_up(self, slot: Slot, loads: Any, old: Any, new: Any, values: list[Value]) -> bool:
        if any(value.node in self._varying for value in values):
            return False
        if type(old) is cached_property:
            return True
        return bool(loads) and is_set_up(loads, old, new, self._varying.values())

    def _holds_parameters(self, obj: Any, slot: Slot) -> bool:
        if id(obj) in self._found.tensors or self._recorder.numpy.entered(obj) is not None:
            return True
        if slot in self._found.stand_ins and dialect_of(obj):  # a NumPy scalar
            return True
        holder = self._found.holders.get(id(obj))
        if holder is None or holder.parent != slot:
            return False
        return any(
            self._holds_parameters(item, Slot(holder, key)) for key, item in holder.contents.items()
        )

    @cached_property
    def _has_backward(self) -> bool:
        return any(node.stage for node in self._graph.nodes)

    @cached_property
    def _varying(self) -> dict[int, Node]:
        """The nodes that vary from call to call, and the writes to what outlasts a call."""
        recall, found = self._recorder.recall, dict[int, Node]()
        for node in self._graph.nodes:
            writes = any(value.buffer in recall.originals for value in node.writes)
            is_source = node.kind is Kind.INPUT or node.stage or self._draws(node) or writes
            if is_source or not found.keys().isdisjoint(node.inputs):
                found[node.id] = node
        return found

    def _draws(self, node: Node) -> bool:
        return node.id in self._recorder.recall.random_states or node.op.startswith("numpy.random.")

    def _check_hidden_state(self) -> None:
        for obj, owner, was in self._found.hidden.values():
            places = [slot for slot in self._found.places[id(owner)] if self._is_checked(slot)]
            places = list(filter(self._reads.may_be_read, places))
            if not places:
                continue
            label = places[0].label
            if same_state(was, hidden.state_of(obj)):
                if isinstance(obj, np.ndarray):
                    self._probe(f"the hash of the array {label}", partial(hidden.state_of, obj))
                elif isinstance(obj, hidden.CONTAINERS):
                    self._probe(label, partial(hidden.state_of, obj))
            elif self._reads_hidden_state(obj, owner):
                mend = ": pass it as an argument" if dialect_of(obj) and obj is owner else ""
                what = f"{label}, an untraced {type(owner).__name__}"
                self._recorder.obstruct(f"the call reads and changes {what}{mend}")

    def _check_generators(self) -> None:
        recorder = self._recorder
        for generator, label, was in self._found.generators.values():
            if dialect_of(generator) is dialect_named("numpy"):
                is_recorded = recorder.numpy.entered(generator) is not None
            else:
                is_recorded = id(generator) in self._found.tensors
            if not is_recorded and not same_state(was, hidden.state_of(generator)):
                mend = ": draw from t.input(generator)" if dialect_of(generator) else ""
                recorder.obstruct(f"the draws from {label} were not recorded{mend}")

    def _reads_hidden_state(self, obj: Any, owner: Any) -> bool:
        loads = self._reads.loads_of_object(owner)
        if not loads or obj is not owner:
            return loads != []
        if self._reads.item_loads(obj, None) == []:
            return False
        first = loads[0]
        # Only watched reads are known to come in order.
        is_ordered = all(load.code is first.code for load in loads) or all(
            self._reads.fetched(slot.holder.obj) is not None for slot in self._found.places[id(obj)]
        )
        variables = self._reads.variables_of(first.code)
        return not (type(obj) is np.ndarray and is_ordered and is_filled_first(loads, variables))

    def _expect_aliases(self) -> None:
        """An object is checked in one place, so the others that held it must still do so."""
        for key, places in self._found.places.items():
            holder = self._found.holders.get(key)
            if holder in self._kept and holder.parent is None:
                for slot in filter(self._is_checked, places):
                    if not is_module(holder.obj):  # another module may stand in for it
                        slot.holder.expected[slot.key] = holder.obj
            elif len(places) > 1 and (holder in self._kept or key in self._found.tensors):
                checked = list(filter(self._is_checked, places))
                self.surroundings.aliases += [
                    (checked[0], slot) for slot in checked[1:] if self._reads.may_be_read(slot)
                ]

    def _expect_lookups(self) -> None:
        """Methods and settings that came from a class, and PyTorch's hooks outside modules."""
        changed = {slot.key for slot in self._replaced if isinstance(slot.holder.obj, type)}
        for cls, name in self._lookups:
            if attribute(name) not in changed and not is_own_function(class_member(cls, name)):
                self._probe(f"{cls.__name__}.{name}", partial(class_member, cls, name))
        if self._recorder.torch and any(is_module(holder.obj) for holder in self._kept):
            read = partial(import_module(_TORCH).global_module_hooks, backward=self._has_backward)
            self._probe("the list of hooks on all modules", read)

    def _expect_outside_state(self) -> None:
        probes = self.surroundings.probes
        methods = (class_member(cls, name) for cls, name in self._lookups if name == "forward")
        functions = {*self._reads.reach.functions, *(m for m in methods if type(m) is FunctionType)}
        probes += libraries.function_probes(functions)
        for obj, before in self._found.attributes.values():
            places = filter(self._is_checked, self._found.places[id(obj)])
            if place := next(filter(self._reads.may_be_read, places), None):
                probes += libraries.attribute_probes(obj, place.label, before)
        for name, text in self._recorder.environment.items():
            probes.append(Probe(f"os.environ[{name!r}]", partial(os.getenv, name), text))
        steps = any(attribute("param_groups") in holder.contents for holder in self._kept)
        if steps and self._recorder.torch:
            hooks = import_module(_TORCH).global_optimiser_hooks
            self._probe("the list of hooks on all optimisers", hooks)

    def _probe(self, label: str, read: Callable[[], Any]) -> None:
        self.surroundings.probes.append(Probe(label, read, read()))

    def _place_arrays(self, inputs: dict[int, Value]) -> list[Value]:
        graph, slots, homeless = self._graph, self.surroundings.slots, []
        for node in graph.parameters:
            value, array = node.outputs[0], graph.arrays[node.id]
            if value.type.library == "torch" and id(array) not in self._found.tensors:
                homeless.append(value)
                continue
            places = self._found.places.get(id(array), [])
            if value in self._found.swapped_in:
                places = [self._found.swapped_in[value], *places]
            if places and value.type.library == "torch":
                node.label = node.label or places[0].label
            if home := next(filter(self._is_checked, places), None):
                slots[value] = home
            if self._has_backward and value.type.library == "torch":
                self._expect_same_gradient(node.label or "a weight", value, array)
        for key, value in inputs.items():
            # An argument that the call may also have reached by name must be that object again.
            for slot in self._found.places.get(key, ()):
                if slot.holder in self._kept and self._may_read_old(slot):
                    slots.setdefault(value, slot)
        return homeless

    def _may_read_old(self, slot: Slot) -> bool:
        loads = self._reads.loads(slot)
        return loads is None or any(load.may_see_old for load in loads)

    def _expect_same_gradient(self, label: str, value: Value, tensor: Any) -> None:
        if value.type.form is not Form.GENERATOR:
            read = partial(import_module(_TORCH).gradient_settings, tensor)
            self._probe(f"(requires_grad, *hooks) of {label}", read)
