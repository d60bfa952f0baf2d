"""PyTorch graphs to ONNX, by exporting a module that interprets them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import onnx_ir
import torch

from jitviz.dialects import arrays_in, op_info
from jitviz.dialects.torch.dialect import DIALECT
from jitviz.dialects.torch.formulas import on_symbols
from jitviz.dialects.torch.ops import facts_of, overload_named
from jitviz.errors import VersionError
from jitviz.ir import CONSTANT, Array, Form, Graph, GraphBuilder, Kind, Node, Value, map_leaves
from jitviz.ir.passes import used_values
from jitviz.lite.sizes import Sizes
from jitviz.lowering.core.backend import Untranslatable
from jitviz.lowering.core.program import is_portable, numpy_dtype
from jitviz.lowering.ort.from_torch.aten.fused import Padded
from jitviz.lowering.ort.from_torch.aten.indexing import strided_view
from jitviz.lowering.ort.from_torch.aten.rules import apply_rule
from jitviz.lowering.ort.from_torch.exporter import to_onnx
from jitviz.lowering.ort.from_torch.sizes import ExportedSizes
from jitviz.lowering.ort.quiet import quietly
from jitviz.lowering.ort.translation import Translation
from jitviz.runtime.exported_ops import SIZE, named_sizes
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Interpreter, Step

_LONGEST_REASON = 200


def translate(graph: Graph, example: Sizes | None = None) -> Translation:
    try:
        return _export(graph, ExportedSizes(example or {}))
    except VersionError:
        raise
    except Exception as error:
        raise Untranslatable(_faults(graph, example or {}, error)) from error


class _Marks(list[tuple[Node, Value | None]]):
    """Older releases of export refuse a module whose plain lists change as it runs."""


class _Interpreting(torch.nn.Module):
    """Takes the inputs and constants. Returns the outputs, then each op's values."""

    def __init__(self, graph: Graph, sizes: ExportedSizes) -> None:
        super().__init__()
        self._sizes = sizes
        every_value = [value for node in graph.nodes for value in node.outputs]
        ops = [node for node in graph.nodes if node.kind is Kind.OP]
        self._interpreter = Interpreter(graph, every_value, ops, nested=True)
        self.leaves = [*graph.inputs, *(node for node in graph.nodes if node.op == CONSTANT)]
        self.marks = _Marks()
        self._written = self._interpreter.written
        self._graph = graph
        self._used = used_values(graph)
        self._empty = _always_empty(graph)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arrays: Arrays = {}
        self._sizes.enter([node.outputs[0] for node in self.leaves], tensors)
        for node, tensor in zip(self.leaves, tensors, strict=True):
            value = node.outputs[0]
            arrays[value] = tensor.clone() if value in self._written else tensor
        marks: list[tuple[Node, Value | None]] = []
        seen = []
        for node in self._interpreter.start(arrays, Hooks(around=self._evaluate)):
            made = [(value, value) for value in node.outputs if value in self._used]
            for mark, value in [*made, *((None, value.buffer) for value in node.writes)]:
                if isinstance(arrays[value], Padded):
                    marks.append((node, None))
                    seen.append(arrays[value].data)
                elif node.op == SIZE:  # its kernels go to the first op that reads it
                    continue
                elif not arrays[value].is_complex():  # ONNX has it as pairs of floats
                    marks.append((node, mark))
                    changes = value.buffer in self._written
                    seen.append(arrays[value].clone() if changes else arrays[value])
            self._sizes.note_guards(node)
        self.marks[:] = marks
        return (*(_as_tensor(value, arrays[value]) for value in self._graph.outputs), *seen)

    def _evaluate(self, step: Step, arrays: Arrays, _: Evaluate) -> None:
        """The exporter's tensors are symbolic, so no result can be checked as in a replay."""
        node = step.node
        given = (step.args, dict(step.kwargs))
        args, kwargs = map_leaves(given, lambda x: arrays[x] if type(x) is Value else _portable(x))
        if node.op == SIZE:
            named = named_sizes(args, kwargs["axes"])
            arrays[node.outputs[0]] = on_symbols(kwargs["formula"], named)
            return
        if node.op == "aten.as_strided.default":
            buffer = node.operands[0].buffer
            layout = self._graph.layouts.get(buffer.node)
            start = layout.storage_offset if layout else 0
            result = strided_view(arrays[buffer], start, *args, **kwargs)
        else:
            result = self._call(step, args, kwargs)
        if isinstance(result, Padded):
            arrays[node.outputs[0]] = result
            return
        results = arrays_in(result)
        if len(results) < len(node.outputs):
            results += [arrays[value] for value in node.writes]
        for value, tensor in zip(node.outputs, results, strict=False):
            arrays[value] = tensor
            for length, traced in zip(tensor.shape, value.type.shape or (), strict=False):
                # It depends on the data, and a guard checks it.
                if not isinstance(length, int) and isinstance(traced, int):
                    torch._check(length == traced)

    def _call(self, step: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        node = step.node
        if not node.writes and any(value.base in self._written for value in node.outputs):
            return step.function(*args, **kwargs)  # a rule's result would be no view
        if node.id in self._empty:
            kinds: list[Any] = [value.type for value in node.outputs]
            return [torch.zeros(k.shape, dtype=_portable(getattr(torch, k.dtype))) for k in kinds]
        if op_info(node.op).copying:
            return torch.reshape(*args)  # a rule may have given its operand other strides
        used = [value.index + 1 for value in node.outputs if value in self._used]
        result = apply_rule(node.op, max(used, default=0), args, kwargs)
        return step.function(*args, **kwargs) if result is NotImplemented else result


def _always_empty(graph: Graph) -> set[int]:
    """The ops whose results have no elements for any data. Many kernels fail on those."""
    found, varying = set(), set[int]()
    for node in graph.nodes:
        overload = overload_named(node.op)
        if varying.intersection(node.inputs) or (overload and facts_of(overload).dynamic):
            varying.add(node.id)
        elif node.outputs and not node.writes:
            sizes = (value.type.shape if is_portable(value) else () for value in node.outputs)
            if all(shape and 0 in shape and str not in map(type, shape) for shape in sizes):
                found.add(node.id)
    return found


def _as_tensor(value: Value, item: Any) -> torch.Tensor:
    """A result may be a size."""
    if isinstance(item, torch.Tensor):
        return item
    return torch.scalar_tensor(item, dtype=getattr(torch, numpy_dtype(value)))


def _portable(literal: object) -> Any:
    if isinstance(literal, torch.device):
        return torch.device("cpu")
    return torch.float32 if literal is torch.bfloat16 else literal


def _example(graph: Graph, node: Node, sizes: ExportedSizes) -> torch.Tensor:
    """Export reads no data, so the weights stay out of it."""
    kind: Any = node.outputs[0].type
    if kind.form is Form.IRREGULAR:
        raise TypeError("ONNX has no sparse, nested or quantised tensors")
    dtype = _portable(getattr(torch, kind.dtype))
    layout = DIALECT.layout(graph.arrays[node.id]) if node.id in graph.arrays else None
    layout = layout or graph.layouts.get(node.id)
    if layout and kind.library == "torch":
        return torch.empty_strided(kind.shape, layout.strides, dtype=dtype)
    return torch.empty(sizes.shape_of(node.outputs[0]), dtype=dtype)


def _on_cpu() -> AbstractContextManager[object]:
    """Export is for the CPU, whichever device the user has made the default."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _export(graph: Graph, sizes: ExportedSizes) -> Translation:
    module = _Interpreting(graph, sizes).eval()
    marks = module.marks  # export puts a module's attributes back as they were
    with _on_cpu():
        examples = tuple(_example(graph, node, sizes) for node in module.leaves)
    axes = [sizes.axes_of(node.outputs[0]) for node in module.leaves]
    loggers = ("torch", "torch.onnx", "torch.export", "onnxscript", "onnx_ir")
    with quietly(*loggers), DIALECT.running(), sizes.settings(), _on_cpu():
        model = to_onnx(module, examples, axes)
    for node, value in zip(module.leaves, list(model.graph.inputs), strict=True):
        if node.op == CONSTANT:
            value.const_value = onnx_ir.tensor(_data(graph.arrays[node.id]), name=value.name)
            model.graph.inputs.remove(value)
            model.graph.register_initializer(value)
    seen = [(mark, model.graph.outputs.pop()) for mark in reversed(marks)][::-1]
    values = {value: made for (_, value), made in seen if value}
    effects = [(node.id, made) for (node, value), made in seen if not value]
    return Translation(model, values, effects, assumptions=sizes.assumptions(graph.nodes[-1]))


def _data(array: Array) -> np.ndarray:
    if not isinstance(array, torch.Tensor):
        return np.asarray(array, order="C")
    dense = array.resolve_conj().contiguous()
    return DIALECT.to_numpy(torch.view_as_real(dense) if dense.is_complex() else dense)


def _faults(graph: Graph, example: Sizes, error: Exception) -> list[tuple[Node, str]]:
    """The exporter stops at its first failure, so bisect over one op of each kind."""
    kinds: dict[tuple[object, ...], list[Node]] = {}
    used = used_values(graph)
    for node in graph.nodes:
        if node.kind is Kind.OP and node.op != SIZE:
            types = tuple(map(_kind_of, node.operands))
            wanted = tuple(value in used for value in node.outputs)
            words = tuple(item for item in node.args if isinstance(item, str | bool))
            kinds.setdefault((node.op, types, words, wanted), []).append(node)
    faults = []
    pending = [list(kinds.values())]
    while pending:
        group = pending.pop()
        try:
            _export(_side_by_side(graph, [alike[0] for alike in group]), ExportedSizes(example))
        except Exception as failure:
            if len(group) > 1:
                pending += [group[: len(group) // 2], group[len(group) // 2 :]]
            else:
                faults += [(node, _reason(failure)) for node in group[0]]
    return faults or [(graph.nodes[-1], f"the ops up to here fail together: {_reason(error)}")]


def _kind_of(value: Value) -> tuple[object, ...]:
    shape = value.type.shape or ()
    return value.type.dtype, value.type.form, not shape, 0 in shape


def _side_by_side(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """A graph in which each of these ops reads inputs of its own."""
    used = used_values(graph)
    builder, outputs = GraphBuilder(graph), []
    for node in nodes:
        builder.values.clear()
        numbers = [graph.nodes[v.node] for v in node.operands if graph.nodes[v.node].op == SIZE]
        for reader in [*dict.fromkeys(numbers), node]:
            for value in reader.operands:
                if value not in builder.values:
                    builder.as_input(value)
            if reader is not node:
                builder.copy(reader)
        builder.copy(node)
        outputs += [builder.values[value] for value in node.outputs if value in used or node.writes]
    return builder.finish(outputs)


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    if "No ONNX function" in line:
        return "PyTorch's exporter has no ONNX form for it"
    return f"PyTorch cannot export it ({line[:_LONGEST_REASON]})"
