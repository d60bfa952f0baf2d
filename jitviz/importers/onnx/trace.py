"""The trace of an ONNX model."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.dialects import plain
from jitviz.errors import ReplayError
from jitviz.importers.imported import ImportedTrace
from jitviz.ir import ArrayType, Form, Graph, Node, Stats, Value
from jitviz.runtime.inputs import CallError, check_array
from jitviz.runtime.interpreter import Arrays, refusal
from jitviz.runtime.surroundings import Surroundings, Visit
from jitviz.runtime.trees import Binding

_RANDOM_OPS = ("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial")


def _draws(node: Node) -> bool:
    inner = (item for graph in node.subgraphs for item in graph)
    return node.op.startswith(_RANDOM_OPS) or any(map(_draws, inner))


class OnnxTrace(ImportedTrace):
    """It takes what ONNX Runtime takes, text and sequences included, by position or by name."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, [node.id for node in graph if _draws(node)])
        self._ends = {*graph.outputs, *(node.outputs[0] for node in graph.inputs)}

    def _hold_weight(self, value: Value, array: Any) -> None:
        array.flags.writeable = False  # so it needs no fingerprint, which would slow loading
        self._record.recall.originals[value] = array

    def value(self, node_id: int) -> Any:
        return self._hand_back(super().value(node_id))

    def _prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Arrays, Binding, Visit]:
        graph = self.graph
        try:
            given = graph.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise CallError(f"{error}: {graph.name} takes {', '.join(graph.arguments)}") from None
        arrays = {
            node.outputs[0]: self._input(node, given[str(node.label)]) for node in graph.inputs
        }
        for node in graph.parameters:
            if node.id not in graph.arrays:
                raise refusal(node, f"the weight {node.label} was not loaded", "Use weights=True.")
            arrays[node.outputs[0]] = graph.arrays[node.id]
        return arrays, Binding(), Surroundings().revisit()

    def _input(self, node: Node, item: Any) -> Any:
        expected = node.outputs[0].type
        if expected.form is Form.IRREGULAR:
            return import_module("jitviz.dialects.onnx").Boxed(item)
        if expected.dtype == "string":
            return np.asarray(item, str)
        array = np.asarray(item) if isinstance(item, np.generic) else item
        try:
            check_array(self.graph, node, array)
        except ReplayError:
            found = type(item).__name__
            if isinstance(array, np.ndarray):
                found = f"{array.dtype}{list(array.shape)}"
            wanted = f"the input {node.label} must be a NumPy array of {expected}"
            raise ReplayError(f"{wanted}, and is a {found}.") from None
        return array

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

    def _hand_back(self, result: Any) -> Any:
        if type(result) is dict:
            return {name: plain(item) for name, item in result.items()}
        return tuple(map(plain, result)) if type(result) is tuple else plain(result)
