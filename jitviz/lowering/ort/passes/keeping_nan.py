"""ONNX Runtime's kernels that pick an extreme, or clip a gate, pass over NaN. PyTorch's give it."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from jitviz.lowering.ort.graph.net import Net, Op, Role
from jitviz.lowering.ort.passes.rewriter import Rewriter

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def keeping_nan(net: Net, handles: Collection[int], *, in_pools: bool) -> Net:
    """Make the ops of these handles give NaN wherever their source does."""
    new = Rewriter(net)
    for op in new:
        is_ours = op.handles[0] in handles and op.inputs and net.types.get(op.inputs[0]) in _FLOATS
        if is_ours and op.op_type in _RULES:
            _RULES[op.op_type](new, op)
        elif is_ours and in_pools and op.op_type == "MaxPool" and len(op.outputs) == 1:
            _pool(new, op)
        else:
            new.ops.append(op)
    return new.net().pruned()


def _is_nan(new: Rewriter, name: str) -> str:
    return new.add("IsNaN", name, gives=TensorProto.BOOL)


def _clip(new: Rewriter, op: Op) -> None:
    """A bound that is left out stands for the largest number, and would hide an infinity."""
    x, low, high = (*op.inputs, "", "")[:3]
    bounds = (low or new.constant(-np.inf), high or new.constant(np.inf))
    new.ops.append(replace(op, inputs=(x, *bounds)))


def _recurrence(new: Rewriter, op: Op) -> None:
    """The gates clip NaN away. It should reach every later step of its sequence, and the state."""
    element = new.types[op.inputs[0]]
    time, first, second, last = (new.constant(n, TensorProto.INT64) for n in (0, [0], [1], [-1]))
    zero, nan = new.constant(0), new.constant(np.nan)

    def taint(name: str) -> str:
        """NaN for a vector that has one, and 0 for any other."""
        size = new.add("ReduceL1", name, last, gives=element)
        return new.add("Where", _is_nan(new, size), nan, zero, gives=element)

    given = new.add("Unsqueeze", taint(op.inputs[0]), second)  # by time, direction and sequence
    direction = op.attribute("direction", b"forward")
    ways = {b"forward": [0], b"reverse": [1], b"bidirectional": [0, 1]}[direction]
    sums = [new.add("CumSum", given, time, reverse=way) for way in ways]
    steps = new.add("Concat", *sums, axis=1)
    for state in filter(None, op.inputs[5:7]):
        steps = new.add("Add", steps, taint(state))
    final = new.add("ReduceSum", steps, first, keepdims=0)
    plain = tuple(name and new.name(element) for name in op.outputs)
    new.ops.append(replace(op, outputs=plain))
    for name, made, spoilt in zip(op.outputs, plain, (steps, final, final), strict=False):
        if name:
            new.emit(op, "Add", (made, spoilt), name, Role.WORK)


def _reduction(new: Rewriter, op: Op) -> None:
    """A sum of absolute values is NaN only if one of them is."""
    plain = new.repeat(*op.inputs)
    total = new.add("ReduceL1", *op.inputs, **op.settings)
    new.finish("Where", _is_nan(new, total), total, plain)


def _position(new: Rewriter, op: Op) -> None:
    x = op.inputs[0]
    plain = new.repeat(x, gives=TensorProto.INT64)
    axes = new.constant([op.attribute("axis", 0)], TensorProto.INT64)
    total = new.add("ReduceL1", x, axes, keepdims=op.attribute("keepdims", 1))
    flags = new.cast(_is_nan(new, x), TensorProto.INT32)
    first = new.add("ArgMax", flags, gives=TensorProto.INT64, **op.settings)
    new.finish("Where", _is_nan(new, total), first, plain)


def _pool(new: Rewriter, op: Op) -> None:
    """The kernel also gives the lowest finite number for a window that is all -inf.

    The probe is negative for any other number, 0 for -inf and NaN for NaN. So is its mean over a
    window, and where that is not negative, its logarithm is the answer.
    """
    plain = new.repeat(*op.inputs)
    capped = new.add("Min", op.inputs[0], new.constant(-1))
    probe = new.add("Div", new.constant(1024), capped)
    window = {name: value for name, value in op.settings.items() if name != "storage_order"}
    mean = new.add("AveragePool", probe, **window)
    is_plain = new.add("Less", mean, new.constant(0), gives=TensorProto.BOOL)
    new.finish("Where", is_plain, plain, new.add("Log", mean))


_RULES = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrence),
    "Clip": _clip,
}
