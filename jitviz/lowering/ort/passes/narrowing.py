"""float32 in place of float64, which the lower precisions start from."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from jitviz.lowering.ort.graph.bodies import everywhere
from jitviz.lowering.ort.graph.net import Net, Op, all_ops

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_ON_NUMBERS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Min", "Max", "Floor", "Ceil", "Round"}
    | {"Cast", "Squeeze", "Gather"}
)


def narrowed(net: Net) -> Net:
    """With float32 wherever there was float64, unless an op or a sequence depends on that type."""
    is_needed = any(_needs_its_doubles(op, net) for op in all_ops(net.ops))
    if is_needed or any("float64" in dtype for dtype in net.containers.values()):
        return net
    if any(op.bodies for op in net.ops):
        return everywhere(net, _narrowed)
    return _narrowed(net, _on_integers(net))


def _needs_its_doubles(op: Op, net: Net) -> bool:
    """A tree's thresholds may lie closer together than float32 can tell."""
    is_double = TensorProto.DOUBLE in map(net.types.get, (*op.inputs, *op.outputs))
    return op.op_type == "BitCast" or (op.domain == "ai.onnx.ml" and is_double)


def _on_integers(net: Net) -> set[Op]:
    """The ops that compute numbers from integers, and share no float64 with the rest.

    Such a number often becomes a size or an index again, and then must not be off by one.
    """
    small = {name for name, array in net.weights.items() if array.size <= 1}
    numbers = {name for name, element in net.types.items() if element in _INTEGERS}
    found = set[Op]()
    for op in net.ops:
        reads = set(op.reads) - small
        if reads and reads <= numbers and op.op_type in _ON_NUMBERS:
            numbers.update(op.outputs)
            found.add(op)
    doubles = {name for name, element in net.types.items() if element == TensorProto.DOUBLE}
    used = {op: doubles.intersection((*op.reads, *op.outputs)) for op in net.ops}
    shared = set(net.outputs).union(*(used[op] for op in net.ops if op not in found))
    while leaving := {op for op in found if used[op] & shared}:
        found -= leaving
        shared.update(*(used[op] for op in leaving))
    return found


def _narrowed(net: Net, exact: Collection[Op] = ()) -> Net:
    kept = {name for op in exact for name in (*op.reads, *op.outputs)}
    inputs = deepcopy(net.inputs)
    for item in (item for item in inputs if item.type.HasField("tensor_type")):
        item.type.tensor_type.elem_type = _narrow_type(item.type.tensor_type.elem_type)
    ops = [op if op in exact else _narrow_op(op) for op in net.ops]
    weights = {name: a if name in kept else _narrow_array(a) for name, a in net.weights.items()}
    types = {name: t if name in kept else _narrow_type(t) for name, t in net.types.items()}
    return replace(net, ops=ops, weights=weights, inputs=inputs, types=types)


def _narrow_type(element: int) -> int:
    return TensorProto.FLOAT if element == TensorProto.DOUBLE else element


def _narrow_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.float64:
        return array
    limit = np.finfo(np.float32).max
    return np.where(np.isinf(array), array, array.clip(-limit, limit)).astype(np.float32)


def _narrow_op(op: Op) -> Op:
    for item in op.attributes:
        if item.name in ("to", "dtype", "stash_type"):
            op = op.with_attribute(item.name, _narrow_type(item.i))
        elif item.t.data_type == TensorProto.DOUBLE:
            array = _narrow_array(numpy_helper.to_array(item.t))
            op = op.with_attribute(item.name, numpy_helper.from_array(array))
    return op
