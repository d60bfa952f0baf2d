"""Writing a lowered module: as a .jvm for the lite runtime, or as a standard ONNX model."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx
import xxhash

from jitviz import container
from jitviz.errors import JitvizWarning
from jitviz.lite import manifest
from jitviz.lite.values import packed
from jitviz.lowering.core.backend import Executable, Inputs
from jitviz.lowering.core.lowering import CompiledMethod, Lowering
from jitviz.lowering.ort.export import checking, convention
from jitviz.lowering.ort.export.interface import Interface
from jitviz.lowering.ort.export.unfolding import unfolded
from jitviz.lowering.ort.graph.sharing import stored_once
from jitviz.lowering.ort.running.executable import OrtExecutable

# Protobuf holds at most 2 GiB, so larger weights go into a file beside the model.
MAX_INLINE_WEIGHTS = 2**31 - 2**26
_PAGE = 2**16


def _executable(method: CompiledMethod) -> OrtExecutable:
    assert isinstance(method.executable, OrtExecutable)
    return method.executable


def module_parts(lowering: Lowering) -> dict[str, container.Part]:
    parts: dict[str, container.Part] = {}
    methods = {name: _stored(method, parts) for name, method in lowering.methods.items()}
    content = manifest.Manifest(lowering.table.module_id, lowering.main, methods)
    return {"manifest": msgspec.msgpack.encode(content), **parts}


def _stored(method: CompiledMethod, parts: dict[str, container.Part]) -> manifest.StoredMethod:
    source, executable = method.source, _executable(method)
    convention.check_portable(source)
    net, weights = stored_once(executable.net), []
    for name, array in net.large_weights().items():
        data = array.reshape(-1).view(np.uint8).data
        part = f"weight {xxhash.xxh3_128_hexdigest(data)}"  # so methods share their weights
        parts[part] = data
        weights.append(manifest.StoredWeight(name, part, array.dtype.name, list(array.shape)))
    model = f"model {len(parts)}"
    parts[model] = net.skeleton().SerializeToString()
    inputs = [node.outputs[0] for node in source.graph.inputs]
    return manifest.StoredMethod(
        model,
        weights,
        convention.inputs_of(source.graph, executable.inputs),
        executable.outputs,
        {name: list(handles) for name, handles in executable.engine.handles.items()},
        source.program.checks,
        [(inputs.index(value), source.positions[value]) for value in source.written],
        convention.parameters_of(source.graph),
        convention.result_of(source),
        convention.limits_of(source),
        source.is_onnx,
    )


def write_onnx(
    path: container.FilePath,
    method: CompiledMethod,
    source: Executable,
    samples: Sequence[Inputs] | None,
) -> None:
    """Unless `samples` is None, the file's bytes are run before they replace an old file."""
    data_path = Path(f"{container.expanded(path)}.data")
    interface = Interface(method.source, _executable(method))
    for caveat in interface.caveats:  # first, so that no file is written if warnings are errors
        warnings.warn(f"{os.fspath(path)} {caveat}", JitvizWarning, stacklevel=3)
    graph, is_onnx = method.source.graph, method.source.is_onnx
    net = stored_once(unfolded(interface.net, graph) if is_onnx else interface.net)
    large = net.large_weights()
    inline = sum(array.nbytes for array in large.values()) <= MAX_INLINE_WEIGHTS
    model = net.model(interface.outputs, inline=inline)
    model.producer_name = "jitviz"
    for node in graph if is_onnx else ():
        for key, text in (node.imported or {}).get("metadata", ()):
            model.metadata_props.add(key=key, value=text)
    files: dict[container.FilePath, container.Part] = {}
    if not inline:
        files[data_path] = _external_data(data_path.name, model, large)
    content = model.SerializeToString()
    del model  # a session is about to hold the weights once more
    if samples is not None:
        beside, executable = {} if inline else large, _executable(method)
        if complaint := checking.complaint(content, beside, interface, executable, source, samples):
            warnings.warn(f"{os.fspath(path)} {complaint}", JitvizWarning, stacklevel=3)
    container.write_together({**files, path: content})


def _external_data(
    location: str, model: onnx.ModelProto, large: dict[str, np.ndarray]
) -> list[container.Bytes]:
    """Points the model's large weights into a file, and returns that file's content."""
    pieces: list[container.Bytes] = []
    offset = 0
    for tensor in model.graph.initializer:
        if tensor.name in large:
            padding, data = bytes(-offset % _PAGE), packed(large[tensor.name])
            pieces += [padding, data.data]
            offset += len(padding)
            del tensor.external_data[:]
            for key, entry in (("location", location), ("offset", offset), ("length", len(data))):
                tensor.external_data.add(key=key, value=str(entry))
            offset += len(data)
    return pieces
