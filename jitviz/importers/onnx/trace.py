"""The trace of an ONNX model."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.importers.imported import ImportedTrace
from jitviz.ir import ArrayType, Graph, Node, Stats, Value
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.onnx_replay import OnnxReplay, unboxed
from jitviz.runtime.replay import Replay

_RANDOM_OPS = ("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial")


def _draws(node: Node) -> bool:
    inner = (item for graph in node.subgraphs for item in graph)
    return node.op.startswith(_RANDOM_OPS) or any(map(_draws, inner))


class OnnxTrace(ImportedTrace):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, [node.id for node in graph if _draws(node)])
        self._ends = {*graph.outputs, *(node.outputs[0] for node in graph.inputs)}

    def _hold_weight(self, value: Value, array: Any) -> None:
        array.flags.writeable = False  # so it needs no fingerprint, which would slow loading
        self._record.recall.originals[value] = array

    def value(self, node_id: int) -> Any:
        return unboxed(super().value(node_id))

    def _replayer(self) -> Replay:
        self._replay = self._replay or OnnxReplay(self.graph)
        return self._replay

    def _measure(self, values: Sequence[Value], arrays: Arrays, stats: dict[Value, Stats]) -> None:
        """The sample also shows the shapes that the file leaves open."""
        super()._measure(values, arrays, stats)
        for value in values:
            array = arrays[value]
            is_open = isinstance(array, np.ndarray) and array.shape != value.type.shape
            if is_open and value not in self._ends:
                seen = (value.type.library, str(array.dtype), array.shape, array.itemsize)
                value.type = ArrayType(*seen, dynamic=True)

    def _copies(self, arrays: Arrays) -> Arrays:
        copy = import_module("jitviz.dialects.onnx").DIALECT.copy
        return {node.outputs[0]: copy(arrays[node.outputs[0]]) for node in self.graph.inputs}
