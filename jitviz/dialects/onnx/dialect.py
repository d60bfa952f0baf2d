"""The ONNX dialect. Its arrays are NumPy's, and ONNX Runtime evaluates its ops one at a time.

An `onnx.*` node has its inputs as `args`, with None for one that is left out, and its attributes
as `kwargs`. The rest is in `node.imported`, a dict of:

- `opset`: the version of its domain;
- `outputs`: their names, with "" for one that is left out;
- `inputs`: how many of `args` are inputs. The others are what its subgraphs read from outside;
- `graphs`: for each subgraph, its attribute's name and the positions in `args` of what it reads
  from outside, which are its last inputs;
- `raw`: serialised attributes that no literal describes, such as an empty list.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime

from jitviz.dialects.base import Wrapper, plain
from jitviz.dialects.numpy.dialect import NumpyDialect
from jitviz.dialects.onnx.attention import attention_weights
from jitviz.dialects.onnx.model import ModelBuilder, tensor_of, type_from
from jitviz.ir import Array, ArrayType, Node, Stats, Value

_QUIET = 4  # failures arrive as exceptions, so only what is fatal need be logged
# Sessions of models up to this size are shared, since most of a network's nodes repeat.
_SHARED_MODEL_BYTES = 2**16


class Boxed(Wrapper):
    """A sequence, map, absent optional or array of text, which the interpreter takes as one."""

    __slots__ = ()

    def __init__(self, data: Any) -> None:
        self._data = data


class Kernel:
    """One node as a model. Its session is made at the first call, when the dtypes are known."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._session: Any = None
        self._needs_shapes = node.op in _ops_defined_by_shapes()

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        operands = [plain(item) for item in args]
        if (session := self._session) is None:
            model = self._model(operands)
            session = (_new_session if len(model) > _SHARED_MODEL_BYTES else _shared_session)(model)
        is_for_these = self._needs_shapes or any(map(_cannot_be_fed, operands))
        self._session = None if is_for_these else session
        feed = {
            f"in{place}": np.asarray(item, order="C") if isinstance(item, np.ndarray) else item
            for place, item in enumerate(operands)
            if self._node.args[place] is not None and not _cannot_be_fed(item)
        }
        results = [
            item if isinstance(item, np.ndarray) and item.dtype.kind not in "OU" else Boxed(item)
            for item in session.run(None, feed)
        ]
        return results[0] if len(results) == 1 else results

    def _model(self, operands: list[Any]) -> bytes:
        builder = ModelBuilder()
        arguments = [
            value and self._operand(builder.fresh_name(f"in{place}"), value, item)
            for place, (value, item) in enumerate(zip(self._node.args, operands, strict=True))
        ]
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

    def _operand(self, name: str, value: Value, item: Any) -> onnx_ir.Value:
        kind = type_from(value.type.dtype) or type_from(_dtype_of(item))
        is_shaped = self._needs_shapes and isinstance(item, np.ndarray)
        shape = onnx_ir.Shape(item.shape) if is_shaped else None
        constant = tensor_of(item, name) if _cannot_be_fed(item) else None
        return onnx_ir.Value(name=name, type=kind, shape=shape, const_value=constant)


@cache
def _ops_defined_by_shapes() -> set[str]:
    """Where it has no kernel for one of these, ONNX Runtime writes it out for its operands."""
    schemas: Any = onnx.defs.get_all_schemas()
    return {f"onnx.{item.name}" for item in schemas if item.has_context_dependent_function}


def _cannot_be_fed(item: Any) -> bool:
    """Python cannot feed bfloat16, int4 and their kin, so such an operand is part of the model."""
    return isinstance(item, np.ndarray) and item.dtype.type.__module__.startswith("ml_dtypes")


def _dtype_of(item: Any) -> str:
    if isinstance(item, list) and item:
        return f"sequence({_dtype_of(item[0])})"
    if not isinstance(item, np.ndarray):
        return "?"
    return "string" if item.dtype.kind in "OU" else str(item.dtype)


def _new_session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Hundreds of these live at once, so none gets threads or a pool of memory of its own.
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = _QUIET
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


_shared_session = lru_cache(maxsize=512)(_new_session)


class OnnxDialect(NumpyDialect):
    name = "onnx"

    def function(self, node: Node) -> Callable[..., Any]:
        return Kernel(node)

    def attention(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array:
        return attention_weights(Kernel(node), args, kwargs)

    def has_type(self, array: Array, expected: ArrayType) -> bool:
        return True  # a model's types are declared, and no step was chosen by them

    def copy_together(self, arrays: Sequence[Array]) -> list[Array]:
        if isinstance(arrays[0], Boxed):
            return [Boxed(copy.deepcopy(item._data)) for item in arrays]
        return super().copy_together(arrays)

    def stats(self, array: Array) -> Stats | Callable[[], Stats] | None:
        if not isinstance(array, Boxed):
            return super().stats(array)
        # A loop that appends to a sequence must not hide its NaN there.
        items = array._data if isinstance(array._data, list) else ()
        found = [self.stats(item) for item in items if isinstance(item, np.ndarray)]
        measured = [item for item in found if isinstance(item, Stats)]
        return reduce(Stats.merged, measured) if measured else None

    def take(self, array: Array, index: int, axis: int) -> Array:
        row = super().take(plain(array), index, axis)
        return Boxed(row) if isinstance(array, Boxed) else row

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        data = np.stack([plain(array) for array in arrays], axis)
        return Boxed(data) if data.dtype.kind in "OU" else data


DIALECT = OnnxDialect()
