"""float32 in place of float64, which the lower precisions start from."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper

from jitviz.lowering.ort.graph.bodies import everywhere
from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, all_ops

_ON_NUMBERS = MOVERS.union(
    {
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Mod",
        "Pow",
        "Neg",
        "Abs",
        "Min",
        "Max",
        "Floor",
        "Ceil",
        "Round",
    },
    {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where", "Clip"},
    {"Cast", "Gather", "Concat", "Shape"},
)
_OTHER_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def narrowed(net: Net) -> Net:
    """With float32 wherever there was float64, unless an op or a sequence depends on that type."""
    is_needed = any(_needs_its_doubles(op, net) for op in all_ops(net.ops))
    if is_needed or any("float64" in dtype for dtype in net.containers.values()):
        return net
    exact = _exact_doubles(net)
    return everywhere(net, lambda part: _narrowed(part, exact))


def _needs_its_doubles(op: Op, net: Net) -> bool:
    """A tree's thresholds may lie closer together than float32 can tell."""
    is_double = TensorProto.DOUBLE in map(net.types.get, (*op.inputs, *op.outputs))
    return op.op_type == "BitCast" or (op.domain == "ai.onnx.ml" and is_double)


def _exact_doubles(net: Net) -> set[str]:
    """The float64 in plain arithmetic that starts from integers, or ends in integers and flags.

    That is a size, an index or a test against a threshold, which must not be off by one.
    Values that meet in an op have one type, so each such group stays or is narrowed as a whole.
    """
    ops = list(all_ops(net.ops))
    ports = [item for op in ops for body in op.bodies for item in (*body.inputs, *body.outputs)]
    types = {item.name: item.type.tensor_type.elem_type for item in ports} | net.types
    groups = {name: {name} for name, element in types.items() if element == TensorProto.DOUBLE}
    entries = {item.name for item in net.inputs}
    entries.update(name for name, array in net.weights.items() if array.size > 1)
    exits, ordinary = set[str](), set(net.outputs)
    for op in ops:
        for names in _handed_on(op) if op.bodies else [(*op.reads, *op.outputs)]:
            _join(groups, [name for name in names if name in groups])
        if op.bodies:
            continue
        used = [name for name in (*op.reads, *op.outputs) if name]
        if op.op_type not in _ON_NUMBERS or not all(map(types.get, used)):
            ordinary.update(used)
        if any(types.get(name) in _OTHER_FLOATS for name in op.reads):
            entries.update(used)
        if any(types.get(name) in _OTHER_FLOATS for name in op.outputs):
            exits.update(used)
    exact = set[str]()
    for group in {id(group): group for group in groups.values()}.values():
        if not (group & ordinary or (group & entries and group & exits)):
            exact |= group
    return exact


def _handed_on(op: Op) -> Iterator[tuple[str, str]]:
    """The pairs of names under which a value enters a body, goes round, and leaves it."""
    for body in op.bodies:
        inputs, outputs = ([item.name for item in side] for side in (body.inputs, body.outputs))
        scanned = op.attribute("num_scan_inputs")
        yield from zip(reversed(op.inputs), reversed(inputs), strict=False)
        yield from zip(inputs[:-scanned] if scanned else inputs[1:], outputs, strict=False)
        yield from zip(outputs[op.op_type == "Loop" :], op.outputs, strict=False)


def _join(groups: dict[str, set[str]], names: list[str]) -> None:
    largest = max((groups[name] for name in names), key=len, default=set())
    for name in names:
        if (other := groups[name]) is not largest:
            largest |= other
            groups.update(dict.fromkeys(other, largest))


def _narrowed(net: Net, kept: Collection[str]) -> Net:
    inputs = deepcopy(net.inputs)
    for item in inputs:
        if item.type.HasField("tensor_type") and item.name not in kept:
            item.type.tensor_type.elem_type = _narrow_type(item.type.tensor_type.elem_type)
    ops = [op if any(name in kept for name in op.outputs) else _narrow_op(op) for op in net.ops]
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
