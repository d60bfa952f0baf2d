"""Imported ONNX graphs, back to ONNX."""

from jitviz.dialects.onnx.model import to_model
from jitviz.ir import Graph, Kind
from jitviz.ir.passes import used_values
from jitviz.lowering.ort.translation import Translation


def translate(graph: Graph) -> Translation:
    model, made = to_model(graph)
    used = used_values(graph)
    ops = [node for node in graph.nodes if node.kind is Kind.OP]
    values = {value: made[value] for node in ops for value in node.outputs if value in used}
    return Translation(model, values, trusts_shapes=False)
