"""What stays the same for as long as one lowering is shown: graphs, handles and kernels."""

from collections.abc import Sequence

from jitviz.dialects import op_info
from jitviz.ir import ArrayType, Graph, GraphBuilder, Kind, Node
from jitviz.ir.nesting import nodes_inside
from jitviz.lowering.core.handles import HandleTable, NamedKernel
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data
from jitviz.views.graph_table import GraphTable
from jitviz.views.lowered import generated

MOST_FUSED_NAMES = 3
LONGEST_TITLE = 22
_UNKNOWN = ArrayType("onnx", "", None)
_CONVERSIONS = frozenset(
    ("QuantizeLinear", "DequantizeLinear", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
) | {"DynamicQuantizeLinear"}


def whole_method(table: HandleTable, method: str) -> Data:
    graph, kernels = table.graphs[method], table.kernels_of(method)
    handles = [handle for handle, place in table.places.items() if place.method == method]
    lowered = GraphTable(kernel_graph(table, method)).read()[0]
    helpers = _helpers(kernels)
    for position, kernel in enumerate(kernels):
        if position not in helpers and (detail := _fused_ops(table, kernel)):
            lowered["notes"].append((position, {"detail": detail}))
    return _method(table, method, graph, handles, kernels) | {"lowered": lowered}


def some_kernels(table: HandleTable, method: str, kernels: list[NamedKernel]) -> Data:
    """These kernels with their handles and lines, and no graphs."""
    handles = sorted({handle for kernel in kernels for handle in kernel.handles})
    lowered = GraphTable(Graph()).read()[0]
    return _method(table, method, Graph(), handles, kernels) | {"lowered": lowered}


def _method(
    table: HandleTable, method: str, graph: Graph, handles: list[int], kernels: list[NamedKernel]
) -> Data:
    traced = GraphTable(graph)
    nodes = [table.node(handle) for handle in handles]
    stacks = [traced.sources.index(node.stack) for node in nodes]
    # The id of the node that is drawn for each: a branch's ops lie in their `If`.
    boxes = {inner: node.id for node in graph.nodes for inner in [node, *nodes_inside(node)]}
    # Before the traced graph is read, since it adds the breaks' lines to that graph's sources.
    compiled = table.compiled and generated.data_of(table.compiled, kernels, traced, bool(graph))
    return {
        "name": clean(method),
        "compiled": compiled,
        "traced": traced.read()[0],
        "handles": {
            "id": handles,
            "node": [boxes.get(node, -1) for node in nodes],
            "op": [clean(node.op) for node in nodes],
            "label": [clean(node.label or "") for node in nodes],
            "scope": [clean(node.scope.path) for node in nodes],
            "stack": stacks,
            "fate": [table.fates[handle] for handle in handles],
        },
        "parts": _parts(graph, dict(zip(nodes, handles, strict=True))),
        "kernels": {
            "name": [clean(kernel.name) for kernel in kernels],
            "op": [clean(kernel.op_type) for kernel in kernels],
            "handles": [kernel.handles for kernel in kernels],
            "leading": [table.leading(kernel.handles) for kernel in kernels],
            "helpers": sorted(_helpers(kernels)),
            "precision": [clean(kernel.precision) for kernel in kernels],
        },
    }


def kernel_graph(table: HandleTable, method: str) -> Graph:
    """Node `n` is the method's kernel `n`. It lies in the innermost scope around its handles."""
    source = table.graphs[method]
    builder = GraphBuilder(source)
    graph = builder.graph
    own = set(source.nodes)
    kernels = table.kernels_of(method)
    # Only the last kernel of a decomposed op is known to give that op's shape.
    working = [(at, k) for at, k in enumerate(kernels) if k.op_type != "DequantizeLinear"]
    ends = {handle: at for at, kernel in working for handle in kernel.handles}
    for kernel, host in zip(kernels, kernels if table.compiled else _hosts(kernels), strict=True):
        handles = [handle for handle in kernel.handles if table.node(handle) in own]
        nodes = [node for node in map(table.node, host.handles) if node in own]
        shared = [set(node.scope.lineage()) for node in nodes] or [{source.root}]
        builder.scope = max(set.intersection(*shared), key=lambda scope: scope.id)
        builder.stack = table.leading_node(handles).stack if handles else None
        done = [table.node(h) for h in handles if ends.get(h, 0) <= len(graph)]
        types = [node.outputs[0].type for node in done if node.outputs] or [_UNKNOWN]
        reads = tuple(graph.nodes[earlier].outputs[0] for earlier in kernel.reads)
        builder.add(_title(kernel), reads, types=types[-1:])
    return builder.finish()


def _title(kernel: NamedKernel) -> str:
    """Inductor names a kernel after all its ops, which makes a box wider than its column."""
    start, fused, _ = kernel.op_type.partition("_fused_")
    is_long = bool(fused) and len(kernel.op_type) > LONGEST_TITLE
    return f"{start}_fused" if is_long and start.startswith(("cpp", "triton")) else kernel.op_type


def _hosts(kernels: Sequence[NamedKernel]) -> list[NamedKernel]:
    """For each kernel, the one in whose scope it is drawn.

    One that many layers share, as a size or a mask is, goes with its first reader. In the scope of
    its own handles it would cut that reader's layer in two.
    """
    hosts = list(kernels)
    for at in reversed(range(len(kernels))):
        for earlier in kernels[at].reads if hosts[at].handles else ():
            if max(hosts[at].handles) < max(hosts[earlier].handles, default=0):
                hosts[earlier] = hosts[at]
    return hosts


def _helpers(kernels: Sequence[NamedKernel]) -> set[int]:
    """The positions of kernels that only convert data for others that have the same handles."""
    converts = [kernel.op_type in _CONVERSIONS for kernel in kernels]
    working = {h for at, kernel in enumerate(kernels) if not converts[at] for h in kernel.handles}
    return {at for at, k in enumerate(kernels) if converts[at] and working.issuperset(k.handles)}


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
            elif owner and node.kind is Kind.OP:
                is_same_call = node.scope is owner.scope and node.site == owner.site
                if is_same_call:
                    found.setdefault(node.id, handles[owner])
    return sorted(found.items())


def _fused_ops(table: HandleTable, kernel: NamedKernel) -> str:
    ops = [node for node in map(table.node, kernel.handles) if node.kind is Kind.OP]
    names = [op_info(node.op).title for node in ops if not (node.outputs and node.is_view)]
    if len(names) < 2 and _title(kernel) == kernel.op_type:
        return ""
    if len(names) > MOST_FUSED_NAMES:
        names[MOST_FUSED_NAMES - 1 :] = [f"{len(names) - MOST_FUSED_NAMES + 1:,} more"]
    return clean(" + ".join(names))
