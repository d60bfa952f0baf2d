"""Rewrites that come before a choice of precision."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper, version_converter

from jitviz.dialects.onnx import may_draw
from jitviz.errors import BackendError
from jitviz.ir import Value
from jitviz.lite.engine import Provider
from jitviz.lowering.ort.graph.bodies import everywhere
from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, all_ops, element_type
from jitviz.lowering.ort.graph.sessions import kernel_engine

# A session looks for the first to find int8 weights, and the others may give sequences.
_NEVER_FOLDED = ("DequantizeLinear", "Sequence", "Optional", "If", "Loop", "Scan")
_ON_NUMBERS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Min", "Max", "Floor", "Ceil", "Round"}
    | {"Cast", "Squeeze", "Gather"}
)


def fold_weights(net: Net, providers: list[Provider]) -> Net:
    """Work out what a translation does to weights alone, so that products read them directly."""
    known, folded, ops = set(net.weights), [], []
    for op in net.ops:
        foldable = known.issuperset(op.reads) and not any(n in op.op_type for n in _NEVER_FOLDED)
        foldable = foldable and not may_draw(op.op_type, op.inputs)
        if foldable and not any(n in net.outputs or n in net.containers for n in op.outputs):
            known.update(op.outputs)
            folded.append(op)
        else:
            ops.append(op)
    names = sorted({name for op in ops for name in op.reads} & known - net.weights.keys())
    if not names:
        return net
    try:
        arrays = kernel_engine(net.part(folded, [], names), providers).run(names, {})
    except BackendError:
        return net  # it may be in a branch that is never taken, and otherwise a run names it
    net = replace(net, folded=net.folded.union(*(op.handles for op in folded)))
    return _with_weights(net, ops, dict(zip(names, arrays, strict=True)))


def _with_weights(net: Net, ops: list[Op], added: dict[str, np.ndarray]) -> Net:
    types = {name: element_type(array.dtype) for name, array in added.items()}
    return replace(net, ops=ops, weights=net.weights | added, types=net.types | types).pruned()


def merge_repeats(net: Net) -> Net:
    """Merge ops that move the same data alike. The session would too, but drop their handles."""
    contents = {name: (w.shape, w.tobytes()) for name, w in net.weights.items() if w.dtype == "i8"}
    fixed = net.captured() | {*net.outputs}
    same: dict[str, str] = {}
    ops: dict[object, Op] = {}
    for op in net.ops:
        op = replace(op, inputs=tuple(same.get(name, name) for name in op.inputs))
        key: object = op
        if op.op_type in MOVERS and len(op.outputs) == 1 and op.outputs[0] not in fixed:
            settings = tuple(item.SerializeToString() for item in op.attributes)
            key = (op.op_type, settings, *(contents.get(name, name) for name in op.inputs))
        if first := ops.get(key):
            same[op.outputs[0]] = first.outputs[0]
            op = replace(first, handles=tuple(dict.fromkeys(first.handles + op.handles)))
        ops[key] = op
    sources: dict[str, list[Value]] = {}
    for name, values in net.sources.items():
        sources.setdefault(same.get(name, name), []).extend(values)
    return replace(net, ops=list(ops.values()), sources=sources)


def fold_norms(net: Net) -> Net:
    """Fold each batch norm into the convolution before it, as a deployed model has it."""
    readers, weights = net.sole_readers(), dict(net.weights)
    ops, absorbed = [], set()
    for op in net.ops:
        norm = readers.get(op.outputs[0])
        if op.op_type == "Conv" and norm and _is_foldable(net, op, norm):
            absorbed.add(norm)
            ops.append(_folded(op, norm, weights))
        elif op not in absorbed:
            ops.append(op)
    return _with_weights(net, ops, weights)


def _is_foldable(net: Net, conv: Op, norm: Op) -> bool:
    is_fixed = norm.op_type == "BatchNormalization" and not norm.attribute("training_mode")
    factors = filter(None, conv.inputs[1:] + norm.inputs[1:])
    return is_fixed and not any(norm.outputs[1:]) and all(name in net.weights for name in factors)


def _folded(conv: Op, norm: Op, weights: dict[str, np.ndarray]) -> Op:
    gain, shift, mean, variance = (weights[name].astype(np.float64) for name in norm.inputs[1:])
    kernel = weights[conv.inputs[1]]
    bias = weights[conv.inputs[2]] if any(conv.inputs[2:]) else 0
    factor = gain / np.sqrt(variance + norm.attribute("epsilon", 1e-5))
    output = norm.outputs[0]
    names = (f"{output}_norm_kernel", f"{output}_norm_bias")
    weights[names[0]] = kernel * factor.reshape(-1, *[1] * (kernel.ndim - 1)).astype(kernel.dtype)
    weights[names[1]] = ((bias - mean) * factor + shift).astype(kernel.dtype)
    handles = conv.handles + norm.handles
    return replace(conv, inputs=(conv.inputs[0], *names), outputs=(output,), handles=handles)


def upgraded(net: Net, opset: int) -> Net:
    """The net in at least this opset, or as it is if ONNX's converter cannot do that."""
    has_old_scan = net.opsets[""] < 9 and any(op.op_type == "Scan" for op in all_ops(net.ops))
    if net.opsets[""] >= opset or net.shares_opsets or has_old_scan:
        return net
    versions = set()

    def upgrade(part: Net) -> Net:
        part = _converted(part, opset)
        versions.add(part.opsets[""])
        return part

    new = everywhere(net, upgrade)
    return new if versions == {opset} else net


def _converted(net: Net, opset: int) -> Net:
    """Its own ops. Those in its bodies are left as they are."""
    try:
        graph = version_converter.convert_version(net.skeleton(), opset).graph
    except (RuntimeError, version_converter.ConvertError):
        return net
    added = [tensor for tensor in graph.initializer if tensor.name not in net.weights]
    weights = net.weights | {tensor.name: numpy_helper.to_array(tensor) for tensor in added}
    known = {op.name: op.handles for op in net.ops}
    made, holders = net.producers(), {op.name: op for op in net.ops if op.bodies}
    wanted: dict[str, tuple[int, ...]] = {}  # a new op serves the one that reads it
    ops = []
    for index, op in reversed(list(enumerate(map(Op.of, graph.node)))):
        output = op.outputs[0]
        if op.op_type == "Constant":
            weights[output] = numpy_helper.to_array(op.attribute("value"))
            continue
        handles = known.get(op.name) or (made[output].handles if output in made else wanted[output])
        wanted.update(dict.fromkeys(op.inputs, handles))
        ops.append(
            replace(holders.get(op.name, op), name=f"h{handles[0]}_{index}", handles=handles)
        )
    return replace(net, ops=ops[::-1], weights=weights, opsets={**net.opsets, "": opset})


def narrowed(net: Net) -> Net:
    """With float32 wherever there was float64, unless it is held in a sequence or read as bits."""
    reads_bits = any(op.op_type == "BitCast" for op in all_ops(net.ops))
    if reads_bits or any("float64" in dtype for dtype in net.containers.values()):
        return net
    if any(op.bodies for op in net.ops):
        return everywhere(net, _narrowed)
    return _narrowed(net, _on_sizes(net))


def _on_sizes(net: Net) -> set[Op]:
    """The ops that compute numbers from sizes, and share no float64 with the rest.

    Such a number often becomes a size again, and then must not be off by one.
    """
    small = {name for name, array in net.weights.items() if array.size <= 1}
    sizes, found = set[str](), set[Op]()
    for op in net.ops:
        reads = set(op.reads) - small
        if op.op_type == "Shape" or (reads and reads <= sizes and op.op_type in _ON_NUMBERS):
            sizes.update(op.outputs)
            found.update([op] if op.op_type != "Shape" else [])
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
