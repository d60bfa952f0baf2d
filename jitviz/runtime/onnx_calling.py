"""Calling the graph of an ONNX model as ONNX Runtime is called."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.dialects import plain
from jitviz.errors import ReplayError
from jitviz.ir import Array, Graph, Node
from jitviz.lite import values
from jitviz.runtime.calling import CallingConvention, named_arguments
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
    """It takes text and sequences too: by position, by name, or in one feed dict."""

    _MISSING_WEIGHT = ("was not loaded", "Use weights=True.")

    def match(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Binding:
        graph, binding = self.graph, Binding()
        nodes = {
            str(graph.nodes[value.node].label): graph.nodes[value.node] for value in self.inputs
        }
        dtypes = {name: node.outputs[0].type.dtype for name, node in nodes.items()}
        args, kwargs = values.as_keywords(dtypes, args, kwargs)
        given = named_arguments(graph.signature.bind, args, kwargs, graph.name, graph.arguments)
        for name, node in nodes.items():
            binding.arrays[node.outputs[0]] = self._input(node, given[name])
        return binding

    def result(self, binding: Binding, arrays: Arrays) -> Any:
        return unboxed(super().result(binding, arrays))

    def _check(self, node: Node, array: Array) -> None:
        """`match` has checked the inputs, and the weights cannot change."""

    def _input(self, node: Node, item: object) -> Array:
        expected = node.outputs[0].type
        if fault := values.misfit(plain(item), expected.dtype, expected.shape):
            raise ReplayError(f"the input {node.label} {fault}.")
        if values.is_container(expected.dtype):
            return import_module("jitviz.dialects.onnx.dialect").Boxed(item)
        if expected.dtype == "string":
            return np.asarray(item, str)
        return np.asarray(item) if isinstance(item, np.generic) else item
