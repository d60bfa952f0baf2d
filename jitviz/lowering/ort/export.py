"""Writing a lowered module: as a .jvm for the lite runtime, or as a standard ONNX model."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import onnx
import xxhash
from onnx import numpy_helper

from jitviz import container
from jitviz.errors import JitvizWarning
from jitviz.lite import manifest
from jitviz.lowering import convention
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.ort.executable import OrtExecutable
from jitviz.lowering.ort.interface import Interface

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
    data_path = Path(f"{container.expanded(path)}.data")
    interface = Interface(method.source, _executable(method))
    for caveat in interface.caveats:  # first, so that no file is written if warnings are errors
        warnings.warn(f"{os.fspath(path)} {caveat}", JitvizWarning, stacklevel=3)
    model, large = interface.net.skeleton(), interface.net.large_weights()
    model.producer_name = "jitviz"
    del model.graph.output[:]
    model.graph.output.extend(interface.outputs)
    files: dict[container.FilePath, container.Part] = {}
    if sum(array.nbytes for array in large.values()) > MAX_INLINE_WEIGHTS:
        files[data_path] = _external_data(data_path.name, model, large)
    else:
        for tensor in model.graph.initializer:
            if tensor.name in large:
                tensor.CopyFrom(numpy_helper.from_array(large[tensor.name], tensor.name))
    container.write_together({**files, path: model.SerializeToString()})


def _external_data(
    location: str, model: onnx.ModelProto, large: dict[str, np.ndarray]
) -> list[container.Bytes]:
    """Points the model's large weights into a file, and returns that file's content."""
    pieces: list[container.Bytes] = []
    offset = 0
    for tensor in model.graph.initializer:
        if tensor.name in large:
            padding, data = bytes(-offset % _PAGE), large[tensor.name].reshape(-1).view(np.uint8)
            pieces += [padding, data.data]
            offset += len(padding)
            del tensor.external_data[:]
            for key, entry in (("location", location), ("offset", offset), ("length", len(data))):
                tensor.external_data.add(key=key, value=str(entry))
            offset += len(data)
    return pieces
