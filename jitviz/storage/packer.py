"""Graphs, arrays and literals to the parts of one container, in which they share their tables."""

from msgspec import Raw, msgpack

from jitviz.container import Part
from jitviz.dialects import op_info
from jitviz.errors import FormatError
from jitviz.ir import CONSTANT, ArrayType, Graph, Node, Origin, Scope, SourceFile, Stack, Value
from jitviz.storage import records
from jitviz.storage.arrays import ArrayWriter, undisturbed
from jitviz.storage.literals import Encoder
from jitviz.storage.records import MAX_NODES, Encoded, GraphRecord, Obstacles, reference, storable
from jitviz.storage.trees import TreeEncoder

COMPRESSED = ("tables", "content")
# A larger constant may be a weight that the function took from a global variable.
MAX_WEIGHTLESS_CONSTANT = 8
# The user's files are stored whole. Of a package's, this many lines on each side of a frame.
_CONTEXT = 10
_PORTABLE_CONTEXT = 2  # of every file


class Packer:
    """Add graphs and literals, put what those calls return into some content, and take `parts`.

    With `strict`, a literal that cannot be stored is an error, and not a stand-in. What is
    `portable` has no times, no folder names and little source, so each run writes the same.
    """

    def __init__(self, strict: bool = False, portable: bool = False) -> None:
        self._portable = portable
        self.arrays = ArrayWriter()
        self._literals = Encoder(self.arrays, strict=strict)
        self._in_graphs = Encoder(self.arrays, takes_arrays=False)
        self._stacks = _StackWriter(portable)
        self._types: dict[ArrayType, int] = {}
        self._graphs: list[GraphRecord] = []

    def graph(self, graph: Graph, *, weights: bool = True, arrays: bool = True) -> int:
        """Without `weights` only the smallest constants are kept; without `arrays`, none."""
        self._graphs.append(self._graph(graph, weights, arrays))
        return len(self._graphs) - 1

    def literal(self, item: object) -> Encoded:
        return self._literals.encode(item)

    def parts(self, content: object) -> dict[str, Part]:
        """They are views of the arrays, so write them out before any array changes."""
        memories, parts = self.arrays.lay_out()
        stacks, types = self._stacks, [records.TypeRecord(*item) for item in self._types]
        tables = records.Tables(
            memories, self.arrays.records, stacks.sources(), stacks.records, types, self._graphs
        )
        return {"tables": msgpack.encode(tables), "content": msgpack.encode(content), **parts}

    def _graph(self, graph: Graph, weights: bool, arrays: bool) -> GraphRecord:
        if len(graph) > MAX_NODES:
            raise FormatError(f"cannot store {len(graph):,} nodes: the limit is {MAX_NODES:,}")
        trees, encode = TreeEncoder(self._in_graphs), self._in_graphs.encode
        obstacles = [(storable(reason), node) for reason, node in graph.obstacles]
        return GraphRecord(
            storable(graph.name),
            [self._scope(scope) for scope in graph.scopes],
            [Raw(msgpack.encode(self._node(node, weights, arrays))) for node in graph.nodes],
            self._own_arrays(graph, weights, obstacles) if arrays else {},
            {node: records.LayoutRecord(*layout) for node, layout in graph.layouts.items()},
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

    def _scope(self, scope: Scope) -> records.ScopeRecord:
        parent = scope.parent.id if scope.parent else None
        name, path = storable(scope.name), storable(scope.path)
        site = self._stacks.add(scope.call_site)
        return records.ScopeRecord(parent, name, path, scope.kind, scope.type_name, site)

    def _node(self, node: Node, weights: bool, arrays: bool) -> records.NodeRecord:
        encode, types = self._in_graphs.encode, self._types
        return records.NodeRecord(
            node.kind,
            node.op,
            [encode(item) for item in node.args],
            {name: encode(item) for name, item in node.kwargs.items()},
            [(types.setdefault(value.type, len(types)), _base_of(value)) for value in node.outputs],
            node.scope.id,
            self._stacks.add(node.stack),
            node.stage,
            0 if self._portable else node.time_ns,
            [reference(value) for value in node.writes],
            node.after,
            node.label and storable(node.label),
            encode(node.expected),
            node.forward,
            node.error and storable(node.error),
            [self._graph(subgraph, weights, arrays) for subgraph in node.subgraphs],
            encode(node.imported),
        )

    def _own_arrays(self, graph: Graph, weights: bool, obstacles: Obstacles) -> dict[int, int]:
        with_grad: set[Value] = set()
        with_storage: set[Value] = set()
        for node in graph.nodes:
            if (info := op_info(node.op)).reads_grad or info.addresses_storage:
                read = with_grad if info.reads_grad else with_storage
                read.update(value.buffer for value in node.operands)
        indices = {}
        for node_id, array in undisturbed(graph.arrays).items():
            node = graph.nodes[node_id]
            value = node.outputs[0]
            if not weights and (node.op != CONSTANT or value.type.size > MAX_WEIGHTLESS_CONSTANT):
                continue
            if (index := self.arrays.add(array)) is None:
                name = storable(node.label or "an array")
                obstacles.append((f"{name} is of a kind that a file cannot hold", node_id))
                continue
            indices[node_id] = index
            if weights and value.buffer in with_grad:
                self.arrays.add_grad(index)
            if weights and value.buffer in with_storage:
                self.arrays.add_storage(index)
        return indices


def _base_of(value: Value) -> records.Reference | None:
    return None if value.base is None else reference(value.base)


class _StackWriter:
    """Call stacks, with the source lines that let another machine show them."""

    def __init__(self, portable: bool) -> None:
        self._portable = portable
        self.records: list[records.StackRecord] = []
        self._indices: dict[Stack, int] = {}
        self._sources: dict[SourceFile, tuple[int, set[int]]] = {}

    def add(self, stack: Stack | None) -> int | None:
        new = []
        while stack is not None and stack not in self._indices:
            new.append(stack)
            stack = stack.caller
        index = None if stack is None else self._indices[stack]
        for item in reversed(new):
            source, line, function = item.frame
            line = max(line or 0, 0)  # generated code has none
            number, lines = self._sources.setdefault(source, (len(self._sources), set()))
            lines.add(line)
            self.records.append(records.StackRecord(number, line, storable(function), index))
            index = self._indices[item] = len(self.records) - 1
        return index

    def sources(self) -> list[records.SourceRecord]:
        return [
            _source(source, lines, self._portable) for source, (_, lines) in self._sources.items()
        ]


def _source(source: SourceFile, used: set[int], portable: bool) -> records.SourceRecord:
    lines, context = source.lines, _PORTABLE_CONTEXT if portable else _CONTEXT
    if portable or source.origin is not Origin.USER:
        near = {line + step for line in used for step in range(-context, context + 1)}
        lines = [text if at in near else "\n" for at, text in enumerate(lines[: max(near)], 1)]
    path, title = storable(source.title if portable else source.path), storable(source.title)
    return records.SourceRecord(path, title, source.origin, list(map(storable, lines)))
