"""A container's parts back to graphs and literals. Nothing is believed before it is checked."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from inspect import Parameter, Signature
from typing import Any, TypeVar, cast

from msgspec import msgpack
from msgspec.structs import astuple

from jitviz import ir
from jitviz.container import Container
from jitviz.dialects import LIBRARIES, find_library, op_info
from jitviz.errors import GraphError
from jitviz.ir import Graph, Kind, Node, Obstacle, Scope, Stack, Value
from jitviz.ir.devices import recorded_devices
from jitviz.ir.tree import Branch, parameter_named
from jitviz.runtime.exported_ops import EXPORTED_OPS
from jitviz.storage.arrays import Deferred, StoredArray, blaming, check_library, read_arrays
from jitviz.storage.literals import Decoder
from jitviz.storage.records import MAX_NESTING, Encoded, GraphRecord, NodeRecord, Tables, check
from jitviz.storage.trees import decode_tree

T = TypeVar("T")

_decode_node = msgpack.Decoder(NodeRecord).decode
_SOURCE_OPS = {ir.INPUT: Kind.INPUT, ir.PARAMETER: Kind.CONSTANT, ir.CONSTANT: Kind.CONSTANT}


@lru_cache(maxsize=4096)
def _is_array_op(op: str) -> bool:
    return op in EXPORTED_OPS or (find_library(op) is not None and op_info(op).is_array_op)


@contextmanager
def _collection_paused() -> Iterator[None]:
    """A graph has no cycles, and collections that walk it as it grows would double its time."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


class Unpacker:
    """Reads what a `Packer` wrote. Malformed data raises `FormatError`."""

    def __init__(self, source: Container) -> None:
        self._container = source
        tables = source.decode("tables", Tables)
        self._graphs = tables.graphs
        with self.checking():
            self.arrays = read_arrays(source, tables.memories, tables.arrays)
            # Each is given its lines, so that a path in a file is never opened.
            files = [ir.SourceFile(*astuple(item)) for item in tables.sources]
            self._stacks: list[Stack] = []
            for item in tables.stacks:
                frame = ir.Frame(files[item.source], item.line, item.function)
                self._stacks.append(Stack(frame, self._stack(item.caller)))
            for kind in tables.types:
                check_library(kind.library)
        self.types = [ir.ArrayType(*astuple(kind)) for kind in tables.types]
        self._literals = Decoder(self.arrays)

    def checking(self) -> AbstractContextManager[None]:
        """Any other exception in the block becomes a `FormatError` that blames the file."""
        return blaming(self._container.name)

    def content(self, schema: type[T]) -> T:
        return self._container.decode("content", schema)

    def literal(self, item: Encoded) -> Any:
        with self.checking():
            return self._literals.decode(item)

    def graph(self, index: int) -> Graph:
        with self.checking(), _collection_paused():
            graph = self._graph(self._graphs[index], depth=0)
            try:
                graph.verify()
            except GraphError as error:
                raise ValueError(str(error)) from error
        return graph

    def _stack(self, index: int | None) -> Stack | None:
        return None if index is None else self._stacks[index]

    def _graph(self, record: GraphRecord, depth: int) -> Graph:
        check(depth <= MAX_NESTING, f"subgraphs are nested more than {MAX_NESTING} deep")
        scopes: list[Scope] = []
        for at, scope in enumerate(record.scopes):
            parent = None if scope.parent is None else scopes[scope.parent]
            kind, site = scope.kind, self._stack(scope.call_site)
            scopes.append(Scope(at, parent, scope.name, scope.path, kind, scope.type_name, site))
        graph = Graph(record.name, scopes=scopes)
        nodes = graph.nodes
        literals = Decoder(self.arrays)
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

    def _node(self, item: NodeRecord, graph: Graph, literals: Decoder, depth: int) -> Node:
        node_id, decode, value_at = len(graph.nodes), literals.decode, literals.value_at
        outputs: list[Value] = []
        for index, (type_index, place) in enumerate(item.outputs):
            base = place and (outputs[place[1]] if place[0] == node_id else value_at(*place))
            outputs.append(Value(node_id, index, self.types[type_index], base))
        node = Node(
            node_id,
            item.kind,
            item.op,
            tuple([decode(argument) for argument in item.args]),
            {name: decode(argument) for name, argument in item.kwargs.items()} or ir.NO_KWARGS,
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
        if (devices := recorded_devices(node)) is not None:
            is_text = type(devices) is tuple and set(map(type, devices)) == {str}
            check(is_text and len(devices) == len(outputs) + 1, "a node's devices are malformed")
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
        graph.arrays = cast(dict[int, ir.Array], arrays)
        for node_id, item in record.layouts.items():
            partners = [item.repeats, item.overlaps and item.overlaps[0]]
            for other in (node_id, *partners):
                check(other is None or graph.nodes[other].op in _SOURCE_OPS, "an op has a layout")
            check(item.repeats is None or item.repeats < node_id, "an input repeats a later one")
            graph.layouts[node_id] = ir.Layout(*astuple(item))

    def array_for(self, value: Value, index: int) -> StoredArray:
        array = self.arrays[index]
        library = LIBRARIES[value.type.library]
        fits = array.record.library == (library.borrows_arrays or library.name)
        check(fits, "an array is of another library")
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
    graph.side_results = {name: literals.value_at(*at) for name, at in record.side_results.items()}
    if literals.unsaved:
        reason = f"the call gives back {literals.unsaved[0].text}, which a file cannot hold"
        graph.obstacles.append(Obstacle(reason))
