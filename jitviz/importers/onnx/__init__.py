"""ONNX models as traces."""

import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from jitviz import container
from jitviz.capture.recorder import MAX_NODES
from jitviz.errors import FormatError
from jitviz.importers.onnx.functions import inline_functions
from jitviz.importers.onnx.graphs import GraphBuilder
from jitviz.importers.onnx.shapes import infer_types
from jitviz.importers.onnx.tensors import Tensors
from jitviz.importers.onnx.trace import OnnxTrace
from jitviz.storage.arrays import blaming

_MAX_BYTES = 2**31 - 1  # protobuf's own limit


def load(path: container.FilePath, *, weights: bool = True, sample: Any = None) -> OnnxTrace:
    name = os.fspath(path)
    with container.reading(path) as file:
        if os.fstat(file.fileno()).st_size > _MAX_BYTES:
            raise FormatError(f"{name} is past 2 GiB, which no ONNX model can be")
        try:
            model = onnx.ModelProto.FromString(file.read())
        except DecodeError as error:
            raise FormatError(f"{name} is a truncated or damaged ONNX model") from error
        except MemoryError as error:
            raise container.too_large_for_memory(name) from error
    if not model.HasField("graph") or not model.opset_import:
        missing = "opset" if model.HasField("graph") else "graph"
        raise FormatError(f"{name} is a truncated ONNX model, or none at all: it has no {missing}")
    return _convert(model, name, Tensors(Path(name).expanduser().parent, weights), sample)


def from_model(model: onnx.ModelProto, *, weights: bool = True, sample: Any = None) -> OnnxTrace:
    own = onnx.ModelProto()
    own.CopyFrom(model)
    return _convert(own, model.graph.name or "the model", Tensors(Path(), weights), sample)


def from_program(program: Any, *, weights: bool = True, sample: Any = None) -> OnnxTrace:
    """From what `torch.onnx.export` returns."""
    return _convert(program.model_proto, "the model", Tensors(Path(), weights), sample)


def _convert(model: onnx.ModelProto, name: str, tensors: Tensors, sample: Any) -> OnnxTrace:
    if len(model.graph.node) > MAX_NODES:
        raise FormatError(f"{name} is past the limit of {MAX_NODES:,} nodes")
    notices = []
    with blaming(name):
        if model.functions:
            inline_functions(model)
        tensors.set_aside(model.graph)
        try:
            model = infer_types(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            notices.append(f"shapes could not be inferred: {error}")
        opsets = {item.domain: item.version for item in model.opset_import}
        graph = GraphBuilder(model.graph, opsets, tensors).build_main(Path(name).stem)
    trace = OnnxTrace(graph)
    trace.notices.extend(notices)
    if sample is not None:
        trace._observe(sample)
    return trace
