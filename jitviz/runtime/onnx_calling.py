"""Calling the graph of an ONNX model as ONNX Runtime is called."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.dialects import plain
from jitviz.errors import ReplayError
from jitviz.ir import Array, Form, Graph, Node
from jitviz.runtime.calling import CallingConvention, named_arguments
from jitviz.runtime.inputs import check_array
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.state.trees import Binding


def is_onnx_model(graph: Graph) -> bool:
    return any(node.op.startswith("onnx.") for node in graph.nodes)


def unboxed(result: Any) -> Any:
    """With sequences, maps and text as ONNX Runtime gives them."""
    if type(result) is dict:
        return {name: plain(item) for name, item in result.items()}
    return tuple(map(plain, result)) if type(result) is tuple else plain(result)


class OnnxConvention(CallingConvention):
    """It takes text and sequences too, by position or by name."""

    _MISSING_WEIGHT = ("was not loaded", "Use weights=True.")

    def match(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Binding:
        graph, binding = self.graph, Binding()
        given = named_arguments(graph.signature.bind, args, kwargs, graph.name, graph.arguments)
        for value in self.inputs:
            node = graph.nodes[value.node]
            binding.arrays[value] = self._input(node, given[str(node.label)])
        return binding

    def result(self, binding: Binding, arrays: Arrays) -> Any:
        return unboxed(super().result(binding, arrays))

    def _check(self, node: Node, array: Array) -> None:
        """`match` has checked the inputs, and the weights cannot change."""

    def _input(self, node: Node, item: object) -> Array:
        expected = node.outputs[0].type
        if expected.form is Form.IRREGULAR:
            return import_module("jitviz.dialects.onnx.dialect").Boxed(item)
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
