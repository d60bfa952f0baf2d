"""ONNX Runtime's kernels that pick an extreme, or clip a gate, pass over NaN. PyTorch's give it."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from jitviz.lowering.ort.net import Net, Op
from jitviz.lowering.ort.rewriting import Rewriter

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def keeping_nan(net: Net, handles: Collection[int], *, in_pools: bool) -> Net:
    """Mend the ops of these handles."""
    mends = _MENDS | ({"MaxPool": _pool} if in_pools else {})
    new = Rewriter(net)
    for op in net.ops:
        is_ours = op.handles[0] in handles and op.inputs and net.types.get(op.inputs[0]) in _FLOATS
        if op.op_type in mends and is_ours and len(op.outputs) == 1:
            new.finish(op, "Where", *mends[op.op_type](_Mend(new, op)))
        elif op.op_type in ("LSTM", "GRU", "RNN") and is_ours:
            _recur(op, new)
        elif op.op_type == "Clip" and is_ours:
            new.keep(_with_both_bounds(op, new))
        else:
            new.keep(op)
    return new.net().pruned()


def _with_both_bounds(clip: Op, new: Rewriter) -> Op:
    """A bound that is left out stands for the largest number, and would hide an infinity."""
    x, *given = (*clip.inputs, "", "")[:3]
    limits = zip(given, (-np.inf, np.inf), strict=True)
    bounds = [bound or new.constant(clip, limit, new.types[x]) for bound, limit in limits]
    return replace(clip, inputs=(x, *bounds))


def _recur(op: Op, new: Rewriter) -> None:
    """The gates clip NaN away. It should reach every later step of its sequence, and the state."""
    add, element = partial(new.add, op), new.types[op.inputs[0]]
    time, first, second, last = (
        new.constant(op, n, TensorProto.INT64) for n in (0, [0], [1], [-1])
    )
    zero, nan = (new.constant(op, value, element) for value in (0, np.nan))

    def taint(name: str) -> str:
        """NaN for a vector that has one, and 0 for any other."""
        size = add("ReduceL1", name, last, gives=element)
        return add("Where", add("IsNaN", size, gives=TensorProto.BOOL), nan, zero, gives=element)

    given = add("Unsqueeze", taint(op.inputs[0]), second)  # by time, direction and sequence
    direction = op.attribute("direction", b"forward")
    ways = {b"forward": [0], b"reverse": [1], b"bidirectional": [0, 1]}[direction]
    steps = add("Concat", *(add("CumSum", given, time, reverse=way) for way in ways), axis=1)
    for state in filter(None, op.inputs[5:7]):
        steps = add("Add", steps, taint(state))
    final = add("ReduceSum", steps, first, keepdims=0)
    plain = tuple(name and new.name(op, element) for name in op.outputs)
    new.keep(replace(op, outputs=plain))
    for name, made, spoilt in zip(op.outputs, plain, (steps, final, final), strict=False):
        if name:
            new.finish(replace(op, outputs=(name,)), "Add", made, spoilt)


class _Mend:
    """Adds the ops that stand for one. `plain` is what that op gave."""

    def __init__(self, new: Rewriter, op: Op) -> None:
        self._new, self._op = new, op
        self.x, *self.rest = op.inputs
        self.settings = {item.name: op.attribute(item.name) for item in op.attributes}
        self.plain = new.name(op, new.types.get(op.outputs[0]) or new.types[self.x])
        new.keep(replace(op, outputs=(self.plain,)))

    def add(self, op_type: str, *inputs: str, **settings: Any) -> str:
        return self._new.add(self._op, op_type, *inputs, **settings)

    def constant(self, value: Any, element: int = 0) -> str:
        return self._new.constant(self._op, value, element or self._new.types[self.x])


def _reduction(mend: _Mend) -> tuple[str, str, str]:
    """A sum of sizes is NaN only if a term is."""
    total = mend.add("ReduceL1", mend.x, *mend.rest, **mend.settings)
    return mend.add("IsNaN", total, gives=TensorProto.BOOL), total, mend.plain


def _position(mend: _Mend) -> tuple[str, str, str]:
    axes = mend.constant([mend.settings.get("axis", 0)], TensorProto.INT64)
    total = mend.add("ReduceL1", mend.x, axes, keepdims=mend.settings.get("keepdims", 1))
    nans = mend.add("IsNaN", mend.x, gives=TensorProto.BOOL)
    flags = mend.add("Cast", nans, gives=TensorProto.INT32, to=TensorProto.INT32)
    first = mend.add("ArgMax", flags, gives=TensorProto.INT64, **mend.settings)
    return mend.add("IsNaN", total, gives=TensorProto.BOOL), first, mend.plain


def _pool(mend: _Mend) -> tuple[str, str, str]:
    """The kernel also gives the lowest finite number for a window that is all -inf.

    The probe is negative for any other number, 0 for -inf and NaN for NaN. So is its mean over a
    window, and where that is not negative, its logarithm is the answer.
    """
    capped = mend.add("Min", mend.x, mend.constant(-1))
    probe = mend.add("Div", mend.constant(1024), capped)
    window = {name: value for name, value in mend.settings.items() if name != "storage_order"}
    mean = mend.add("AveragePool", probe, **window)
    is_plain = mend.add("Less", mean, mend.constant(0), gives=TensorProto.BOOL)
    return is_plain, mend.plain, mend.add("Log", mean)


_MENDS = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
}
