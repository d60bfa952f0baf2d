"""An ONNX value's type, and an ONNX node's place in the program that it was exported from."""

import ast
import json
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, repeat

import onnx
from onnx import shape_inference, version_converter

from jitviz.importers.onnx.functions import CALLS
from jitviz.importers.provenance import ScopeLevel, levels_of_modules
from jitviz.ir import ArrayType, Form, ScopeKind
from jitviz.ir.node import Dimension
from jitviz.lite.values import SMALL_TYPES

STACK_TRACE = "pkg.torch.onnx.stack_trace"
_MODULE_PATHS = "pkg.torch.onnx.name_scopes"
_MODULE_CLASSES = "pkg.torch.onnx.class_hierarchy"
# Before it, a Reshape to a computed shape gives an unknown rank, and so does all that follows.
_FIRST_OPSET_WITH_RANKS = 15


def as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8, such as a path written on Windows."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def infer_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the types of its values, as far as ONNX can tell them without a run."""
    inferred = shape_inference.infer_shapes(model, data_prop=True)
    unranked = {item.name: item for item in inferred.graph.value_info if not _has_rank(item)}
    opset = next((item.version for item in model.opset_import if not item.domain), None)
    if unranked and opset and opset < _FIRST_OPSET_WITH_RANKS:
        # The converter lacks some ops. Only its types are taken, so the model stays the user's.
        with suppress(RuntimeError, version_converter.ConvertError, shape_inference.InferenceError):
            newer = version_converter.convert_version(model, _FIRST_OPSET_WITH_RANKS)
            for item in shape_inference.infer_shapes(newer, data_prop=True).graph.value_info:
                if item.name in unranked and _has_rank(item):
                    unranked[item.name].type.CopyFrom(item.type)
    return inferred


def _has_rank(item: onnx.ValueInfoProto) -> bool:
    return item.type.tensor_type.HasField("shape")


@lru_cache
def element_type(number: int) -> tuple[str, int]:
    """The name and size of a dtype."""
    if number in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
        return "string" if number else "?", 0
    dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
    return str(dtype), dtype.itemsize


def array_type(proto: onnx.TypeProto | None, library: str) -> ArrayType:
    kind = None if proto is None else proto.WhichOneof("value")
    if proto is None or kind is None:
        return ArrayType(library, "?", None)
    if kind != "tensor_type":
        is_collection = kind in ("sequence_type", "optional_type")
        inner = getattr(proto, kind).elem_type if is_collection else proto.map_type.value_type
        key = "" if is_collection else f"{element_type(proto.map_type.key_type)[0]}, "
        name = f"{kind.removesuffix('_type')}({key}{array_type(inner, library).dtype})"
        return ArrayType("onnx", name, None, form=Form.IRREGULAR)
    tensor = proto.tensor_type
    dtype, itemsize = element_type(tensor.elem_type)
    shape = tuple(map(_length, tensor.shape.dim)) if tensor.HasField("shape") else None
    is_numpys = dtype != "string" and tensor.elem_type not in SMALL_TYPES and "complex" not in dtype
    return ArrayType(library if is_numpys else "onnx", dtype, shape, itemsize)


def _length(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return as_text(dimension.dim_param) or None


def levels_of(name: str, metadata: dict[str, str]) -> tuple[ScopeLevel, ...] | None:
    """None if the node does not say where it is from."""
    calls = tuple(
        ScopeLevel(call, function, number, ScopeKind.FUNCTION)
        for call, function, number in (json.loads(metadata[CALLS]) if CALLS in metadata else ())
    )
    if _MODULE_PATHS in metadata:
        paths = _texts(metadata[_MODULE_PATHS])[:-1]  # both lists end with the op itself
        classes = _texts(metadata.get(_MODULE_CLASSES, "[]")) + [""] * len(paths)
        return (*levels_of_modules(zip(paths, classes, repeat(None))), *calls)
    return calls or (tuple(_folders(name.rpartition("/")[0])) if "/" in name else None)


def _texts(literal: str) -> list[str]:
    try:
        return list(map(str, ast.literal_eval(literal)))
    except (ValueError, SyntaxError, TypeError):
        return []


def _folders(path: str) -> list[ScopeLevel]:
    """`/layer1/layer1.0/conv1` is `layer1.0.conv1`: PyTorch repeats a container's name."""
    pairs = pairwise(["", *filter(None, path.split("/"))])
    return [ScopeLevel(part.removeprefix(outer + ".") if outer else part) for outer, part in pairs]
