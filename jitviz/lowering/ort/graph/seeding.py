"""Nets that draw the same random numbers as the source does while it is measured."""

from dataclasses import replace

from jitviz.dialects.onnx import may_draw
from jitviz.lowering.ort.graph.net import Net, Op


def seeded(net: Net, handles: frozenset[int]) -> Net:
    """The ops of these handles get them for seeds, unless they have their own."""

    def with_seed(op: Op) -> Op:
        seeds = handles.intersection(op.handles)
        if not (seeds and may_draw(op.op_type, op.inputs)) or op.attribute("seed") is not None:
            return op
        return op.with_attribute(
            "seed", min(seeds) if op.op_type == "Dropout" else float(min(seeds))
        )

    return replace(net, ops=[op.changed(with_seed) for op in net.ops])
