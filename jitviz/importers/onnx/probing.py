"""The types that only ONNX Runtime knows: those of its own ops' results, and of all that follows.

ONNX's inference stops at an op of `com.microsoft`. A session that has each untyped value as an
output tells them all, with no run and no weights.
"""

import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import TensorProto, ValueInfoProto, helper

from jitviz.dialects.onnx.dialect import bare_session
from jitviz.importers.onnx.functions import subgraphs_of
from jitviz.importers.onnx.ordering import free_names

_Known = Mapping[str, ValueInfoProto | TensorProto]


def complete_types(model: onnx.ModelProto) -> None:
    _complete(model, model.graph, {})


def _complete(model: onnx.ModelProto, graph: onnx.GraphProto, outer: _Known) -> None:
    listed = (*graph.value_info, *graph.output, *graph.input)
    own: dict[str, Any] = {item.name: item for item in listed if _is_typed(item)}
    own |= {tensor.name: tensor for tensor in graph.initializer}
    known = ChainMap(own, dict(outer))
    if untyped := [name for node in graph.node for name in node.output if name and name not in own]:
        for item in _probe(model, graph, known, untyped):
            own[item.name] = item
            graph.value_info.append(item)
        for item in graph.output:
            if not _is_typed(item) and isinstance(found := known.get(item.name), ValueInfoProto):
                item.type.CopyFrom(found.type)
    for node in graph.node:
        for body in subgraphs_of(node):
            _complete(model, body, known)


def _is_typed(item: ValueInfoProto) -> bool:
    kind = item.type.WhichOneof("value")
    return bool(item.type.tensor_type.elem_type if kind == "tensor_type" else kind)


def _probe(
    model: onnx.ModelProto, graph: onnx.GraphProto, known: _Known, names: list[str]
) -> list[ValueInfoProto]:
    alone = helper.make_graph(graph.node, "probe", graph.input, [], graph.initializer)
    alone.sparse_initializer.extend(graph.sparse_initializer)
    alone.output.extend(ValueInfoProto(name=name) for name in names)
    for item in map(known.get, free_names(graph)):
        if isinstance(item, TensorProto):
            alone.initializer.append(item)
        elif item is not None:
            alone.input.append(item)
    inputs = {item.name: item for item in (*alone.input, *_take_weights(alone))}
    alone.ClearField("input")
    alone.input.extend(inputs.values())
    # Before version 4, a model had to list its small weights as inputs too.
    probe = onnx.ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import, graph=alone
    )
    try:
        outputs = bare_session(probe.SerializeToString()).get_outputs()
    except Exception:  # it lacks one of the ops, so the model can only be looked at
        return []
    return [found for item in outputs if (found := _described(item))]


def _take_weights(graph: onnx.GraphProto) -> list[ValueInfoProto]:
    """Remove those whose data is elsewhere, at any depth. Returns inputs to stand for them."""
    found = []
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == TensorProto.EXTERNAL:
            found.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[index]
    bodies = (body for node in graph.node for body in subgraphs_of(node))
    return found + [item for body in bodies for item in _take_weights(body)]


def _described(output: Any) -> ValueInfoProto | None:
    if not (match := re.fullmatch(r"(seq\()?tensor\((\w+)\)+", output.type)):
        return None
    element = TensorProto.DataType.Value(match[2].upper())
    if match[1]:
        return helper.make_tensor_sequence_value_info(output.name, element, None)
    # A session gives the same for a scalar as for an unknown rank.
    return helper.make_tensor_value_info(output.name, element, output.shape or None)
