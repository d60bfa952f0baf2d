"""ONNX Runtime adds a term at a time, which in float32 loses 1% of a million terms.

NumPy and PyTorch add in pairs, and lose nothing that shows. So long sums run in float64.
"""

from collections.abc import Collection
from math import prod

import numpy as np
from onnx import TensorProto

from jitviz.ir import Value
from jitviz.lowering.ort.graph.net import Net, Op
from jitviz.lowering.ort.passes.rewriter import Rewriter

_MOST_TERMS = 2**15  # in float32 these lose about 1e-4

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_SUMS = (*_REDUCTIONS, "CumSum", "GlobalAveragePool", "InstanceNormalization")

Lengths = tuple[int, ...]


def may_be_long(value: Value) -> bool:
    shape = _shape_of(value)
    return shape is None or prod(shape) > _MOST_TERMS


def _shape_of(value: Value) -> Lengths | None:
    lengths = tuple(length for length in value.type.shape or () if type(length) is int)
    return lengths if lengths == value.type.shape and not value.type.dynamic else None


def with_long_sums_widened(net: Net, handles: Collection[int]) -> Net:
    """Only the ops of these handles are looked at."""
    sums = [op for op in net.ops if op.op_type in _SUMS and op.handles[0] in handles]
    sums = [op for op in sums if net.types.get(op.inputs[0]) == TensorProto.FLOAT]
    shapes = _shapes(net) if sums else {}
    long = {op for op in sums if _terms(net, op, shapes) > _MOST_TERMS}
    new = Rewriter(net)
    for op in new:
        if op not in long:
            new.ops.append(op)
        elif op.op_type == "InstanceNormalization":
            _standardise(new, op, len(shapes[op.inputs[0]]))
        elif op.op_type == "GlobalAveragePool":
            x = op.inputs[0]
            new.finish("Identity", _mean_by_channel(new, x, len(shapes[x])))
        else:
            total = new.repeat(new.cast(op.inputs[0], TensorProto.DOUBLE), *op.inputs[1:])
            new.finish("Cast", total, to=TensorProto.FLOAT)
    return new.net()


def _shapes(net: Net) -> dict[str, Lengths]:
    """A length that depends on the data counts as long."""
    kinds = net.inferred_types(data_prop=True)
    axes = {name: kind.shape.dim for name, kind in kinds.items() if kind.HasField("shape")}
    inferred = {name: tuple(n.dim_value or _MOST_TERMS + 1 for n in axes[name]) for name in axes}
    traced = {name: _shape_of(values[0]) for name, values in net.sources.items()}
    return inferred | {name: shape for name, shape in traced.items() if shape is not None}


def _terms(net: Net, op: Op, shapes: dict[str, Lengths]) -> int:
    shape = shapes.get(op.inputs[0])
    if shape is None:
        return 0 if op.op_type not in _REDUCTIONS else _MOST_TERMS + 1
    if op.op_type in ("GlobalAveragePool", "InstanceNormalization"):
        return prod(shape[2:])
    axes = net.weights.get(op.inputs[1], ()) if len(op.inputs) > 1 else ()
    return prod([shape[axis] for axis in np.ravel(axes) if shape] or shape)


def _mean_by_channel(new: Rewriter, x: str, rank: int) -> str:
    axes = new.constant(range(2, rank), TensorProto.INT64)
    mean = new.add("ReduceMean", new.cast(x, TensorProto.DOUBLE), axes)
    return new.cast(mean, TensorProto.FLOAT)


def _standardise(new: Rewriter, op: Op, rank: int) -> None:
    """`InstanceNormalization`, which group norms run too, in parts: it has no float64 kernel."""
    x, *factors = op.inputs
    shape = new.constant([-1, *[1] * (rank - 2)], TensorProto.INT64)
    scale, shift = (new.add("Reshape", factor, shape) for factor in factors)
    gaps = new.add("Sub", x, _mean_by_channel(new, x, rank))
    variance = _mean_by_channel(new, new.add("Mul", gaps, gaps), rank)
    epsilon = new.constant(op.attribute("epsilon", 1e-5))
    spread = new.add("Sqrt", new.add("Add", variance, epsilon))
    new.finish("Add", new.add("Mul", gaps, new.add("Div", scale, spread)), shift)
