"""Imported ONNX graphs, back to ONNX."""

from jitviz.dialects.onnx import to_model
from jitviz.ir import Graph, Kind
from jitviz.lowering.translation import Translation


def translate(graph: Graph) -> Translation:
    model, made = to_model(graph)
    used = {value for node in graph.nodes for value in node.operands} | {*graph.outputs}
    ops = [node for node in graph.nodes if node.kind is Kind.OP]
    values = {value: made[value] for node in ops for value in node.outputs if value in used}
    return Translation(model, values, trusts_shapes=False)
