"""What stays the same for as long as one lowering is shown: graphs, handles and kernels."""

from __future__ import annotations

from collections.abc import Sequence

from jitviz.ir import Graph, Kind, Node
from jitviz.lowering.debug_info import BackendDebugInfo, NamedKernel, all_nodes, is_view
from jitviz.lowering.kernel_graph import kernel_graph
from jitviz.views.feed import Data
from jitviz.views.graph_table import GraphTable
from jitviz.views.outline import short_name
from jitviz.views.source_table import clean

MOST_FUSED_NAMES = 3
_CONVERSIONS = frozenset(
    ("QuantizeLinear", "DequantizeLinear", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
)


def kernels_of(info: BackendDebugInfo, method: str) -> list[NamedKernel]:
    return [kernel for kernel in info._kernels if kernel.method == method]


def whole_method(info: BackendDebugInfo, method: str) -> Data:
    graph, kernels = info._graphs[method], kernels_of(info, method)
    handles = [handle for handle, place in info._places.items() if place.method == method]
    lowered = GraphTable(kernel_graph(info, method)).read()[0]
    helpers = _helpers(kernels)
    lowered["notes"] += [
        (position, {"detail": detail})
        for position, kernel in enumerate(kernels)
        if position not in helpers and (detail := _fused_ops(info, kernel))
    ]
    return _method(info, method, graph, handles, kernels) | {"lowered": lowered}


def some_kernels(info: BackendDebugInfo, method: str, kernels: Sequence[NamedKernel]) -> Data:
    """These kernels with their handles and lines, and no graphs."""
    handles = sorted({handle for kernel in kernels for handle in kernel.handles})
    lowered = GraphTable(Graph()).read()[0]
    return _method(info, method, Graph(), handles, kernels) | {"lowered": lowered}


def _method(
    info: BackendDebugInfo,
    method: str,
    graph: Graph,
    handles: Sequence[int],
    kernels: Sequence[NamedKernel],
) -> Data:
    table = GraphTable(graph)
    nodes = [info._places[handle].node for handle in handles]
    stacks = [table.sources.index(node.stack) for node in nodes]
    boxes = _boxes(graph)
    return {
        "name": clean(method),
        "traced": table.read()[0],
        "handles": {
            "id": list(handles),
            "node": [boxes.get(node, -1) for node in nodes],
            "op": [clean(node.op) for node in nodes],
            "label": [clean(node.label or "") for node in nodes],
            "scope": [clean(node.scope.path) for node in nodes],
            "stack": stacks,
            "fate": [info._fates[handle] for handle in handles],
        },
        "parts": _parts(graph, dict(zip(nodes, handles, strict=True))),
        "kernels": {
            "name": [clean(kernel.name) for kernel in kernels],
            "op": [clean(kernel.op_type) for kernel in kernels],
            "handles": [kernel.handles for kernel in kernels],
            "leading": [info._leading(kernel.handles) for kernel in kernels],
            "helpers": sorted(_helpers(kernels)),
            "precision": [clean(kernel.precision) for kernel in kernels],
        },
    }


def _helpers(kernels: Sequence[NamedKernel]) -> set[int]:
    """The positions of the conversions whose handles are all at work in other kernels."""
    converts = [kernel.op_type in _CONVERSIONS for kernel in kernels]
    working = {h for at, kernel in enumerate(kernels) if not converts[at] for h in kernel.handles}
    return {at for at, k in enumerate(kernels) if converts[at] and working.issuperset(k.handles)}


def _boxes(graph: Graph) -> dict[Node, int]:
    """For each node, the id of the one that is drawn for it: a branch's ops lie in their `If`."""
    boxes = {node: node.id for node in graph.nodes}
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            boxes |= dict.fromkeys(all_nodes(subgraph), node.id)
    return boxes


def _parts(graph: Graph, handles: dict[Node, int]) -> list[tuple[int, int]]:
    """Ops with no handle of their own, each with that of the op that they are a part of.

    ExecuTorch decomposes an op before it is recorded, and gives all the parts one handle.
    """
    found: dict[int, int] = {}
    for nodes in (reversed(graph.nodes), graph.nodes):
        owner = None
        for node in nodes:
            if node in handles:
                owner = node
            elif owner and node.kind is Kind.OP and _called_together(node, owner):
                found.setdefault(node.id, handles[owner])
    return sorted(found.items())


def _called_together(node: Node, other: Node) -> bool:
    return node.scope is other.scope and node.site == other.site


def _fused_ops(info: BackendDebugInfo, kernel: NamedKernel) -> str:
    nodes = [info._places[handle].node for handle in kernel.handles]
    names = [
        short_name(node).lstrip("_").removeprefix("native_").partition("_legit")[0]
        for node in nodes
        if node.kind is Kind.OP and not (node.outputs and is_view(node))
    ]
    if len(names) < 2:
        return ""
    if len(names) > MOST_FUSED_NAMES:
        names[MOST_FUSED_NAMES - 1 :] = [f"{len(names) - MOST_FUSED_NAMES + 1:,} more"]
    return clean(" + ".join(names))
