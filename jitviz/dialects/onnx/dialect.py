"""The ONNX dialect. Its arrays are NumPy's, and ONNX Runtime evaluates its ops one at a time.

An `onnx.*` node has its inputs as `args`, with None for one that is left out, and its attributes
as `kwargs`. The rest is in `node.imported`, a dict of:

- `opset`: the version of its domain;
- `outputs`: their names, with "" for one that is left out;
- `inputs`: how many of `args` are inputs. The others are what its subgraphs read from outside;
- `graphs`: for each subgraph, its attribute's name and the positions in `args` of what it reads
  from outside, which are its last inputs;
- `raw`: serialised attributes that no literal describes, such as an empty list;
- `metadata`: only on a model's first op, the pairs of the model's `metadata_props`;
- `is_widened`: only on a variant that computes in float32 what it declares in float16.
"""

import copy
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime

from jitviz.dialects.base import Wrapper, plain
from jitviz.dialects.facts import OpInfo
from jitviz.dialects.numpy.dialect import NumpyDialect
from jitviz.dialects.onnx import draws, may_draw
from jitviz.dialects.onnx.attention import attention_weights
from jitviz.dialects.onnx.model import ModelBuilder, type_from, type_proto
from jitviz.ir import Array, ArrayType, Graph, Node, Stats, Value
from jitviz.ir.builder import variant_of
from jitviz.lite import values
from jitviz.lite.engine import session_options

_SEEDS = 2**24  # a seed is a float32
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
        self._draws = _may_draw(node)
        # Each session would start from the process's one seed, and so all would draw alike.
        self._node = OnnxDialect.seeded(node, secrets.randbelow(_SEEDS)) if self._draws else node
        self._needs_shapes = node.op in _ops_defined_by_shapes()
        self._half = "float32" if node.imported.get("is_widened") else "float16"
        self._halves = [at for at, v in enumerate(node.args) if v and v.type.dtype == "float16"]
        self._session: _Session | None = None
        self._shapes: object = None

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        operands = [plain(item) for item in args]
        for place in self._halves:  # each may come from an op that was widened, or was not
            with np.errstate(over="ignore"):
                operands[place] = np.asarray(operands[place], self._half)
        shapes = self._needs_shapes and [getattr(item, "shape", None) for item in operands]
        if (session := self._session) is None or shapes != self._shapes:
            model = self._model(operands)
            is_own = self._draws or len(model) > _SHARED_MODEL_BYTES
            session = (_Session if is_own else _shared_session)(model)
            self._session, self._shapes = session, shapes
        feed = {
            f"in{place}": values.contiguous(item)
            for place, item in enumerate(operands)
            if self._node.args[place] is not None
        }
        results = [
            item if isinstance(item, np.ndarray) and item.dtype.kind not in "OU" else Boxed(item)
            for item in session.run(feed)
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
        inputs = [value for value in arguments if value is not None]
        model = onnx_ir.to_proto(
            builder.model(onnx_ir.Graph(inputs, outputs, nodes=[node], name="node"))
        )
        for entry, operand in zip(model.graph.input, self._node.operands, strict=True):
            if "map(" in operand.type.dtype:
                entry.type.CopyFrom(type_proto(operand.type.dtype))
        return model.SerializeToString()

    def _operand(self, name: str, value: Value, item: Any) -> onnx_ir.Value:
        declared = self._half if value.type.dtype == "float16" else value.type.dtype
        kind = type_from(declared) or type_from(_dtype_of(item))
        is_shaped = self._needs_shapes and isinstance(item, np.ndarray)
        return onnx_ir.Value(
            name=name, type=kind, shape=onnx_ir.Shape(item.shape) if is_shaped else None
        )


def _may_draw(node: Node) -> bool:
    inner = (_may_draw(item) for body in node.subgraphs for item in body)
    return may_draw(node.op.removeprefix("onnx."), node.args) or any(inner)


@cache
def _ops_defined_by_shapes() -> set[str]:
    """Where it has no kernel for one of these, ONNX Runtime writes it out for its operands."""
    schemas: Any = onnx.defs.get_all_schemas()
    return {f"onnx.{item.name}" for item in schemas if item.has_context_dependent_function}


def _dtype_of(item: Any) -> str:
    if isinstance(item, list) and item:
        return f"sequence({_dtype_of(item[0])})"
    if not isinstance(item, np.ndarray):
        return "?"
    return "string" if item.dtype.kind in "OU" else str(item.dtype)


def bare_session(model: bytes) -> Any:
    """One that runs the model just as it is written."""
    options = session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Hundreds of these live at once, so none gets threads or a pool of memory of its own.
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class _Session:
    def __init__(self, model: bytes) -> None:
        self._session = bare_session(model)
        self._names = [item.name for item in self._session.get_outputs()]
        self._small = values.small_outputs(self._session)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        return values.run(self._session, self._names, feed, self._small)


_shared_session = lru_cache(maxsize=512)(_Session)


class OnnxDialect(NumpyDialect):
    name = "onnx"
    is_native = True

    def function(self, node: Node) -> Callable[..., Any]:
        return Kernel(node)

    def draws(self, graph: Graph, node: Node, info: OpInfo) -> bool:
        return draws(graph, node)

    @staticmethod
    def seeded(node: Node, seed: int) -> Node:
        if not may_draw(node.op.removeprefix("onnx."), node.args):
            return node
        number = seed if node.op == "onnx.Dropout" else float(seed)
        return variant_of(node, kwargs={"seed": number, **node.kwargs})

    def widened(self, node: Node) -> Node:
        dtypes = {value.type.dtype for value in (*node.operands, *node.outputs)}
        # These tie a tensor's type to that of a container, to its bits, or to an attribute.
        is_tied = any("(float16" in dtype for dtype in dtypes) or node.op == "onnx.BitCast"
        if "float16" not in dtypes or is_tied or "output_dtype" in node.kwargs:
            return node
        is_cast = node.op == "onnx.Cast" and node.kwargs["to"] == onnx.TensorProto.FLOAT16
        kwargs = {**node.kwargs, "to": onnx.TensorProto.FLOAT} if is_cast else node.kwargs
        return variant_of(node, kwargs=kwargs, imported={**node.imported, "is_widened": True})

    def to_numpy(self, array: Array) -> np.ndarray:
        """The arrays of a sequence are stacked, or joined end to end if their shapes differ."""
        data = plain(array)
        return values.joined(data) if isinstance(data, list) and data else np.asarray(data)

    def from_numpy(self, data: Any, kind: ArrayType) -> Array:
        """`data` may be any value as ONNX Runtime gives it."""
        if values.is_container(kind.dtype) or not isinstance(data, np.ndarray | np.generic):
            return Boxed(data)
        if data.dtype.kind in "OU":
            return Boxed(np.asarray(data, object))
        if kind.dtype in values.SMALL_TYPES.values():
            return data.astype(kind.dtype, copy=False)
        return super().from_numpy(np.asarray(data), kind)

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
