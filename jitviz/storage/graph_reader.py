"""Records to graphs. Nothing that a file says is believed before it is checked."""

from functools import lru_cache
from inspect import Parameter, Signature
from typing import Any, cast

from msgspec import msgpack

from jitviz.dialects.numpy.ops import function_named
from jitviz.dialects.torch_names import is_torch_array_op
from jitviz.errors import GraphError
from jitviz.ir import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    PARAMETER,
    ArrayType,
    Form,
    Graph,
    Kind,
    Layout,
    Node,
    Obstacle,
    Scope,
    ScopeKind,
    Stack,
    Value,
)
from jitviz.ir.signature import parameter_named
from jitviz.ir.tree import Branch
from jitviz.runtime.exported_ops import EXPORTED_OPS
from jitviz.storage.arrays import Deferred, StoredArray
from jitviz.storage.literals import Decoder
from jitviz.storage.records import MAX_NESTING, GraphRecord, NodeRecord, Tables, check
from jitviz.storage.sources import read_stacks
from jitviz.storage.trees import decode_tree

_KINDS = {kind.value: kind for kind in Kind}
_decode_node = msgpack.Decoder(NodeRecord).decode
_SOURCE_OPS = {INPUT: Kind.INPUT, PARAMETER: Kind.CONSTANT, CONSTANT: Kind.CONSTANT}


@lru_cache(maxsize=4096)
def _is_array_op(op: str) -> bool:
    # These two are looked up in their libraries' own tables, which need not be installed to view.
    if op.startswith(("scipy.special.", "onnx.")):
        return True
    return is_torch_array_op(op) or op in EXPORTED_OPS or function_named(op) is not None


class GraphReader:
    def __init__(self, tables: Tables, arrays: list[StoredArray]) -> None:
        self._arrays = arrays
        self._stacks = read_stacks(tables.sources, tables.stacks)
        self._types = [
            ArrayType(t.library, t.dtype, t.shape, t.itemsize, t.device, Form(t.form), t.dynamic)
            for t in tables.types
        ]

    def read(self, record: GraphRecord) -> Graph:
        graph = self._graph(record, depth=0)
        try:
            graph.verify()
        except GraphError as error:
            raise ValueError(str(error)) from error
        return graph

    def _stack(self, index: int | None) -> Stack | None:
        return None if index is None else self._stacks[index]

    def _graph(self, record: GraphRecord, depth: int) -> Graph:
        check(depth <= MAX_NESTING, f"subgraphs are nested more than {MAX_NESTING} deep")
        graph = Graph(record.name, scopes=self._scopes(record))
        nodes = graph.nodes
        literals = Decoder(self._arrays)
        literals.value_at = lambda node, index: nodes[node].outputs[index]
        for reason, node in record.obstacles:
            check(node is None or node < len(record.nodes), "an obstacle is at no node")
            graph.obstacles.append(Obstacle(reason, node))
        for item in record.nodes:
            nodes.append(self._node(_decode_node(item), graph, literals, depth))
            if cause := _why_it_cannot_run(nodes[-1], literals):
                graph.obstacles.append(Obstacle(cause, len(nodes) - 1))
            literals.unsaved.clear()
        self._attach_arrays(record, graph)
        _read_call(record, graph, literals)
        graph.obstacles = list(dict.fromkeys(graph.obstacles))
        return graph

    def _scopes(self, record: GraphRecord) -> list[Scope]:
        scopes: list[Scope] = []
        for index, item in enumerate(record.scopes):
            parent = None if item.parent is None else scopes[item.parent]
            kind, site = ScopeKind(item.kind), self._stack(item.call_site)
            scopes.append(Scope(index, parent, item.name, item.path, kind, item.type_name, site))
        return scopes

    def _node(self, item: NodeRecord, graph: Graph, literals: Decoder, depth: int) -> Node:
        node_id, decode, value_at = len(graph.nodes), literals.decode, literals.value_at
        outputs: list[Value] = []
        for index, (type_index, place) in enumerate(item.outputs):
            base = place and (outputs[place[1]] if place[0] == node_id else value_at(*place))
            outputs.append(Value(node_id, index, self._types[type_index], base))
        node = Node(
            node_id,
            _KINDS[item.kind],
            item.op,
            tuple([decode(argument) for argument in item.args]),
            {name: decode(argument) for name, argument in item.kwargs.items()} or NO_KWARGS,
            tuple(outputs),
            graph.scopes[item.scope],
            self._stack(item.stack),
            item.stage,
            item.time_ns,
            tuple([value_at(*place) for place in item.writes]),
            item.after,
            item.label,
            decode(item.expected),
            item.forward,
            item.error,
            tuple([self._graph(subgraph, depth + 1) for subgraph in item.subgraphs]),
            decode(item.imported),
        )
        if node.op in _SOURCE_OPS or node.kind in (Kind.INPUT, Kind.CONSTANT):
            fits = _SOURCE_OPS.get(node.op) is node.kind and len(outputs) == 1
            check(fits, "an input or constant is malformed")
        elif node.kind is Kind.ESCAPE:
            check(type(node.args[0]) is Value, "an escape reads no value")
        return node

    def _attach_arrays(self, record: GraphRecord, graph: Graph) -> None:
        arrays = Deferred()
        for node_id, index in record.arrays.items():
            check(graph.nodes[node_id].kind is Kind.CONSTANT, "an op has an array of its own")
            arrays[node_id] = self.array_for(graph.nodes[node_id].outputs[0], index)
        graph.arrays = cast(dict[int, Any], arrays)
        for node_id, item in record.layouts.items():
            partners = [item.repeats, item.overlaps and item.overlaps[0]]
            for other in (node_id, *partners):
                check(other is None or graph.nodes[other].op in _SOURCE_OPS, "an op has a layout")
            check(item.repeats is None or item.repeats < node_id, "an input repeats a later one")
            layout = Layout(item.strides, item.storage_offset, item.repeats, item.overlaps)
            graph.layouts[node_id] = layout

    def array_for(self, value: Value, index: int) -> StoredArray:
        array = self._arrays[index]
        is_tensor = array.record.library == "torch"
        check(is_tensor == (value.type.library == "torch"), "an array is of another library")
        return array


def _why_it_cannot_run(node: Node, literals: Decoder) -> str | None:
    if node.op in _SOURCE_OPS or node.kind is Kind.ESCAPE:
        return None
    if not _is_array_op(node.op):
        return f"{node.op} is not an array op, and a file may run nothing else"
    if literals.unsaved:
        return f"{node.op} takes {literals.unsaved[0].text}, which a file cannot hold"
    return next((item.reason for graph in node.subgraphs for item in graph.obstacles), None)


def _read_call(record: GraphRecord, graph: Graph, literals: Decoder) -> None:
    parameters = [
        parameter_named(name, kind, literals.decode(*default) if default else Parameter.empty)
        for name, kind, default in record.signature
    ]
    graph.signature = Signature(parameters)
    for name, tree in record.arguments.items():
        graph.arguments[name] = decode_tree(tree, literals, True)
    literals.unsaved.clear()  # an argument that was not saved matches nothing, which is enough
    if record.result is not None:
        graph.result = decode_tree(record.result, literals, False)
    for tree in record.updates:
        branch = decode_tree(tree, literals, False)
        check(isinstance(branch, Branch), "an update is not a container")
        graph.updates.append(cast(Branch, branch))
    for name, place in record.side_results.items():
        graph.side_results[name] = literals.value_at(*place)
    if literals.unsaved:
        reason = f"the call gives back {literals.unsaved[0].text}, which a file cannot hold"
        graph.obstacles.append(Obstacle(reason))
