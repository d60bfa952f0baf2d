"""Finding the weights and the Python state around a traced call, and what the call did to them."""

from collections import deque
from functools import cached_property
from operator import is_
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from jitviz.capture.flatten import Flattener
from jitviz.capture.hidden_state import HiddenState
from jitviz.capture.recorder import Recorder
from jitviz.capture.uses import Uses
from jitviz.dialects import dialect_of, plain
from jitviz.dialects.numpy import is_generator
from jitviz.ir import Kind, Origin, Value
from jitviz.ir.files import is_users_class, origin_of
from jitviz.ir.tree import Attribute, Tree, tree_values
from jitviz.runtime.objects import (
    PRIMITIVES,
    attribute,
    holds_data,
    is_module,
    is_primitive,
    new_tuple,
    same_primitive,
)
from jitviz.runtime.surroundings import (
    ABSENT,
    Holder,
    Slot,
    Surroundings,
    contents_of,
    is_namespace,
    length_of,
    set_content,
)

# Objects past this many, and larger containers, are not looked into. Their tensors are still
# held by reference.
MAX_HOLDERS = 50_000
MAX_ITEMS = 4096

_NOTHING: dict[Any, Any] = {}


class _Find(NamedTuple):
    obj: Any
    parent: Slot | None
    owned: bool
    followed: bool


class Survey:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.surroundings = Surroundings()
        self.namespaces: list[dict[str, Any]] = []  # the globals of the user's functions
        self._holders: dict[int, Holder] = {}
        self._followed: list[Holder] = []
        self._slots: dict[int, tuple[Any, Slot]] = {}  # by the id of a tensor
        self._uses = Uses(self._known_codes)
        self._in_tuples: dict[Holder, dict[Any, Any]] = {}
        self._swapped: list[Slot] = []  # where a stand-in was put
        self._hidden = HiddenState()
        self._classes: set[type] = set()

    def has_seen(self, obj: Any) -> bool:
        return id(obj) in self._holders

    def found(self) -> list[Any]:
        """What the surveyed objects held when they were first seen."""
        return [item for holder in self._holders.values() for item in holder.contents.values()]

    def path_of(self, obj: Any) -> str | None:
        holder = self._holders.get(id(obj))
        return holder.path if holder else None

    def has_changed(self, obj: Any) -> bool:
        """Whether a surveyed container holds other objects by now."""
        holder = self._holders.get(id(obj))
        before, now = (holder.contents, contents_of(obj) or {}) if holder else ({}, {})
        return list(map(id, before.values())) != list(map(id, now.values()))

    def name(self, tensor: Any, label: str) -> None:
        """Name a tensor that a block's variable holds."""
        if id(tensor) not in self._slots and self._recorder.torch:
            self._recorder.torch.tensors.name(tensor, label)

    def scan(self, root: Any, path: str, *, own: bool = False, follow: bool = True) -> None:
        """Name the tensors in `root`. With `own`, its NumPy arrays become parameters too.

        With `follow`, a replay looks at it again. It always does at modules and optimisers.
        """
        pending = [_Find(root, None, own and not is_module(root), follow)]
        later: deque[_Find] = deque()
        # Modules come first, so that a weight gets its name there and not in an optimiser.
        while (pending or later) and len(self._holders) < MAX_HOLDERS:
            obj, parent, owned, followed = pending.pop() if pending else later.popleft()
            if id(obj) in self._holders:
                continue
            contents = self._contents(obj)
            if contents is None:
                if followed and parent:
                    self._hidden.note(obj, parent)
                continue
            label = "" if type(obj) is FunctionType else parent.label if parent else path
            if not followed and (is_module(obj) or attribute("param_groups") in contents):
                parent, followed = None, True
            holder = self._holders[id(obj)] = Holder(obj, label, parent, contents)
            if followed:
                self._followed.append(holder)
                if type(obj) not in self._classes:
                    self._scan_class(obj if isinstance(obj, type) else type(obj))
            modules, expected = [], holder.expected
            for key, child in contents.items():
                if type(child) in PRIMITIVES or (type(child) is tuple and is_primitive(child)):
                    expected[key] = child
                elif is_module(child):
                    modules.append(_Find(child, Slot(holder, key), False, followed))
                elif dialect := dialect_of(child):
                    self._note_array(child, dialect.name, Slot(holder, key), owned, followed)
                else:
                    inherits = owned and holds_data(type(child))
                    later.append(_Find(child, Slot(holder, key), inherits, followed))
            pending += reversed(modules)

    def _scan_class(self, cls: type) -> None:
        """Settings and counters may live on a class, or on its bases."""
        for base in cls.__mro__:
            if base not in self._classes:
                self._classes.add(base)
                if is_users_class(base):
                    self.scan(base, base.__name__)

    def _contents(self, obj: Any) -> dict[Any, Any] | None:
        if type(obj) is FunctionType:
            if origin_of(obj.__code__.co_filename) is not Origin.USER:
                return None
            self.namespaces.append(obj.__globals__)
        elif isinstance(obj, list | tuple | dict) and len(obj) > MAX_ITEMS:
            return None
        return contents_of(obj)

    def _note_array(self, array: Any, library: str, slot: Slot, owned: bool, follow: bool) -> None:
        recorder = self._recorder
        if library == "torch":
            if id(array) not in self._slots:
                self._slots[id(array)] = (array, slot)
                if recorder.torch:
                    recorder.torch.tensors.name(array, slot.label)
        elif not recorder.numpy.owns(array) and (owned or (follow and is_generator(plain(array)))):
            stand_in = recorder.numpy.entered(array)
            if stand_in is None:
                stand_in, _ = recorder.numpy.enter(array, Kind.CONSTANT, slot.label)
            self.surroundings.slots.setdefault(stand_in._value, slot)
            self._swap(slot, stand_in)
        elif follow:
            self._hidden.note(array, slot)

    def _swap(self, slot: Slot | None, item: Any) -> None:
        """Put `item` in, rebuilding the tuples around it."""
        while slot is not None and isinstance(slot.holder.obj, tuple):
            holder = slot.holder
            swapped = self._in_tuples.setdefault(holder, {})
            swapped[slot.key] = item
            item = new_tuple(type(holder.obj), holder.contents | swapped)
            self._recorder.numpy.note_rebuilt(holder.obj, item)
            slot = holder.parent
        if slot is not None:
            self._swapped.append(slot)
            set_content(slot.holder.obj, slot.key, item)

    def conclude(self, flattener: Flattener, inputs: dict[int, Value]) -> list[Value]:
        """Work out what a replay must check and store. Returns the tensors that have no home.

        `inputs` has the value of each input tensor by its id.
        """
        graph, surroundings = self._recorder.graph, self.surroundings
        surroundings.holders = self._followed
        followed = set(self._followed)
        for holder in self._followed:
            self._compare(holder, flattener)
            if is_namespace(holder.obj):  # it serves other code too
                read = (key for key in holder.expected if self._uses.reads(Slot(holder, key)))
                holder.expected = {key: holder.expected[key] for key in read}
        self._check_hidden_state()
        homeless = []
        for node in graph.parameters:
            value = node.outputs[0]
            if found := self._slots.get(id(graph.arrays[node.id])):
                node.label = node.label or found[1].label
                surroundings.slots[value] = found[1]
            elif value.type.library == "torch":
                homeless.append(value)
        surroundings.slots |= {
            value: self._slots[key][1] for key, value in inputs.items() if key in self._slots
        }
        for value, slot in list(surroundings.slots.items()):
            # An argument that the call may also have reached by name must be that object again.
            unread = graph.nodes[value.node].kind is Kind.INPUT and not self._uses.reads(
                slot, before_storing=True
            )
            if unread or slot.holder not in followed:
                del surroundings.slots[value]
        return homeless

    def _check_hidden_state(self) -> None:
        for obj, slot in self._hidden.changed():
            is_scratch = dialect_of(obj) and self._uses.fills_first(slot)
            if self._uses.reads(slot) and not is_scratch:
                mend = ": pass it as an argument" if dialect_of(obj) else ""
                what = f"{slot.label}, an untraced {type(obj).__name__}"
                self._recorder.obstruct(f"the call reads and changes {what}{mend}")

    def _compare(self, holder: Holder, flattener: Flattener) -> None:
        before, now = holder.contents, contents_of(holder.obj) or {}
        if list(now) == list(before) and all(map(is_, now.values(), before.values())):
            holder.length = length_of(holder.obj)
            return
        if now.keys() == before.keys():
            holder.length = length_of(holder.obj)
        for key in before.keys() - now.keys():
            if is_primitive(before[key]):
                del holder.expected[key]
            else:  # the call consumes it, as from a queue
                holder.expected[key] = before[key]
        for key, item in now.items():
            if key not in before or not (item is before[key] or self._is_same(before[key], item)):
                holder.expected.pop(key, None)
                self._note_change(Slot(holder, key), flattener.result(item))

    def _is_same(self, before: Any, now: Any) -> bool:
        if is_primitive(before):
            return same_primitive(before, now)
        return self._recorder.numpy.original_of(now) is before

    def _note_change(self, slot: Slot, tree: Tree) -> None:
        """State that the call both reads and changes must start as it did, or be an array."""
        holder, key = slot
        values = [value for _, value in tree_values(tree)]
        old = holder.contents.get(key)
        is_new = key not in holder.contents
        if not values:
            live = type(old) in (bool, int, float, complex) and self._uses.reads(slot)
        elif self._holds_parameters(old, slot):
            live = False
        else:
            varies = dialect_of(old) or any(value.node in self._input_dependent for value in values)
            live = bool(varies) and self._uses.reads(slot, before_storing=True)
        if live:
            holder.expected[key] = ABSENT if is_new else old
        appended = is_new and type(key) is not Attribute and not isinstance(holder.obj, dict)
        if live or (values and not appended):
            self.surroundings.stores.append((slot, tree))
            for path, value in tree_values(tree, slot.label):
                self._recorder.graph.add_side_result(path, value)

    def _holds_parameters(self, obj: Any, slot: Slot) -> bool:
        """Whether a replay reads the arrays in `obj` afresh, so that it can carry them on."""
        if id(obj) in self._slots or self._recorder.numpy.entered(obj) is not None:
            return True
        holder = self._holders.get(id(obj))
        if holder is None or holder.parent != slot:
            return False
        return any(
            self._holds_parameters(item, Slot(holder, key)) for key, item in holder.contents.items()
        )

    def _known_codes(self) -> list[CodeType]:
        """The code that ran an op, and the helpers around it, which may have run none."""
        functions = [item.obj for item in self._followed if type(item.obj) is FunctionType]
        return [*self._recorder.locator.codes, *(function.__code__ for function in functions)]

    @cached_property
    def _input_dependent(self) -> set[int]:
        """The nodes that vary from call to call. Gradients do, since they lead to updates."""
        found: set[int] = set()
        for node in self._recorder.graph.nodes:
            if node.kind is Kind.INPUT or node.stage or not found.isdisjoint(node.inputs):
                found.add(node.id)
        return found

    def restore(self) -> None:
        """Put the real arrays back, and let go of what only the survey needed."""
        for holder, key in self._swapped:
            item = (contents_of(holder.obj) or {}).get(key)
            if (real := self._recorder.numpy.unwrap(item)) is not item:
                set_content(holder.obj, key, real)
        for holder in self._holders.values():
            holder.contents = _NOTHING
        self._slots.clear()
        self._in_tuples.clear()
