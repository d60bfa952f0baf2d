"""Graphs with their bodies in their nodes' places: what the inlined and the unrolled one share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from jitviz.dialects import op_info
from jitviz.ir import (
    NO_KWARGS,
    Array,
    ArrayType,
    Graph,
    GraphBuilder,
    Kind,
    Node,
    Scope,
    ScopeKind,
    Stack,
    Value,
    map_values,
)
from jitviz.ir.nesting import Nesting, Rounds, name_of
from jitviz.ir.scope import join_path
from jitviz.ir.tree import Branch, Tree
from jitviz.runtime.value_store import ValueStore
from jitviz.storage.arrays import Deferred, undisturbed


class Called(NamedTuple):
    """What a scope of a flat graph is a copy of."""

    graph: Graph
    scope: Scope
    rounds: Rounds


@dataclass(eq=False)
class Visit:
    """One graph while it is copied. `values` leads to copies, or to a port's literal."""

    graph: Graph
    scope: Scope
    rounds: Rounds = ()
    stage: int = 0
    stack: Stack | None = None  # for nodes that have none
    outer_path: str = ""
    values: dict[Value, Any] = field(default_factory=dict)
    scopes: dict[Scope, Scope] = field(default_factory=dict)

    def mapped(self, argument: Any) -> Any:
        return map_values(argument, self.values.__getitem__)


class Flat(ABC):
    """`graph` has no order but the running one, so analyses and views take it like any other.

    Its nodes' ids are called positions. `origins` has, by position, the node that each stands for.
    """

    def __init__(self, nesting: Nesting) -> None:
        self.nesting = nesting
        self.origins: list[Node] = []
        self.rounds: list[Rounds] = []
        self.called: dict[Scope, Called] = {}
        # For each node, by the rounds in which it is there: its last position.
        self.positions: dict[Node, dict[Rounds, int]] = {}
        self.visits: dict[tuple[Graph, Rounds], Visit] = {}
        self._builder = GraphBuilder(nesting.graph.name)
        self.graph = self._builder.graph
        self._arrays: dict[int, Array] = {}

    def _build(self) -> None:
        source, graph = self.nesting.graph, self.graph
        graph.root.type_name, graph.root.path = source.root.type_name, source.root.path
        self.top = Visit(source, graph.root)
        self._copy_graph(self.top)
        graph.arrays = cast(dict[int, Array], Deferred(self._arrays))
        graph.signature = source.signature
        graph.arguments = {name: self._tree(tree) for name, tree in source.arguments.items()}
        graph.result = source.result and self._tree(source.result)
        graph.updates = [cast(Branch, self._tree(branch)) for branch in source.updates]
        graph.side_results = self.top.mapped(source.side_results)
        graph.obstacles = [
            item
            if item.node is None
            else item._replace(node=self.position(source.nodes[item.node]))
            for item in source.obstacles
        ]
        self._builder.finish()
        self.ids = [self.nesting.ids[node] for node in self.origins]

    def position(self, node: Node, rounds: Rounds = ()) -> int:
        return self.positions[node][rounds]

    def store_like(self, source: ValueStore) -> ValueStore:
        """A store of the inputs and weights of `source`, and of the weights inside bodies."""
        store = _Store(self.graph, is_weightless=source.is_weightless, checking=source.checking)
        store.source, store.flat = source, self
        weights = {
            node.outputs[0]: self._arrays[node.id]
            for node in self.graph.parameters
            if node.id in self._arrays and self.origins[node.id] in self.nesting.holder
        }
        store.originals = cast(Any, Deferred(self._by_copy(source.originals) | weights))
        return store

    def _by_copy(self, arrays: Mapping[Value, Array]) -> dict[Value, Array]:
        return {self.top.values[value]: array for value, array in undisturbed(arrays).items()}

    @abstractmethod
    def _expand(self, node: Node, visit: Visit) -> None:
        """Add what stands for a node with subgraphs, and its outputs to the visit's values."""

    def _copy_graph(self, visit: Visit) -> None:
        """The inputs of a body are among the visit's values already."""
        visit.scopes[visit.graph.root] = visit.scope
        self.called[visit.scope] = Called(visit.graph, visit.graph.root, visit.rounds)
        self.visits[visit.graph, visit.rounds] = visit
        for node in visit.graph.nodes:
            if node.subgraphs:
                self._expand(node, visit)
            elif node.kind is not Kind.INPUT or visit is self.top:
                self._copy(node, visit)

    def _copy(self, node: Node, visit: Visit) -> None:
        args, kwargs = visit.mapped((node.args, dict(node.kwargs)))
        made = self._copy_as(node, visit, self._scope(node.scope, visit), args, kwargs)
        if node.id in visit.graph.arrays:
            self._arrays[made.id] = undisturbed(visit.graph.arrays)[node.id]

    def _copy_as(
        self, node: Node, visit: Visit, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Node:
        made = self._add(
            node,
            visit,
            scope,
            node.op,
            args,
            [value.type for value in node.outputs],
            kwargs=kwargs or NO_KWARGS,
            kind=node.kind,
            writes=visit.mapped(node.writes),
            time_ns=node.time_ns,
            label=node.label,
            expected=node.expected,
            error=node.error,
            subgraphs=node.subgraphs,
            imported=node.imported,
        )
        visit.values.update(zip(node.outputs, made.outputs, strict=True))
        for value, copy in zip(node.outputs, made.outputs, strict=True):
            copy.base = value.base and visit.values[value.base].buffer
        if node.forward is not None:
            made.forward = self.positions[visit.graph.nodes[node.forward]].get(visit.rounds)
        return made

    def _add(
        self,
        origin: Node,
        visit: Visit,
        scope: Scope,
        op: str,
        args: tuple[Any, ...],
        types: list[ArrayType],
        **fields: Any,
    ) -> Node:
        builder = self._builder
        builder.scope, builder.stack = scope, origin.stack or visit.stack
        made = builder.add(op, args, types=types, stage=max(origin.stage, visit.stage), **fields)
        self.origins.append(origin)
        self.rounds.append(visit.rounds)
        self.positions.setdefault(origin, {})[visit.rounds] = made.id
        return made

    def _frame(self, node: Node, visit: Visit) -> Scope:
        """The scope around a node's bodies. It adds nothing to their paths."""
        outer, title = self._scope(node.scope, visit), op_info(node.op).title
        return self.graph.add_scope(outer, title, ScopeKind.NAMED, "", node.stack, outer.path)

    def _enter(self, node: Node, body: Graph, outer: Visit, frame: Scope, rounds: Rounds) -> Visit:
        scope = self.graph.add_scope(frame, name_of(body), ScopeKind.NAMED, "", node.stack)
        return self._visit(node, body, outer, scope, rounds)

    def _visit(self, node: Node, body: Graph, outer: Visit, scope: Scope, rounds: Rounds) -> Visit:
        modules = (item for item in node.scope.lineage() if item.kind is ScopeKind.MODULE)
        path = next((item.path for item in modules), outer.outer_path)
        return Visit(
            body, scope, rounds, max(node.stage, outer.stage), node.stack or outer.stack, path
        )

    def _scope(self, scope: Scope, visit: Visit) -> Scope:
        """A module keeps its path, which starts from the model also inside a body."""
        if scope in visit.scopes:
            return visit.scopes[scope]
        for inner in reversed([item for item in scope.lineage() if item not in visit.scopes]):
            assert inner.parent is not None
            parent, is_module = visit.scopes[inner.parent], inner.kind is ScopeKind.MODULE
            if is_module and f"{visit.outer_path}.".startswith(f"{inner.path}."):
                visit.scopes[inner] = parent  # the node itself lies in it
                continue
            is_kept = is_module or visit is self.top
            path = inner.path if is_kept else join_path(parent.path, inner.name)
            made = visit.scopes[inner] = self.graph.add_scope(
                parent, inner.name, inner.kind, inner.type_name, inner.call_site, path
            )
            self.called[made] = Called(visit.graph, inner, visit.rounds)
        return visit.scopes[scope]

    def _tree(self, tree: Tree) -> Tree:
        if isinstance(tree, Branch):
            return replace(tree, children={k: self._tree(v) for k, v in tree.children.items()})
        return self.top.values[tree] if isinstance(tree, Value) else tree


class _Store(ValueStore):
    """It asks the run's own store whether an input or weight is still as it was."""

    source: ValueStore
    flat: Flat

    def is_intact(self, value: Value) -> bool:
        origin = self.flat.origins[value.node]
        if origin in self.flat.nesting.holder:
            return value in self.originals
        return self.source.is_intact(origin.outputs[0])

    def require_values(self, target: Node) -> None:
        self.source.require_values(self._outermost(target))

    def original(self, node: Node, target: Node) -> Array:
        origin = self.flat.origins[node.id]
        if origin in self.flat.nesting.holder:
            return super().original(node, self._outermost(target))
        return self.source.original(origin, self._outermost(target))

    def _outermost(self, node: Node) -> Node:
        return self.flat.nesting.outermost(self.flat.origins[node.id])
