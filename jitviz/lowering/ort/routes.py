"""Which route to ONNX a graph takes."""

from importlib import import_module

from jitviz.dialects import library_of_op
from jitviz.ir import CONSTANT, Graph, Kind, Node, Value
from jitviz.lowering.copier import Copier
from jitviz.lowering.translation import Translation, Untranslatable

_ROUTES = {
    "torch": "jitviz.lowering.ort.from_torch",
    "numpy": "jitviz.lowering.numpy_onnx",
    "onnx": "jitviz.lowering.ort.from_onnx",
}


def translate(graph: Graph) -> Translation:
    libraries = {_library_of(node) for node in graph.nodes}
    if "onnx" in libraries:
        return _by("onnx", graph)
    return _mixed(graph) if len(libraries) > 1 else _by(libraries.pop(), graph)


def _library_of(node: Node) -> str:
    return library_of_op(node.op) if node.kind is Kind.OP else node.outputs[0].type.library


def _by(library: str, graph: Graph) -> Translation:
    return import_module(_ROUTES[library]).translate(graph)


def _mixed(graph: Graph) -> Translation:
    """NumPy feeds PyTorch, never the reverse: that would have been an escape."""
    torch_nodes = [node for node in graph.nodes if _library_of(node) == "torch"]
    numpy_nodes = [node for node in graph.nodes if _library_of(node) != "torch"]
    crossings = {
        value: node
        for node in reversed(torch_nodes)
        for value in node.operands
        if value.type.library != "torch"
    }
    last_write = {value.buffer: node.id for node in graph.nodes for value in node.writes}
    if shared := [n for v, n in crossings.items() if last_write.get(v.buffer, -1) > n.id]:
        reason = "NumPy and PyTorch share this memory, and it is written later. Convert a copy"
        raise Untranslatable([(node, reason) for node in shared])
    results = {
        library: [value for value in graph.outputs if value.type.library == library]
        for library in ("numpy", "torch")
    }
    parts = [
        _Part(graph, [], numpy_nodes, [*results["numpy"], *crossings]),
        _Part(graph, list(crossings), torch_nodes, results["torch"]),
    ]
    reasons = [*parts[0].translate("numpy"), *parts[1].translate("torch")]
    if reasons:
        raise Untranslatable(reasons)
    return _joined(graph, *parts)


class _Part:
    def __init__(
        self, whole: Graph, given: list[Value], nodes: list[Node], outputs: list[Value]
    ) -> None:
        self.copier = copier = Copier(whole)
        for value in given:
            copier.input(value)
        for node in nodes:
            if node.op == CONSTANT:
                copier.constant(node.outputs[0], whole.arrays[node.id])
            elif node.kind is Kind.INPUT:
                copier.input(node.outputs[0])
            else:
                copier.op(node)
        self.inputs = given + [node.outputs[0] for node in nodes if node.kind is Kind.INPUT]
        self.outputs = list(dict.fromkeys(outputs))
        copier.finish(copier.values[value] for value in self.outputs)

    def translate(self, library: str) -> list[tuple[Node, str]]:
        copier = self.copier
        try:
            self.made = _by(library, copier.graph)
        except Untranslatable as error:
            return [(copier.source.nodes[copier.origins[n.id]], why) for n, why in error.reasons]
        return []


def _joined(graph: Graph, first: _Part, second: _Part) -> Translation:
    import onnx_ir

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
        old = {new: value for value, new in part.copier.values.items()}
        joined.values |= {old[value]: made for value, made in part.made.values.items()}
        joined.effects += [(part.copier.origins[at], made) for at, made in part.made.effects]
    joined.model.graph = onnx_ir.Graph(
        [inputs[node.outputs[0]] for node in graph.inputs],
        [outputs[value] for value in graph.outputs],
        nodes=nodes,
        initializers=weights,
        opset_imports=dict(joined.model.opset_imports),
    )
    onnx_ir.passes.common.NameFixPass()(joined.model)
    return joined
