"""Calling the graph of an ONNX model as ONNX Runtime is called."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.dialects import plain
from jitviz.errors import ReplayError
from jitviz.ir import Form, Graph, Node
from jitviz.runtime.inputs import CallError, check_array
from jitviz.runtime.interpreter import Arrays, refusal
from jitviz.runtime.replay import Replay
from jitviz.runtime.surroundings import Visit
from jitviz.runtime.trees import Binding


def is_onnx_model(graph: Graph) -> bool:
    return any(node.op.startswith("onnx.") for node in graph.nodes)


def unboxed(result: Any) -> Any:
    """With sequences, maps and text as ONNX Runtime gives them."""
    if type(result) is dict:
        return {name: plain(item) for name, item in result.items()}
    return tuple(map(plain, result)) if type(result) is tuple else plain(result)


class OnnxReplay(Replay):
    """It takes text and sequences too, by position or by name."""

    def prepare(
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
        return arrays, Binding(), self._surroundings.revisit()

    def finish(self, arrays: Arrays, binding: Binding, visit: Visit) -> Any:
        return unboxed(super().finish(arrays, binding, visit))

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
