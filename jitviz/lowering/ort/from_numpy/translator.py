"""From a recorded NumPy graph, through one without writes and in few ops, to an ONNX model."""

from typing import Any

import numpy as np
import onnx_ir as ir

from jitviz.dialects import arrays_in
from jitviz.dialects.numpy.effects import DYNAMIC
from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import Graph, Kind, Node, Value
from jitviz.lowering.core.backend import Untranslatable
from jitviz.lowering.ort.from_numpy.arithmetic import ELEMENTWISE
from jitviz.lowering.ort.from_numpy.complex_numbers import Complex, ComplexRules, parts_of
from jitviz.lowering.ort.from_numpy.emitter import RULES, Emitter, Shape, Tensor, known, tensors_in
from jitviz.lowering.ort.from_numpy.formulas import LOWERING_EXPANSIONS
from jitviz.lowering.ort.from_numpy.indexing import gather_moved, nonzero, with_masks
from jitviz.lowering.ort.from_numpy.reductions import REDUCTIONS
from jitviz.lowering.ort.translation import Translation
from jitviz.transforms import FunctionalGraph, expand, remove_writes
from jitviz.transforms.expansions.symbolic import NO_VALUE
from jitviz.transforms.functional import arguments_of, dtype_of, function_of, shape_of
from jitviz.transforms.moves import MOVING

_IR_VERSION = 10
_NOT_AT_THE_EDGE = "a lowered model cannot take or give complex numbers: pass their two parts"
_OF_UNKNOWN_LENGTH = "the length of its operand depends on the data"
_INDEXING = ("numpy.getitem", "pure.setitem", "pure.add.at")
_FINDING = ("numpy.where", "numpy.nonzero", "numpy.flatnonzero")
_LIKE = tuple(f"numpy.{name}_like" for name in ("zeros", "ones", "empty"))
_SHAPING = ("numpy.reshape", "numpy.broadcast_to", *_LIKE)
# With the ufuncs, these have expansions that hold for any lengths.
_ANY_LENGTHS = ("pow", "copy", "ndarray.copy", "clip", "ndarray.clip", "any", "all")


def translate(graph: Graph) -> Translation:
    """Raises `Untranslatable`, with every node that stands in the way."""
    functional = remove_writes(graph)
    varying = _of_varying_length(functional.graph)

    def skips(node: Node) -> bool:
        name = node.op.removeprefix("numpy.")
        holds = name in _ANY_LENGTHS or isinstance(function_named(node.op), np.ufunc)
        if name in ("var", "std"):  # `ddof` would need the length
            holds = len(node.args) <= 2 and node.kwargs.keys() <= {"axis", "keepdims"}
        return not holds and not varying.isdisjoint((*node.operands, *node.outputs))

    expanded = expand(functional, LOWERING_EXPANSIONS, skips)
    return _Translator(graph, expanded).run()


def _of_varying_length(graph: Graph) -> set[Value]:
    """The values whose shapes can change with the inputs.

    The recorder marks `x[mask]` as dynamic for any mask. Here a constant mask gives a fixed shape.
    """
    from_inputs: set[Value] = set()
    varying: set[Value] = set()
    for node in graph.nodes:
        operands = node.operands
        if node.kind is Kind.INPUT or not from_inputs.isdisjoint(operands):
            from_inputs.update(node.outputs)
            sizing = operands if node.op in DYNAMIC or len(node.args) == 1 else operands[1:]
            steered = not from_inputs.isdisjoint(sizing)
            fresh = node.op in DYNAMIC or not any(value.type.dynamic for value in operands)
            begins = steered and (fresh or node.op == "numpy.getitem")
            if begins or not varying.isdisjoint(operands):
                varying.update(value for value in node.outputs if value.type.dynamic)
    return varying


class _Translator:
    def __init__(self, source: Graph, functional: FunctionalGraph) -> None:
        self._source, self._functional = source, functional
        self._emitter = Emitter()
        self._tensors: dict[Value, Tensor] = {}
        self._reasons = dict(functional.problems)

    def run(self) -> Translation:
        functional, emitter = self._functional, self._emitter
        written = [value for _, value in functional.effects]
        roots = [*functional.values.values(), *functional.final.values(), *written]
        live = functional.graph.ancestors(value.node for value in roots)
        with np.errstate(all="ignore"):
            for node in functional.graph.nodes:
                if node.id in live:
                    self._visit(node)
        results = [functional.final[value] for value in self._source.outputs]
        for value in results:
            if _dtype(value).kind == "c":
                self._reasons.setdefault(functional.origins[value.node], _NOT_AT_THE_EDGE)
        if self._reasons:
            nodes = self._source.nodes
            raise Untranslatable([(nodes[at], why) for at, why in sorted(self._reasons.items())])
        for value in results:
            alias = emitter.node("Identity", [self._tensors[value]], self._tensors[value].shape)
            emitter.graph.outputs.append(emitter.value_of(alias))
        made = functional.effects + [(functional.origins[value.node], value) for value in results]
        values = {}
        for old, new in functional.values.items():
            tensor = self._tensors[new]
            if tensor.dtype.kind == "c":
                made.append((old.node, new))
            elif self._source.nodes[old.node].kind is Kind.OP or tensor.value is not None:
                values[old] = emitter.value_of(tensor)
        parts = [(at, part) for at, value in made for part in parts_of(self._tensors[value])]
        effects = [(at, part.value) for at, part in parts if part.value is not None]
        return Translation(ir.Model(emitter.graph, ir_version=_IR_VERSION), values, effects)

    def _visit(self, node: Node) -> None:
        outs = [Tensor(_dtype(value), shape_of(value)) for value in node.outputs]
        try:
            made = self._translated(node, outs)
        except NotImplementedError as error:
            self._reasons.setdefault(self._functional.origins[node.id], str(error))
            # Later nodes are still tried, so that one error can name them all.
            made = [_placeholder(out.dtype, out.shape) for out in outs]
        self._tensors.update(zip(node.outputs, made, strict=True))

    def _translated(self, node: Node, outs: list[Tensor]) -> list[Tensor]:
        emitter, arrays = self._emitter, self._functional.graph.arrays
        if node.kind is Kind.CONSTANT and node.id in arrays:
            return [known(arrays[node.id])]
        operands = [self._tensors[value] for value in node.operands]
        is_known = function_named(node.op.replace("pure", "numpy", 1))
        is_foldable = node.kind is Kind.OP and is_known and ".random." not in node.op
        if is_foldable and all(x.array is not None for x in operands):
            args, kwargs = arguments_of(node, lambda value: self._tensors[value].array)
            evaluated = arrays_in(function_of(node.op)(*args, **kwargs))
            made = [known(x, out.dtype) for x, out in zip(evaluated, outs, strict=True)]
            return [known(np.zeros_like(made[0].array))] if "empty" in node.op else made
        for tensor in (*outs, *operands):
            if tensor.dtype.kind not in "biufc" or tensor.dtype.char in "gG":
                raise NotImplementedError(f"ONNX Runtime cannot compute in {tensor.dtype}")
        if node.kind is Kind.INPUT:
            if outs[0].dtype.kind == "c":
                raise NotImplementedError(_NOT_AT_THE_EDGE)
            return [emitter.input(outs[0].dtype, outs[0].shape)]
        args, kwargs = arguments_of(node, self._tensors.__getitem__)
        if node.op in _INDEXING:
            args = (args[0], with_masks(args[1]), *args[2:])
        self._check_lengths(node, args, kwargs)
        if node.op in _LIKE:
            return [known(np.full(outs[0].shape, node.op == "numpy.ones_like", outs[0].dtype))]
        if node.op in _FINDING and len(args) == 1 and operands[0].dtype.kind != "c":
            if None in operands[0].shape:
                raise NotImplementedError(_OF_UNKNOWN_LENGTH)
            is_flat = node.op == "numpy.flatnonzero"
            return nonzero(emitter, emitter.flatten(operands[0]) if is_flat else operands[0])
        kwargs = {name: item for name, item in kwargs.items() if item is not NO_VALUE}
        if node.op in MOVING and len(outs) > 1 and outs[0].dtype.kind != "c":
            return gather_moved(emitter, node.op, outs, args, kwargs)
        if node.op in DYNAMIC and node.op not in RULES and node.op not in MOVING:
            raise NotImplementedError("the length of its result depends on the data")
        try:
            kinds = {tensor.dtype.kind for tensor in (*outs, *operands)}
            if "c" in kinds or node.op == "numpy.fft.irfft":
                return [ComplexRules(emitter, self._real, outs[0]).apply(node.op, args, kwargs)]
            return [self._real(node.op, outs[0], args, kwargs)]
        except TypeError as error:
            options = ", ".join(f"{name}=" for name in kwargs) or "these arguments"
            raise NotImplementedError(f"it cannot be translated with {options}") from error

    def _real(self, op: str, out: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if op in RULES:
            return self._emitter.cast(RULES[op](self._emitter, out, *args, **kwargs), out.dtype)
        if op in MOVING:
            return gather_moved(self._emitter, op, [out], args, kwargs)[0]
        raise NotImplementedError("it has no counterpart in ONNX, or not with these arguments")

    def _check_lengths(self, node: Node, args: Any, kwargs: dict[str, Any]) -> None:
        if node.op in ELEMENTWISE or node.op in REDUCTIONS:
            return
        operands = tensors_in((args, kwargs))
        if node.op in _SHAPING and any(tensor.array is None for tensor in operands[1:]):
            raise NotImplementedError("the shape of its result depends on the data")
        if node.op in ("pure.setitem", "pure.add.at") and type(node.args[2]) is Value:
            operands = operands[:-1]
        if any(None in tensor.shape for tensor in operands):
            raise NotImplementedError(_OF_UNKNOWN_LENGTH)


def _dtype(value: Value) -> np.dtype:
    try:
        return dtype_of(value)
    except TypeError:  # a random generator, or a type of another library
        return np.dtype(object)


def _placeholder(dtype: np.dtype, shape: Shape) -> Tensor:
    if dtype.kind != "c":
        return Tensor(dtype, shape, ir.Value(name="missing"))
    part = _placeholder(np.dtype(float), shape)
    return Complex(dtype, shape, real=part, imag=part)
