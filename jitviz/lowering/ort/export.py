"""Writing a lowered module: as a .jvm for the lite runtime, or as a standard ONNX model."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

from jitviz import container
from jitviz.ir import Value
from jitviz.ir.tree import Branch, tree_values
from jitviz.lite import manifest
from jitviz.lite.manifest import Port
from jitviz.lowering import convention
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.ort.executable import OrtExecutable
from jitviz.lowering.ort.net import Net, Op, element_type
from jitviz.lowering.source import Source

if TYPE_CHECKING:
    from jitviz.lowering.module import LoweredModule

# Protobuf holds at most 2 GiB, so larger weights go into a file beside the model.
MAX_INLINE_WEIGHTS = 2**31 - 2**26
_PAGE = 2**16


def _executable(method: CompiledMethod) -> OrtExecutable:
    assert isinstance(method.executable, OrtExecutable)
    return method.executable


def module_parts(module: LoweredModule) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    methods = {name: _stored(method, parts) for name, method in module._methods.items()}
    content = manifest.Manifest(module.debug_info._module_id, module._recipe.main, methods)
    return {"manifest": msgspec.msgpack.encode(content), **parts}


def _stored(method: CompiledMethod, parts: dict[str, Any]) -> manifest.Method:
    source, executable = method.source, _executable(method)
    convention.check_portable(source)
    weights = []
    for name, array in executable.net.large_weights().items():
        data = array.reshape(-1).view(np.uint8).data
        part = f"weight {xxhash.xxh3_128_hexdigest(data)}"  # so methods share their weights
        parts[part] = data
        weights.append(manifest.Weight(name, part, array.dtype.name, list(array.shape)))
    model = f"model {len(parts)}"
    parts[model] = executable.net.skeleton().SerializeToString()
    inputs = [node.outputs[0] for node in source.graph.inputs]
    return manifest.Method(
        model,
        weights,
        convention.inputs_of(source.graph, executable.inputs),
        executable.outputs,
        {name: list(handles) for name, handles in executable.engine.handles.items()},
        source.program.checks,
        [(inputs.index(value), source.positions[value]) for value in source.written],
        convention.parameters_of(source.graph),
        convention.result_of(source),
    )


def write_onnx(path: container.FilePath, method: CompiledMethod) -> None:
    net, outputs = _with_public_names(method.source, _executable(method))
    model = net.skeleton()
    model.producer_name = "jitviz"
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    large = net.large_weights()
    with container.replacing(path) as temporary:
        if sum(array.nbytes for array in large.values()) > MAX_INLINE_WEIGHTS:
            _write_beside(Path(f"{os.fspath(path)}.data"), model, large)
        else:
            for tensor in model.graph.initializer:
                if tensor.name in large:
                    tensor.CopyFrom(numpy_helper.from_array(large[tensor.name], tensor.name))
        temporary.write_bytes(model.SerializeToString())


def _write_beside(path: Path, model: onnx.ModelProto, large: dict[str, np.ndarray]) -> None:
    with container.replacing(path) as temporary, open(temporary, "wb") as file:
        for tensor in model.graph.initializer:
            if tensor.name in large:
                offset = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
                length = file.write(large[tensor.name].reshape(-1).view(np.uint8).data)
                del tensor.external_data[:]
                for key, entry in (("location", path.name), ("offset", offset), ("length", length)):
                    tensor.external_data.add(key=key, value=str(entry))


def _with_public_names(
    source: Source, executable: OrtExecutable
) -> tuple[Net, list[onnx.ValueInfoProto]]:
    """The traced names and dtypes, without what only the guards read."""
    net, graph = executable.deployed(), source.graph
    taken = {*net.types, *net.weights, *net.producers()}
    before, after, inputs, outputs = [], [], [], []
    for node, port in zip(graph.inputs, executable.inputs, strict=True):
        name = _unique(node.label or "input", taken)
        inputs.append(_described(name, port, node.outputs[0]))
        before.append(_conversion(name, port.name, port, port.model_dtype))
    for wanted, value in _named_results(source):
        name, port = _unique(wanted, taken), executable.outputs[source.positions[value]]
        outputs.append(_described(name, port, value))
        after.append(_conversion(port.name, name, port, port.dtype))
    ops = [*before, *net.ops, *after]
    names = [item.name for item in outputs]
    return replace(net, ops=ops, inputs=inputs, outputs=names).pruned(), outputs


def _named_results(source: Source) -> list[tuple[str, Value]]:
    """A dict's keys and an imported model's names stay as they are."""
    graph, result = source.graph, source.graph.result
    named: list[tuple[str, Value]] = []
    if isinstance(result, Branch):
        items = result.children.items()
        named += [(key, item) for key, item in items if type(key) is str and type(item) is Value]
    elif isinstance(result, Value) and (imported := graph.nodes[result.node].imported):
        named.append(([name for name in imported["outputs"] if name][result.index], result))
    order: dict[Value, int] = {}
    for tree in (result, *graph.updates):
        for path, value in tree_values(tree):
            order.setdefault(value, len(order))
            if all(value is not other for _, other in named):
                words = path.translate(str.maketrans("[.", "__", "]'\"")).lstrip("_")
                named.append(
                    (words if words[:1].isalpha() else f"output_{words}".rstrip("_"), value)
                )
    named.sort(key=lambda pair: order[pair[1]])
    return named + [(f"{graph.nodes[value.node].label}_after", value) for value in source.written]


def _unique(wanted: str, taken: set[str]) -> str:
    while wanted in taken:
        wanted += "_"
    taken.add(wanted)
    return wanted


def _described(name: str, port: Port, value: Value) -> onnx.ValueInfoProto:
    shape = value.type.shape
    if value.type.dynamic and value.type.library == "numpy" and shape is not None:
        shape = tuple(length if isinstance(length, str) else None for length in shape)
    return helper.make_tensor_value_info(name, element_type(port.dtype), shape)


def _conversion(name: str, output: str, port: Port, dtype: str) -> Op:
    op = Op(f"to {output}", "Identity", (name,), (output,))
    if port.dtype == port.model_dtype:
        return op
    return replace(op, op_type="Cast").with_attribute("to", element_type(dtype))
