"""Which value each of JAX's arrays is in a running trace, and the sink that logs its nodes."""

import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jitviz.capture.recorder import Recorder
from jitviz.dialects.jax import literals, private
from jitviz.dialects.jax.arrays import duplicate
from jitviz.dialects.jax.capture.calls import Calls, Owners, Place
from jitviz.dialects.jax.capture.sinks import Sink
from jitviz.dialects.jax.dialect import DIALECT
from jitviz.ir import Array, ArrayType, Graph, Kind, Value

# Attributes in which Flax's containers keep their contents, and which no pytree path has.
_INSIDES = re.compile(r"\.(_dict|_mapping|_?raw_value)\b")
_INDEX = re.compile(r"\[(\d+)\]")
_ENDS = re.compile(r"[.\[]|$")


class Values(Sink):
    def __init__(self, recorder: Recorder) -> None:
        self.calls = Calls(recorder.graph)
        self.met_unseen_code = False
        self.names: dict[int, tuple[Array, str]] = {}  # each `int` here is an array's id
        self.spares: dict[int, Array] = {}  # copies of those that the running call is to reuse
        self._recorder = recorder
        self._values: dict[int, tuple[weakref.ref[Array], Value]] = {}
        self._older = {id(array): weakref.ref(array) for array in private.live_arrays()}
        self._keys: dict[int, tuple[Callable[[], Array], Array | Value]] = {}  # by their bits
        self._labels: dict[Value, str] = {}
        self._classes: dict[str, type] = {}
        self._fields: dict[str, tuple[str, ...]] = {}  # of the named tuple at each path
        self._parts_seen = 0

    def known(self, array: Array) -> Value | None:
        found = self._values.get(id(array))
        return found[1] if found and found[0]() is array else None

    def bind(self, array: Array, value: Value) -> None:
        self._values[id(array)] = weakref.ref(array), value
        self._note_key(array, value)

    def name(self, array: Array, label: str) -> None:
        self.names.setdefault(id(array), (array, label))
        self._note_key(array, array)

    def _note_key(self, array: Array, source: Array | Value) -> None:
        """A key's own methods, such as `__iter__`, unwrap and wrap its bits with no primitive."""
        if (bits := private.data_of(array)) is not array:
            self._keys[id(bits)] = weakref.ref(bits), source

    def _rewrapped(self, array: Array, place: Place) -> Value | None:
        """The value of a known key's bits, or of a new key around known bits."""
        bits, types = private.data_of(array), [DIALECT.type_of(array)]
        reference, key = self._keys.get(id(bits), (lambda: None, None))
        if bits is not array:
            if reference() is not bits and self.known(bits) is None:
                return None
            given = self.outside(bits, place, is_baked=False)
            kwargs = {"impl": literals.encode(private.generator_of(array))}
            return self.add(("jax.random_wrap", (given,), kwargs), types, place)[1][0]
        if reference() is not bits:
            return None
        given = key if type(key) is Value else self.outside(key, place, is_baked=False)
        return self.add(("jax.random_unwrap", (given,), {}), types, place)[1][0]

    def enter(self, array: Array, kind: Kind, label: str | None) -> Value:
        held, recorder = self.spares.get(id(array), array), self._recorder
        label = label and self._as_in_a_pytree(label)
        output = (held, DIALECT.type_of(array), None)
        value = recorder.external(output, DIALECT.layout(array), kind, label)
        if kind is Kind.CONSTANT:
            recorder.graph.arrays[value.node] = array  # by which its place is found
        if label:
            self._labels[value] = label
        if self.known(array) is None:
            self.bind(array, value)
        return value

    def keep_spare(self, array: Array) -> None:
        """Call before `array` is donated."""
        value, originals = self.known(array), self._recorder.value_store.originals
        if value is None or value in originals or self._recorder.observer:
            spare = self.spares[id(array)] = duplicate(array)
            originals.update({key: spare for key, held in originals.items() if held is array})

    @contextmanager
    def located(self, place: Place) -> Iterator[None]:
        try:
            self._recorder.location = place.call.scope, place.stack
            yield
        finally:
            self._recorder.location = None

    def add(
        self,
        call: tuple[str, tuple[Any, ...], Mapping[str, Any]],
        types: Sequence[ArrayType],
        place: Place,
        subgraphs: tuple[Graph, ...] = (),
    ) -> tuple[int, tuple[Value, ...]]:
        recorder = self._recorder
        if place.stage and not recorder.state.stage:
            recorder.state.begin_backward()
        where = place.call.scope, place.stack, place.stage, place.forward
        return recorder.record_unseen(call, types, where, subgraphs)

    def constant(self, array: Array, place: Place) -> Value:
        with self.located(place):
            return self._recorder.constant(self.spares.get(id(array), array))

    def outside(self, array: Array, place: Place, *, is_baked: bool) -> Value:
        if is_baked:
            self._recorder.baked.add(id(array))
        if (value := self.known(array)) is not None:
            return value
        if id(array) not in self.names and (value := self._rewrapped(array, place)):
            self.bind(array, value)
            if observer := self._recorder.observer:
                observer.see(self._recorder.graph.peek(value.node), [array])
            return value
        if not self.is_stray(array):
            with self.located(place):
                return self.enter(array, Kind.CONSTANT, self.label_of(array))
        self.met_unseen_code = True
        self.bind(array, value := self.constant(array, place))
        return value

    def is_stray(self, array: Array) -> bool:
        """Whether code that the trace did not see has made it."""
        data = private.data_of(array)
        older = self._older.get(id(data))
        return not (self.known(array) or id(array) in self.names or (older and older() is data))

    def obstruct(self, reason: str) -> None:
        self._recorder.obstruct(reason, notice=True)

    def label_of(self, item: Array | Value) -> str | None:
        if type(item) is Value:
            return self._labels.get(item)
        if value := self.known(item):
            return self._labels.get(value)
        return self._as_in_a_pytree(self.names[id(item)][1]) if id(item) in self.names else None

    def arrays_of(self, wanted: Collection[Value]) -> dict[Value, Array]:
        """Of values whose arrays are still alive, as are those that a jaxpr closes over."""
        pairs = self._values.values() if wanted else ()
        return {
            value: reference()
            for reference, value in pairs
            if value in wanted and reference() is not None
        }

    def _as_in_a_pytree(self, path: str) -> str:
        """Such as `state[0].mu`, where Python's own path is `state[0][1]`."""

        def field(index: re.Match[str]) -> str:
            holder = path[: index.start()]
            if holder not in self._fields:
                for part, at in self._recorder.parts():
                    self._fields[at] = (
                        getattr(type(part), "_fields", ()) if isinstance(part, tuple) else ()
                    )
            fields = self._fields.setdefault(holder, ())
            return f".{fields[int(index[1])]}" if int(index[1]) < len(fields) else index[0]

        return _INSIDES.sub("", _INDEX.sub(field, path)).removeprefix(".")

    def owners(self, label: str) -> Owners:
        if self._parts_seen != (count := len(self.names) + len(self._recorder.graph.arguments) + 1):
            self._parts_seen, self._classes = count, {}
            for part, path in list(self._recorder.parts()):
                if callable(part) and not hasattr(part, "__code__"):
                    self._classes.setdefault(self._as_in_a_pytree(path), type(part))
        paths = ["", *(label[: end.start()] for end in _ENDS.finditer(label))]
        return [(path, self._classes[path]) for path in paths if path in self._classes]
