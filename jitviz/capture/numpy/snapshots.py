"""Copies that a backward pass needs of arrays that the program overwrites."""

from collections.abc import Sequence

from jitviz.capture.recorder import Recorder
from jitviz.ir import CONSTANT, NO_KWARGS, Form, Kind, Value


class Snapshots:
    """Records a copy of an input, weight or random draw just before it is overwritten.

    Any other overwritten value can be computed again from these.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.copies: dict[Value, Value] = {}

    def __call__(self, writes: Sequence[Value]) -> None:
        for written in writes:
            buffer = written.buffer
            is_array = buffer.type.library == "numpy" and buffer.type.form is Form.ARRAY
            for value in self._irreplaceable(buffer) if is_array else ():
                if value not in self.copies:
                    self._copy(value)

    def _irreplaceable(self, buffer: Value) -> list[Value]:
        recorder = self._recorder
        node = recorder.graph.nodes[recorder.last_writer.get(buffer, buffer.node)]
        if node.op.startswith("numpy.random."):
            return [value for value in node.outputs if value.buffer is buffer]
        if node.kind is Kind.OP or node.op == CONSTANT:
            return []
        return [value for value in recorder.recall.originals if value.buffer is buffer]

    def _copy(self, value: Value) -> None:
        recorder = self._recorder
        array = recorder.recall.originals.get(value)
        if array is None:
            (array,) = recorder.recall.values([value], at=recorder.graph.nodes[value.node])
        outputs = [(array, value.type, None)]
        node = recorder.record(
            "numpy.copy", (value,), NO_KWARGS, (value,), outputs, label="saved for backward"
        )
        self.copies[value] = node.outputs[0]
