"""Bringing an old model to an opset that has the ops for int8."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, numpy_helper, version_converter

from jitviz.lowering.ort.graph.bodies import everywhere
from jitviz.lowering.ort.graph.net import Net, Op, all_ops
from jitviz.lowering.ort.passes.rewriter import Rewriter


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
    new = replace(net, ops=ops[::-1], weights=weights, opsets={**net.opsets, "": opset})
    return _resizing_as_before(new, net.opsets[""]) if net.opsets[""] <= 10 else new


def _resizing_as_before(net: Net, old_opset: int) -> Net:
    """The converter gives a `Resize` one way of rounding, or in older releases the new defaults.

    In opset 10, the nearest pixel is the one before on an axis that grows, and the one after on an
    axis that shrinks. Before that, no axis could shrink.
    """
    new = Rewriter(net)
    for op in new:
        if op.op_type != "Resize" or op.domain:
            new.ops.append(op)
            continue
        x, region, scales = op.inputs[:3]
        mode = op.attribute("mode", b"nearest")
        settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
        may_shrink = old_opset == 10 and np.min(net.weights.get(scales, 0)) < 1
        if mode != b"nearest" or not may_shrink:
            new.finish("Resize", x, region, scales, nearest_mode="floor", **settings)
            continue
        one = new.constant(1, TensorProto.FLOAT)
        down, up = (new.add(name, one, scales) for name in ("Min", "Max"))
        element = net.types.get(x, TensorProto.FLOAT)
        shrunk = new.add("Resize", x, region, down, gives=element, nearest_mode="ceil", **settings)
        new.finish("Resize", shrunk, region, up, nearest_mode="floor", **settings)
    return new.net()
