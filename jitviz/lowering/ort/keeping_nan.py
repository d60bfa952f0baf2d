"""ONNX Runtime's kernels that pick the largest or smallest pass over NaN. PyTorch's give it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from jitviz.lowering.ort.net import Additions, Net, Op, Role

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def keeping_nan(net: Net, handles: Collection[int], *, in_pools: bool) -> Net:
    """Mend the ops of these handles."""
    mends = _MENDS | ({"MaxPool": _pool} if in_pools else {})
    new, types = Additions(net), dict(net.types)
    for op in net.ops:
        is_ours = op.handles[0] in handles and op.inputs and types.get(op.inputs[0]) in _FLOATS
        if op.op_type in mends and is_ours and len(op.outputs) == 1:
            mend = _Mend(new, types, op)
            condition, first, second = mends[op.op_type](mend)
            new.add("Where", [condition, first, second], op.outputs[0], op, Role.WORK)
        elif op.op_type == "Clip" and is_ours:
            new.ops.append(_with_both_bounds(op, new, types))
        else:
            new.ops.append(op)
    return replace(net, ops=new.ops, weights=new.weights, types=types)


def _with_both_bounds(clip: Op, new: Additions, types: dict[str, int]) -> Op:
    """A bound that is left out stands for the largest number, and would hide an infinity."""
    x, *bounds = (*clip.inputs, "", "")[:3]
    for at, limit in enumerate((-np.inf, np.inf)):
        if not bounds[at]:
            name = bounds[at] = f"{clip.outputs[0]}_bound{at}"
            types[name] = types[x]
            new.weights[name] = np.array(limit, helper.tensor_dtype_to_np_dtype(types[x]))
    return replace(clip, inputs=(x, *bounds))


class _Mend:
    """Adds the ops that stand for one. `plain` is what that op gave."""

    def __init__(self, new: Additions, types: dict[str, int], op: Op) -> None:
        self._new, self._types, self.op = new, types, op
        self.x, *self.rest = op.inputs
        self.settings = {item.name: op.attribute(item.name) for item in op.attributes}
        self.plain = self._name(types.get(op.outputs[0]))
        new.ops.append(replace(op, outputs=(self.plain,)))

    def _name(self, element: int | None) -> str:
        name = f"{self.op.outputs[0]}_nan{len(self._types)}"
        self._types[name] = element or self._types[self.x]
        return name

    def add(self, op_type: str, *inputs: str, gives: int | None = None, **settings: Any) -> str:
        return self._new.add(op_type, inputs, self._name(gives), self.op, Role.WORK, **settings)

    def constant(self, value: Any, element: int | None = None) -> str:
        name = self._name(element)
        dtype = helper.tensor_dtype_to_np_dtype(self._types[name])
        self._new.weights[name] = np.array(value, dtype)
        return name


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
