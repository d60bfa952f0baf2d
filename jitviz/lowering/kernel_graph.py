"""A method's kernels as a graph, for views."""

from jitviz.ir import NO_KWARGS, ArrayType, Graph, Kind, Node, Value
from jitviz.lowering.debug_info import BackendDebugInfo

_UNKNOWN = ArrayType("onnx", "", None)


def kernel_graph(info: BackendDebugInfo, method: str) -> Graph:
    """Node `n` is the method's kernel `n`. It lies in the innermost scope around its handles."""
    source = info._graphs[method]
    graph = Graph(source.name, scopes=source.scopes)
    own = set(source.nodes)
    kernels = [kernel for kernel in info._kernels if kernel.method == method]
    # Only the last kernel of a decomposed op is known to give that op's shape.
    ends = {
        handle: position
        for position, kernel in enumerate(kernels)
        if kernel.op_type != "DequantizeLinear"
        for handle in kernel.handles
    }
    for kernel in kernels:
        handles = [handle for handle in kernel.handles if info._places[handle].node in own]
        nodes = [info._places[handle].node for handle in handles]
        shared = [set(node.scope.lineage()) for node in nodes] or [{source.root}]
        scope = max(set.intersection(*shared), key=lambda scope: scope.id)
        stack = info._places[info._leading(handles)].node.stack if handles else None
        done = [info._places[h].node for h in handles if ends.get(h, 0) <= len(graph)]
        types = [node.outputs[0].type for node in done if node.outputs] or [_UNKNOWN]
        reads = tuple(graph.nodes[earlier].outputs[0] for earlier in kernel.reads)
        made = (Value(len(graph), 0, types[-1]),)
        node = Node(len(graph), Kind.OP, kernel.op_type, reads, NO_KWARGS, made, scope, stack)
        graph.nodes.append(node)
    return graph
