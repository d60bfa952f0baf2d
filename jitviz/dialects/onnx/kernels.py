"""Running one ONNX node, as a model of its own."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime

from jitviz.dialects.base import Wrapper, plain
from jitviz.dialects.onnx.model import ModelBuilder, tensor_of, type_from
from jitviz.ir import Node, Value

_QUIET = 4  # failures arrive as exceptions, so only what is fatal need be logged
# Sessions of models up to this size are shared, since most of a network's nodes repeat.
_SHARED_MODEL_BYTES = 2**16


class Boxed(Wrapper):
    """A sequence, map, absent optional or array of text, which the interpreter takes as one."""

    __slots__ = ()

    def __init__(self, data: Any) -> None:
        self._data = data


def boxed(item: Any) -> Any:
    return item if isinstance(item, np.ndarray) and item.dtype.kind not in "OU" else Boxed(item)


class Kernel:
    """Its session is made at the first call, when the operands' dtypes are known."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._session: Any = None
        self._needs_shapes = node.op in _ops_defined_by_shapes()

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        operands = [plain(item) for item in args]
        session = self._session or _session_of(self._model(operands))
        is_for_these = self._needs_shapes or any(map(_cannot_be_fed, operands))
        self._session = None if is_for_these else session
        feed = {
            f"in{place}": np.asarray(item, order="C") if isinstance(item, np.ndarray) else item
            for place, item in enumerate(operands)
            if self._node.args[place] is not None and not _cannot_be_fed(item)
        }
        results = [boxed(item) for item in session.run(None, feed)]
        return results[0] if len(results) == 1 else results

    def _model(self, operands: list[Any]) -> bytes:
        builder = ModelBuilder()
        arguments = [
            value and _operand(builder.fresh_name(f"in{place}"), value, item)
            for place, (value, item) in enumerate(zip(self._node.args, operands, strict=True))
        ]
        for argument, item in zip(arguments, operands, strict=True):
            if self._needs_shapes and argument is not None and isinstance(item, np.ndarray):
                argument.shape = onnx_ir.Shape(item.shape)
        node = builder.node(self._node, arguments)
        node.name = None
        outputs = [value for value in node.outputs if value.name]
        for value in outputs:
            value.name = builder.fresh_name("out")
            value.type = value.shape = None
        given = [value for value in arguments if value is not None]
        body = onnx_ir.Graph(
            [value for value in given if value.const_value is None],
            outputs,
            nodes=[node],
            initializers=[value for value in given if value.const_value is not None],
            name="node",
        )
        return onnx_ir.to_proto(builder.model(body)).SerializeToString()


@cache
def _ops_defined_by_shapes() -> set[str]:
    """Where it has no kernel for one of these, ONNX Runtime writes it out for its operands."""
    schemas: Any = onnx.defs.get_all_schemas()
    return {f"onnx.{item.name}" for item in schemas if item.has_context_dependent_function}


def _cannot_be_fed(item: Any) -> bool:
    """Python cannot feed bfloat16, int4 and their kin, so such an operand is part of the model."""
    return isinstance(item, np.ndarray) and item.dtype.type.__module__.startswith("ml_dtypes")


def _operand(name: str, value: Value, item: Any) -> onnx_ir.Value:
    kind = type_from(value.type.dtype) or type_from(_dtype_of(item))
    constant = tensor_of(item, name) if _cannot_be_fed(item) else None
    return onnx_ir.Value(name=name, type=kind, const_value=constant)


def _dtype_of(item: Any) -> str:
    if isinstance(item, list) and item:
        return f"sequence({_dtype_of(item[0])})"
    if not isinstance(item, np.ndarray):
        return "?"
    return "string" if item.dtype.kind in "OU" else str(item.dtype)


def _session_of(model: bytes) -> Any:
    return (_shared_session if len(model) <= _SHARED_MODEL_BYTES else _new_session)(model)


def _new_session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Hundreds of these live at once, so none gets threads or a pool of memory of its own.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = _QUIET
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


_shared_session = lru_cache(maxsize=512)(_new_session)
