"""A graph in which NumPy ops feed PyTorch ops. Each part is translated, and the two joined."""

import onnx_ir
from onnx_ir.passes.common import NameFixPass

from jitviz.ir import Graph, Kind, Node, Value
from jitviz.ir.passes import copy_subset, last_writers
from jitviz.lowering.core.backend import Untranslatable
from jitviz.lowering.ort.from_numpy import translator as from_numpy
from jitviz.lowering.ort.from_torch import translator as from_torch
from jitviz.lowering.ort.translation import Translation, library_of


def translate_mixed(graph: Graph) -> Translation:
    """NumPy feeds PyTorch, never the reverse: that would have been an escape."""
    last_first = [node for node in reversed(graph.nodes) if library_of(node) == "torch"]
    crossings = {v: n for n in last_first for v in n.operands if v.type.library != "torch"}
    writers = last_writers(graph.nodes)
    if shared := [n for v, n in crossings.items() if writers.get(v.buffer, n).id > n.id]:
        reason = "NumPy and PyTorch share this memory, and it is written later. Convert a copy"
        raise Untranslatable([(node, reason) for node in shared])
    first = _Part(graph, "numpy", given=[], passed=list(crossings))
    second = _Part(graph, "torch", given=list(crossings), passed=[])
    if reasons := first.reasons + second.reasons:
        raise Untranslatable(reasons)
    return _joined(graph, first, second)


class _Part:
    """One library's nodes, translated. `given` and `passed` come from and go to the other's."""

    def __init__(self, whole: Graph, library: str, given: list[Value], passed: list[Value]) -> None:
        nodes = [node for node in whole.nodes if library_of(node) == library]
        results = [value for value in whole.outputs if value.type.library == library]
        self.inputs = given + [node.outputs[0] for node in nodes if node.kind is Kind.INPUT]
        self.outputs = list(dict.fromkeys(results + passed))
        self.builder = builder = copy_subset(whole, given, nodes, self.outputs)
        self.reasons: list[tuple[Node, str]] = []
        try:
            self.made = (from_torch if library == "torch" else from_numpy).translate(builder.graph)
        except Untranslatable as error:
            self.reasons = [(whole.nodes[builder.origins[n.id]], why) for n, why in error.reasons]


def _joined(graph: Graph, first: _Part, second: _Part) -> Translation:
    joined = Translation(second.made.model, {})
    outputs: dict[Value, onnx_ir.Value] = {}
    inputs, nodes, weights = {}, [], []
    for prefix, part in (("numpy", first), ("torch", second)):
        own = part.made.model.graph
        for value, made in zip(part.inputs, list(own.inputs), strict=True):
            if value in outputs:
                made.replace_all_uses_with(outputs[value])
            else:
                inputs[value] = made
        outputs.update(zip(part.outputs, own.outputs, strict=True))
        own_nodes, own_weights = list(own), list(own.initializers.values())
        own.inputs.clear()
        own.outputs.clear()
        own.initializers.clear()
        own.remove(own_nodes)
        for made in own_weights:
            made.name = f"{prefix}_{made.name}"
        nodes += own_nodes
        weights += own_weights
        old = {new: value for value, new in part.builder.values.items()}
        joined.values |= {old[value]: made for value, made in part.made.values.items()}
        joined.effects += [(part.builder.origins[at], made) for at, made in part.made.effects]
    joined.model.graph = onnx_ir.Graph(
        [inputs[node.outputs[0]] for node in graph.inputs],
        [outputs[value] for value in graph.outputs],
        nodes=nodes,
        initializers=weights,
        opset_imports=dict(joined.model.opset_imports),
    )
    NameFixPass()(joined.model)
    return joined
