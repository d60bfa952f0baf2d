"""ONNX models as traces."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jitviz import container
from jitviz.capture.recorder import MAX_NODES
from jitviz.dialects.onnx import draws
from jitviz.dialects.onnx.dialect import DIALECT
from jitviz.errors import FormatError
from jitviz.importers.imported import ProgramRunner
from jitviz.importers.onnx.describing import as_text, infer_types
from jitviz.importers.onnx.functions import inline_functions
from jitviz.importers.onnx.graphs import OnnxConverter
from jitviz.importers.onnx.probing import complete_types
from jitviz.importers.onnx.tensors import TensorReader
from jitviz.ir import Array, ArrayType, Graph, Kind, Stats, Value
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.onnx_calling import OnnxConvention
from jitviz.storage.arrays import blaming
from jitviz.traces.data import RunData
from jitviz.traces.trace import Trace

_MAX_BYTES = 2**31 - 1  # protobuf's own limit


def load(path: container.FilePath, *, weights: bool = True, sample: object = None) -> Trace:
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
    return _convert(model, name, TensorReader(Path(name).expanduser().parent, weights), sample)


def from_model(model: onnx.ModelProto, *, weights: bool = True, sample: object = None) -> Trace:
    own = onnx.ModelProto()
    own.CopyFrom(model)
    return _convert(own, model.graph.name or "the model", TensorReader(Path(), weights), sample)


def from_program(program: Any, *, weights: bool = True, sample: object = None) -> Trace:
    """From what `torch.onnx.export` returns."""
    return _convert(program.model_proto, "the model", TensorReader(Path(), weights), sample)


def _convert(model: onnx.ModelProto, name: str, tensors: TensorReader, sample: object) -> Trace:
    if len(model.graph.node) > MAX_NODES:
        raise FormatError(f"{name} is past the limit of {MAX_NODES:,} nodes")
    notices = []
    metadata = [(as_text(item.key), as_text(item.value)) for item in model.metadata_props]
    with blaming(name):
        if model.functions:
            inline_functions(model)
        tensors.set_aside(model.graph)
        try:
            model = infer_types(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            notices.append(f"shapes could not be inferred: {error}")
        complete_types(model)
        opsets = {item.domain: item.version for item in model.opset_import}
        graph = OnnxConverter(Path(name).stem, model.graph, opsets, tensors).build_main()
    if metadata and (first := next((node for node in graph if node.kind is Kind.OP), None)):
        first.imported["metadata"] = metadata  # where every release stores it, and none minds
    data = RunData(graph, notices=notices, convention=OnnxConvention)
    return _OnnxRunner(graph).trace(data, [node.id for node in graph if draws(graph, node)], sample)


class _OnnxRunner(ProgramRunner):
    def __init__(self, graph: Graph) -> None:
        self._ends = {*graph.outputs, *(node.outputs[0] for node in graph.inputs)}

    def _hold_weight(self, data: RunData, value: Value, array: Array) -> None:
        array.flags.writeable = False  # so it needs no fingerprint, which would slow loading
        data.value_store.originals[value] = array

    def _measure(self, values: Sequence[Value], arrays: Arrays, stats: dict[Value, Stats]) -> None:
        """The sample also shows the shapes that the file leaves open."""
        super()._measure(values, arrays, stats)
        for value in values:
            array = arrays[value]
            is_open = isinstance(array, np.ndarray) and array.shape != value.type.shape
            if is_open and value not in self._ends:
                seen = (value.type.library, str(array.dtype), array.shape, array.itemsize)
                value.type = ArrayType(*seen, dynamic=True)

    def _copies(self, data: RunData, arrays: Arrays) -> Arrays:
        inputs = (node.outputs[0] for node in data.graph.inputs)
        return {value: DIALECT.copy(arrays[value]) for value in inputs}
