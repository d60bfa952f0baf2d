"""NumPy's part in a trace: the program holds stand-ins for its arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from jitviz.capture.interface import Gradients, LibraryCapture
from jitviz.capture.patches import Cleanup, discard
from jitviz.capture.recorder import Recorder
from jitviz.dialects import plain
from jitviz.dialects.numpy.capture import border, creation, memory, plain_arrays, seeding
from jitviz.dialects.numpy.capture.state import STATES, NumpyState
from jitviz.dialects.numpy.capture.traced import wrap
from jitviz.dialects.numpy.dialect import DIALECT
from jitviz.ir import CONSTANT, Array, Form, Kind, Value

_REAL_ARRAY_HINT = (
    "jitviz: this code takes only a real array, and was given a traced one. "
    "Pass it x.__array__(), which is recorded as an escape."
)


class NumpyCapture(LibraryCapture):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._stand_ins = recorder.stand_ins
        self._owners: dict[int, Value] = {}
        self._border = Cleanup()

    def start(self) -> None:
        recorder, cleanup = self._recorder, self._recorder.cleanup
        cleanup.callback(STATES.pop, recorder, None)
        STATES[recorder] = NumpyState(recorder)
        recorder.ledger.libraries.append(DIALECT.name)
        seeding.patch.use(cleanup)
        creation.patch.use(cleanup)
        if recorder.inputs.offer:
            plain_arrays.patch.use(cleanup)
        border.start_apart(cleanup)
        cleanup.callback(self._open_border)
        self._stand_ins.before_first.append(self._guard_border)

    def _guard_border(self) -> None:
        if root := self._recorder.locator.root:
            border.guard(self._border, root)

    def _open_border(self) -> None:
        discard(self._stand_ins.before_first, self._guard_border)
        self._border.close()

    def enter(self, array: Array, kind: Kind, label: str | None) -> tuple[Value, Array]:
        """Each object gets one stand-in, however often it enters."""
        array = self._stand_ins.real(array)  # a block may declare an input of what it has made
        owner = data = plain(array)
        while isinstance(getattr(owner, "base", None), np.ndarray):
            owner = owner.base
        observed = DIALECT.type_of(array)
        scalar = observed.form is Form.SCALAR
        base = None if scalar else self._owners.get(id(owner))
        value = self._recorder.external((data, observed, base), DIALECT.layout(data), kind, label)
        if scalar:
            return value, self.bind(array, value)
        self._owners.setdefault(id(owner), value)
        entered = self._stand_ins.entered
        if id(array) not in entered:
            entered[id(array)] = self.bind(array, value)
        return value, entered[id(array)]

    def known(self, array: Array) -> Value | None:
        return self._stand_ins.known(array)

    def bind(self, array: Array, value: Value) -> Array:
        memory.follow(self._recorder.ledger, value, array)
        return wrap(self._recorder, array, value)

    def intercepted(self) -> Iterable[Callable[..., object]]:
        return [item for table in creation.stand_ins().values() for item in table.values()]

    def gradients(self, settings: ExitStack) -> Gradients:
        return NumpyGradients(self._recorder, settings)

    def settle(self) -> None:
        self._open_border()
        STATES[self._recorder].python_stream.settle()
        STATES[self._recorder].stream.settle()

    def conclude(self, inputs: Mapping[Value, Array], unplaced: Sequence[Value]) -> None:
        plain_arrays.note_unseen_ops(self._recorder)

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, TypeError | RuntimeError) and "TracedArray" in str(error):
            error.add_note(_REAL_ARRAY_HINT)


class NumpyGradients(Gradients):
    """Records a copy of an input, weight or random draw just before it is overwritten.

    Any other overwritten value can be computed again from these.
    """

    def __init__(self, recorder: Recorder, settings: ExitStack) -> None:
        self._recorder = recorder
        self._copies: dict[Value, Value] = {}
        settings.callback(discard, recorder.write_listeners, self._before_write)
        recorder.write_listeners.append(self._before_write)

    def record(self, outputs: list[Array], older: Callable[[], list[object]]) -> dict[str, Array]:
        from jitviz.dialects.numpy.capture import gradients  # slow to import

        return gradients.record(self._recorder, outputs, older(), self._copies)

    def _before_write(self, writes: Sequence[Value]) -> None:
        for written in writes:
            buffer = written.buffer
            is_array = buffer.type.library == "numpy" and buffer.type.form is Form.ARRAY
            for value in self._irreplaceable(buffer) if is_array else ():
                if value not in self._copies:
                    self._copy(value)

    def _irreplaceable(self, buffer: Value) -> list[Value]:
        recorder = self._recorder
        node = recorder.graph.peek(recorder.last_writer.get(buffer, buffer.node))
        if node.op.startswith("numpy.random."):
            return [value for value in node.outputs if value.buffer is buffer]
        if node.kind is Kind.OP or node.op == CONSTANT:
            return []
        return [value for value in recorder.value_store.originals if value.buffer is buffer]

    def _copy(self, value: Value) -> None:
        recorder = self._recorder
        array = recorder.value_store.originals.get(value)
        if array is None:
            (array,) = recorder.value_store.values([value], at=recorder.graph.nodes[value.node])
        outputs = [(array, value.type, None)]
        (copy,) = recorder.record("numpy.copy", (value,), outputs, label="saved for backward")
        self._copies[value] = copy
