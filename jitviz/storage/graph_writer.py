"""Graphs to records."""

from typing import Any

from msgspec import Raw, msgpack

from jitviz.errors import FormatError
from jitviz.ir import CONSTANT, ArrayType, Graph, Node, Scope, Value
from jitviz.storage.arrays import ArrayWriter, undisturbed
from jitviz.storage.literals import Encoder
from jitviz.storage.records import (
    MAX_NODES,
    GraphRecord,
    LayoutRecord,
    NodeRecord,
    Reference,
    ScopeRecord,
    TypeRecord,
    storable,
)
from jitviz.storage.sources import StackWriter
from jitviz.storage.trees import TreeEncoder

# A larger constant may be a weight that the function took from a global variable.
MAX_WEIGHTLESS_CONSTANT = 8
_READING_GRAD = ("torch.has_grad", "torch.accumulate_grad")
_READING_STORAGE = ("aten.as_strided", "torch.set_storage")


def reference(value: Value) -> Reference:
    return value.node, value.index


def _base_of(value: Value) -> Reference | None:
    return None if value.base is None else reference(value.base)


class GraphWriter:
    def __init__(self, arrays: ArrayWriter) -> None:
        self.stacks = StackWriter()
        self._arrays = arrays
        self._literals = Encoder(arrays, strict=False)
        self._literals.takes_arrays = False
        self._types: dict[ArrayType, int] = {}

    def types(self) -> list[TypeRecord]:
        return [TypeRecord(*item) for item in self._types]  # type: ignore[arg-type]

    def write(self, graph: Graph, weights: bool, arrays: bool) -> GraphRecord:
        if len(graph) > MAX_NODES:
            raise FormatError(f"cannot store {len(graph):,} nodes: the limit is {MAX_NODES:,}")
        trees, encode = TreeEncoder(self._literals), self._literals.encode
        obstacles: list[Any] = [(storable(reason), node) for reason, node in graph.obstacles]
        return GraphRecord(
            storable(graph.name),
            [self._scope(scope) for scope in graph.scopes],
            [Raw(msgpack.encode(self._node(node, weights, arrays))) for node in graph.nodes],
            self._own_arrays(graph, weights, obstacles) if arrays else {},
            {node: LayoutRecord(*layout) for node, layout in graph.layouts.items()},
            [
                (item.name, item.kind, [] if item.default is item.empty else [encode(item.default)])
                for item in graph.signature.parameters.values()
            ],
            {name: trees.encode(tree, True) for name, tree in graph.arguments.items()},
            None if graph.result is None else trees.encode(graph.result, False),
            [trees.encode(branch, False) for branch in graph.updates],
            {storable(name): reference(value) for name, value in graph.side_results.items()},
            obstacles,
        )

    def _scope(self, scope: Scope) -> ScopeRecord:
        return ScopeRecord(
            scope.parent.id if scope.parent else None,
            storable(scope.name),
            storable(scope.path),
            scope.kind,
            scope.type_name,
            self.stacks.add(scope.call_site),
        )

    def _node(self, node: Node, weights: bool, arrays: bool) -> NodeRecord:
        encode, types = self._literals.encode, self._types
        return NodeRecord(
            node.kind,
            node.op,
            [encode(item) for item in node.args],
            {name: encode(item) for name, item in node.kwargs.items()},
            [(types.setdefault(value.type, len(types)), _base_of(value)) for value in node.outputs],
            node.scope.id,
            self.stacks.add(node.stack),
            node.stage,
            node.time_ns,
            [reference(value) for value in node.writes],
            node.after,
            node.label and storable(node.label),
            encode(node.expected),
            node.forward,
            node.error and storable(node.error),
            [self.write(subgraph, weights, arrays) for subgraph in node.subgraphs],
            encode(node.imported),
        )

    def _own_arrays(self, graph: Graph, weights: bool, obstacles: list[Any]) -> dict[int, int]:
        with_grad, with_storage = _read_by(graph, _READING_GRAD), _read_by(graph, _READING_STORAGE)
        indices = {}
        for node_id, array in undisturbed(graph.arrays).items():
            node = graph.nodes[node_id]
            value = node.outputs[0]
            if not weights and (node.op != CONSTANT or value.type.size > MAX_WEIGHTLESS_CONSTANT):
                continue
            index = self._arrays.add(array)
            if index is None:
                name = storable(node.label or "an array")
                obstacles.append((f"{name} is of a kind that a file cannot hold", node_id))
                continue
            indices[node_id] = index
            if weights and value.buffer in with_grad:
                self._arrays.add_grad(index)
            if weights and value.buffer in with_storage:
                self._arrays.add_storage(index)
        return indices


def _read_by(graph: Graph, ops: tuple[str, ...]) -> set[Value]:
    readers = [node for node in graph.nodes if node.op.startswith(ops)]
    return {value.buffer for node in readers for value in node.operands}
