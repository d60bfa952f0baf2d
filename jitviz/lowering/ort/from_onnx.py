"""Imported ONNX graphs, back to ONNX."""

import onnx_ir
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from jitviz.dialects.onnx.model import to_model
from jitviz.ir import Graph, Kind, Value
from jitviz.ir.nesting import all_nodes
from jitviz.ir.passes import used_values
from jitviz.lowering.ort.translation import Translation


def translate(graph: Graph) -> Translation:
    model, made = to_model(graph)
    used = used_values(graph)
    ops = [node for node in graph.nodes if node.kind is Kind.OP]
    values = {value: made[value] for node in ops for value in node.outputs if value in used}
    # What a body captures is an outer value again, which comes first.
    firsts: dict[onnx_ir.Value, Value] = {}
    for node in all_nodes(graph):
        for value in node.outputs:
            firsts.setdefault(made[value], value)
    nodes = [node for node in all_nodes(graph)[len(graph) :] if node.kind is not Kind.CONSTANT]
    inner = {v: made[v] for node in nodes for v in node.outputs if firsts[made[v]] is v}
    LiftSubgraphInitializersToMainGraphPass()(model)
    return Translation(model, values, trusts_shapes=False, inner=inner)
