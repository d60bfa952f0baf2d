"""ONNX Runtime adds a term at a time, which in float32 loses 1% of a million terms.

NumPy and PyTorch add in pairs, and lose nothing that shows. So long sums run in float64.
"""

from collections.abc import Collection
from dataclasses import replace
from math import prod

import numpy as np
import onnx
from onnx import TensorProto

from jitviz.ir import Value
from jitviz.lowering.ort.net import Net, Op
from jitviz.lowering.ort.rewriting import Rewriter

_MOST_TERMS = 2**15  # in float32 these lose about 1e-4

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_SUMS = (*_REDUCTIONS, "CumSum", "GlobalAveragePool", "InstanceNormalization")

Shape = tuple[int, ...]


def may_be_long(value: Value) -> bool:
    shape = _shape_of(value)
    return shape is None or prod(shape) > _MOST_TERMS


def _shape_of(value: Value) -> Shape | None:
    lengths = tuple(length for length in value.type.shape or () if type(length) is int)
    return lengths if lengths == value.type.shape and not value.type.dynamic else None


def with_long_sums_widened(net: Net, handles: Collection[int]) -> Net:
    """Mend the ops of these handles."""
    sums = [
        op
        for op in net.ops
        if op.op_type in _SUMS and op.handles[0] in handles
        if net.types.get(op.inputs[0]) == TensorProto.FLOAT
    ]
    shapes = _shapes(net) if sums else {}
    long = {op for op in sums if _terms(net, op, shapes) > _MOST_TERMS}
    new = Rewriter(net)
    for op in net.ops:
        if op not in long:
            new.keep(op)
        elif op.op_type == "InstanceNormalization":
            _standardise(new, op, len(shapes[op.inputs[0]]))
        elif op.op_type == "GlobalAveragePool":
            mean = _mean_by_channel(new, op, op.inputs[0], len(shapes[op.inputs[0]]))
            new.finish(op, "Identity", mean)
        else:
            wide = new.cast(op, op.inputs[0], TensorProto.DOUBLE)
            total = new.name(op, TensorProto.DOUBLE)
            new.keep(replace(op, inputs=(wide, *op.inputs[1:]), outputs=(total,)))
            new.finish(op, "Cast", total, to=TensorProto.FLOAT)
    return new.net()


def _shapes(net: Net) -> dict[str, Shape]:
    """A length that depends on the data counts as long."""
    graph = onnx.shape_inference.infer_shapes(net.skeleton(), data_prop=True).graph
    inferred = {
        item.name: tuple(axis.dim_value or _MOST_TERMS + 1 for axis in kind.shape.dim)
        for item in (*graph.input, *graph.value_info, *graph.output)
        if (kind := item.type.tensor_type).HasField("shape")
    }
    traced = {name: _shape_of(values[0]) for name, values in net.sources.items()}
    return inferred | {name: shape for name, shape in traced.items() if shape is not None}


def _terms(net: Net, op: Op, shapes: dict[str, Shape]) -> int:
    shape = shapes.get(op.inputs[0])
    if shape is None:
        return 0 if op.op_type not in _REDUCTIONS else _MOST_TERMS + 1
    if op.op_type in ("GlobalAveragePool", "InstanceNormalization"):
        return prod(shape[2:])
    axes = net.weights.get(op.inputs[1], ()) if len(op.inputs) > 1 else ()
    return prod([shape[axis] for axis in np.ravel(axes) if shape] or shape)


def _mean_by_channel(new: Rewriter, op: Op, x: str, rank: int) -> str:
    axes = new.constant(op, range(2, rank), TensorProto.INT64)
    mean = new.add(op, "ReduceMean", new.cast(op, x, TensorProto.DOUBLE), axes)
    return new.cast(op, mean, TensorProto.FLOAT)


def _standardise(new: Rewriter, op: Op, rank: int) -> None:
    """What group norms run too. It has no float64 kernel."""
    x, *factors = op.inputs
    shape = new.constant(op, [-1, *[1] * (rank - 2)], TensorProto.INT64)
    scale, shift = (new.add(op, "Reshape", factor, shape) for factor in factors)
    gaps = new.add(op, "Sub", x, _mean_by_channel(new, op, x, rank))
    variance = _mean_by_channel(new, op, new.add(op, "Mul", gaps, gaps), rank)
    epsilon = new.constant(op, op.attribute("epsilon", 1e-5), TensorProto.FLOAT)
    spread = new.add(op, "Sqrt", new.add(op, "Add", variance, epsilon))
    new.finish(op, "Add", new.add(op, "Mul", gaps, new.add(op, "Div", scale, spread)), shift)
