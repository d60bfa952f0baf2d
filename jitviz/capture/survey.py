"""Finding the weights, the code and the Python state around a traced call."""

from collections import defaultdict, deque
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from jitviz.capture.flatten import Flattener
from jitviz.capture.python_state import hidden, libraries
from jitviz.capture.python_state.attribute_log import AttributeLog
from jitviz.capture.python_state.findings import Findings
from jitviz.capture.python_state.reach import CONSTRUCTORS, names_in
from jitviz.capture.python_state.reads import Reads
from jitviz.capture.python_state.verdict import Verdict
from jitviz.capture.recorder import Recorder
from jitviz.dialects import Wrapper, dialect_of, per_class, plain
from jitviz.dialects.numpy import is_generator
from jitviz.ir import Kind, Origin, Value
from jitviz.ir.files import is_users_class, origin_of
from jitviz.runtime.contents import (
    WRAPPERS,
    contents_of,
    is_namespace,
    is_standard_holder,
    set_content,
)
from jitviz.runtime.objects import (
    PRIMITIVES,
    attribute,
    holds_data,
    is_module,
    is_primitive,
    new_tuple,
)
from jitviz.runtime.surroundings import Holder, Slot, Surroundings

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
    path: str = ""  # of one without a parent


class Survey:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.surroundings = Surroundings()
        self.namespaces: list[dict[str, Any]] = []  # the globals of the user's functions
        self._found = Findings()
        self._log = AttributeLog()
        self._in_tuples: dict[Holder, dict[Any, Any]] = {}
        self._classes: set[type] = set()
        self._code: deque[_Find] = deque()  # what `scan_code` has yet to look into
        # A Python module's members are scanned once a function names them, and a class's
        # constructors once something holds the class.
        self._names: set[str | type | None] = {None}
        self._unnamed: defaultdict[str | type | None, list[Slot]] = defaultdict(list)

    def has_seen(self, obj: Any) -> bool:
        return id(obj) in self._found.holders

    def found(self) -> list[Any]:
        """What the surveyed objects held when they were first seen."""
        holders = self._found.holders.values()
        return [item for holder in holders for item in holder.contents.values()]

    def path_of(self, obj: Any) -> str | None:
        holder = self._found.holders.get(id(obj))
        return holder.path if holder else None

    def has_changed(self, obj: Any) -> bool:
        """Whether a surveyed container holds other objects by now."""
        holder = self._found.holders.get(id(obj))
        before, now = (holder.contents, contents_of(obj) or {}) if holder else ({}, {})
        return list(map(id, before.values())) != list(map(id, now.values()))

    def name(self, tensor: Any, label: str) -> None:
        """Name a tensor that a block's variable holds."""
        if id(tensor) not in self._found.tensors and self._recorder.torch:
            self._recorder.torch.tensors.name(tensor, label)

    def scan(self, root: Any, path: str, *, own: bool = False, follow: bool = True) -> None:
        """Name the tensors in `root`. With `own`, its NumPy arrays become parameters too.

        With `follow`, a replay looks at it again. It always does at modules and optimisers.
        """
        self._scan(_Find(root, None, own and not is_module(root), follow, path))

    def note_generators(self, obj: Any, label: str) -> None:
        """Watch the generators in something that a replay does not look at again."""
        if type(obj) not in PRIMITIVES and not issubclass(type(obj), Wrapper):
            for generator in hidden.generators_in(obj):
                if id(generator) not in self._found.generators:
                    state = hidden.state_of(generator)
                    self._found.generators[id(generator)] = (generator, label, state)

    def note_argument(self, obj: Any, path: str) -> None:
        """An argument may bring code along: it is a function, or has methods."""
        if type(obj) is FunctionType or type(obj) in WRAPPERS or is_namespace(obj):
            self._code.append(_Find(obj, None, False, True, path))
        else:
            self._note_class(type(obj))

    def scan_code(self) -> None:
        """Look into the classes met so far. They come last, so that no global names a weight."""
        while self._code:
            self._scan(self._code.popleft())

    def _scan(self, root: _Find) -> None:
        found, pending = self._found, [root]
        holders, places = found.holders, found.places
        later: deque[_Find] = deque()
        # Modules come first, so that a weight gets its name there and not in an optimiser.
        while (pending or later) and len(holders) < MAX_HOLDERS:
            obj, parent, owned, followed, path = pending.pop() if pending else later.popleft()
            known = holders.get(id(obj))
            if known and known in found.followed and followed and parent is None:
                found.roots.append(known)
            if known and (known in found.followed or not followed):
                continue
            contents = self._contents(obj, followed)
            if contents is None:
                if followed and parent:
                    self._note_opaque(obj, parent)
                else:
                    self.note_generators(obj, parent.label if parent else path)
                continue
            label = "" if type(obj) is FunctionType else parent.label if parent else path
            if not followed and (is_module(obj) or attribute("param_groups") in contents):
                parent, followed = None, True
            holder = holders[id(obj)] = Holder(obj, label, parent, contents)
            if followed:
                self._follow(holder)
            modules, expected, is_lazy = [], holder.expected, is_namespace(obj)
            for key, child in contents.items():
                if type(child) in PRIMITIVES or (type(child) is tuple and is_primitive(child)):
                    expected[key] = child
                    continue
                slot = Slot(holder, key)
                places[id(child)].append(slot)
                if issubclass(type(child), type) and key != attribute("__class__"):
                    self._note_names(frozenset(child.__mro__))
                if is_lazy and (name := _awaited(obj, key.name)) not in self._names:
                    self._unnamed[name].append(slot)
                elif is_module(child):
                    modules.append(_Find(child, slot, False, followed))
                elif dialect := dialect_of(child):
                    self._note_array(child, dialect.name, slot, owned, followed)
                else:
                    later.append(_Find(child, slot, owned and holds_data(type(child)), followed))
            pending += reversed(modules)

    def _follow(self, holder: Holder) -> None:
        obj = holder.obj
        self._found.follow(holder)
        if type(obj) is FunctionType:
            self._note_names(names_in(obj.__code__))
        elif isinstance(obj, type):
            self._note_class(obj)
        elif is_standard_holder(obj):
            self._note_class(type(obj))
        elif type(obj) not in WRAPPERS and not isinstance(obj, tuple | ModuleType):
            self._log.watch(obj)
            if type(obj) not in self._classes:
                self._note_class(type(obj))

    def _note_names(self, names: frozenset[Any]) -> None:
        self._names |= names
        for name in names & self._unnamed.keys():
            for slot in self._unnamed.pop(name):
                child = slot.holder.contents[slot.key]
                if dialect := dialect_of(child):
                    self._note_array(child, dialect.name, slot, False, True)
                else:
                    self._code.append(_Find(child, slot, False, True))

    def _note_class(self, cls: type) -> None:
        """Methods, settings and counters live on a class, or on its bases."""
        for base in cls.__mro__:
            if base not in self._classes:
                self._classes.add(base)
                if is_users_class(base):
                    self._log.watch_class(base)
                    self._code.append(_Find(base, None, False, True, base.__name__))

    def _contents(self, obj: Any, followed: bool) -> dict[Any, Any] | None:
        if type(obj) is FunctionType:
            if origin_of(obj.__code__.co_filename) is Origin.USER:
                self.namespaces.append(obj.__globals__)
            elif not followed:
                return None
        elif (
            (is_namespace(obj) and not followed)
            or _is_compilers(type(obj))
            or (not followed and is_standard_holder(obj))
        ):
            return None
        is_long = issubclass(type(obj), (list, tuple, dict)) and len(obj) > MAX_ITEMS
        return None if is_long else contents_of(obj)

    def _note_opaque(self, obj: Any, slot: Slot) -> None:
        found = self._found
        found.opaque[slot.holder].append(slot.key)
        if libraries.has_public_state(type(obj)):
            found.attributes[id(obj)] = (obj, libraries.public_attributes(obj))
        if hidden.may_hide_state(type(obj)):
            parts = [] if hidden.is_global_generator(obj) else [obj]
        else:
            parts = hidden.generators_in(obj)
        for part in parts:
            if id(part) not in found.hidden:
                found.hidden[id(part)] = (part, obj, hidden.state_of(part))

    def _note_array(self, array: Any, library: str, slot: Slot, owned: bool, follow: bool) -> None:
        recorder, found = self._recorder, self._found
        if library == "torch":
            if id(array) not in found.tensors:
                found.tensors.add(id(array))
                if follow and getattr(array, "__dict__", None):
                    found.attributes[id(array)] = (array, libraries.public_attributes(array))
                if recorder.torch:
                    recorder.torch.tensors.name(array, slot.label)
            return
        is_source = follow and is_generator(plain(array)) and not hidden.is_global_generator(array)
        if not recorder.numpy.owns(array) and (owned or is_source) and _is_writable(slot):
            stand_in = recorder.numpy.entered(array)
            if stand_in is None:
                stand_in, _ = recorder.numpy.enter(array, Kind.CONSTANT, slot.label)
            found.swapped_in.setdefault(stand_in._value, slot)
            self._swap(slot, stand_in)
        elif follow:
            self._note_opaque(array, slot)
        else:
            self.note_generators(array, slot.label)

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
            self._found.stand_ins[slot] = id(item)
            set_content(slot.holder.obj, slot.key, item)

    def conclude(self, flattener: Flattener, inputs: dict[int, Value]) -> list[Value]:
        """Work out what a replay must check and store. Returns the tensors that have no home.

        `inputs` has the value of each input tensor by its id.
        """
        self._log.close()
        reads = Reads(self._found, self._log, self._recorder.locator.codes)
        verdict = Verdict(self._recorder, self._found, reads, flattener)
        self.surroundings = verdict.surroundings
        return verdict.reach(inputs)

    def restore(self) -> None:
        """Put the real arrays back, and let go of what only the survey needed."""
        self._log.close()
        for holder, key in self._found.stand_ins:
            item = (contents_of(holder.obj) or {}).get(key)
            if (real := self._recorder.numpy.unwrap(item)) is not item:
                set_content(holder.obj, key, real)
        for holder in self._found.holders.values():
            holder.contents = _NOTHING
        self._found = Findings()
        self._in_tuples.clear()


@per_class
def _is_compilers(cls: type) -> bool:
    """Dynamo's bookkeeping around a compiled module, which runs eagerly here."""
    return str(cls.__module__).startswith("torch._dynamo") and not hasattr(cls, "forward")


def _awaited(namespace: Any, name: str) -> str | type | None:
    if isinstance(namespace, ModuleType):
        return name
    return namespace if name in CONSTRUCTORS else None


def _is_writable(slot: Slot | None) -> bool:
    """False inside a bound method or a `partial`."""
    while slot is not None and isinstance(slot.holder.obj, tuple):
        slot = slot.holder.parent
    return slot is None or type(slot.holder.obj) not in WRAPPERS
