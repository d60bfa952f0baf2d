"""An ONNX value's type, and an ONNX node's place in the program that it was exported from."""

import ast
import json
from functools import lru_cache
from typing import Any

import onnx

from jitviz.importers.onnx.functions import CALLS
from jitviz.importers.provenance import Level, levels_of_modules
from jitviz.ir import ArrayType, Form, ScopeKind
from jitviz.ir.node import Dimension

STACK_TRACE = "pkg.torch.onnx.stack_trace"
_MODULE_PATHS = "pkg.torch.onnx.name_scopes"
_MODULE_CLASSES = "pkg.torch.onnx.class_hierarchy"


def as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8, such as a path written on Windows."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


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
        return ArrayType(library, _container_name(proto), None, form=Form.IRREGULAR)
    tensor = proto.tensor_type
    dtype, itemsize = element_type(tensor.elem_type)
    shape = tuple(map(_length, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ArrayType(library, dtype, shape, itemsize)


def _container_name(proto: onnx.TypeProto) -> str:
    kind = str(proto.WhichOneof("value")).removesuffix("_type")
    if kind in ("sequence", "optional"):
        inner = getattr(proto, f"{kind}_type").elem_type
    else:
        inner = proto.map_type.value_type
    return f"{kind}({array_type(inner, 'onnx').dtype})"


def _length(dimension: Any) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return as_text(dimension.dim_param) or None


def levels_of(name: str, metadata: dict[str, str]) -> tuple[Level, ...] | None:
    """None if the node does not say where it is from."""
    calls = tuple(
        Level(call, function, number, ScopeKind.FUNCTION)
        for call, function, number in (json.loads(metadata[CALLS]) if CALLS in metadata else ())
    )
    if _MODULE_PATHS in metadata:
        return (*_modules(metadata[_MODULE_PATHS], metadata.get(_MODULE_CLASSES, "[]")), *calls)
    return calls or (tuple(_folders(name.rpartition("/")[0])) if "/" in name else None)


def _modules(paths: str, classes: str) -> list[Level]:
    """Both lists end with the op itself."""
    own_paths, own_classes = _texts(paths)[:-1], _texts(classes)
    own_classes += [""] * len(own_paths)
    return levels_of_modules((*pair, None) for pair in zip(own_paths, own_classes, strict=False))


def _texts(literal: str) -> list[str]:
    try:
        return list(map(str, ast.literal_eval(literal)))
    except (ValueError, SyntaxError, TypeError):
        return []


def _folders(path: str) -> list[Level]:
    """`/layer1/layer1.0/conv1` is `layer1.0.conv1`: PyTorch repeats a container's name."""
    parts = [part for part in path.split("/") if part]
    pairs = zip(["", *parts], parts, strict=False)
    return [Level(part.removeprefix(outer + ".") if outer else part) for outer, part in pairs]
