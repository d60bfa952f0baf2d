"""Folding and merging ops, before a choice of precision."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitviz.dialects.onnx import may_draw
from jitviz.errors import BackendError
from jitviz.ir import Value
from jitviz.lite.engine import Provider
from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, element_type
from jitviz.lowering.ort.graph.sessions import kernel_engine

# A session looks for the first to find int8 weights, and the others may give sequences.
_NEVER_FOLDED = ("DequantizeLinear", "Sequence", "Optional", "If", "Loop", "Scan")


def may_fold(op_type: str, inputs: Sequence[object]) -> bool:
    return not any(name in op_type for name in _NEVER_FOLDED) and not may_draw(op_type, inputs)


def fold_weights(net: Net, providers: list[Provider]) -> Net:
    """Work out what a translation does to weights alone, so that products read them directly."""
    known, folded, ops = set(net.weights), [], []
    for op in net.ops:
        foldable = known.issuperset(op.reads) and may_fold(op.op_type, op.inputs)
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
    is_by_channel = norm.attribute("spatial", 1) and not any(norm.outputs[1:])
    return is_fixed and is_by_channel and all(name in net.weights for name in factors)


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
