"""The graph: what ran, in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from inspect import Signature
from textwrap import indent
from typing import Any, NamedTuple

from jitviz.errors import GraphError, UsageError
from jitviz.ir.devices import Clock
from jitviz.ir.node import PARAMETER, Array, Kind, Node, Value
from jitviz.ir.printing import format_node
from jitviz.ir.scope import Scope, ScopeKind, join_path
from jitviz.ir.source import Stack
from jitviz.ir.tree import Branch, Tree, tree_values


class Layout(NamedTuple):
    """How an input or parameter lay in memory. Other nodes are named by id."""

    strides: tuple[int, ...]
    storage_offset: int = 0
    repeats: int | None = None  # an earlier input that was the very same object
    overlaps: tuple[int, int] | None = None  # an earlier input, and the distance in bytes


class Obstacle(NamedTuple):
    """A reason why the graph replays on no input."""

    reason: str
    node: int | None = None


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in the order they ran. A node's id is its index.

    While a trace runs, `nodes` and `scopes` only grow, so another thread may read a prefix.

    >>> [node.op for node in jv.trace(np.negative, np.ones(2)).graph]
    ['input', 'numpy.negative']
    """

    name: str = ""
    nodes: list[Node] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)
    # The array of each parameter and constant node.
    arrays: dict[int, Array] = field(default_factory=dict)
    layouts: dict[int, Layout] = field(default_factory=dict)
    # How a call binds to `arguments`, which holds only the arguments that were given.
    signature: Signature = field(default_factory=Signature)
    arguments: dict[str, Tree] = field(default_factory=dict)
    result: Tree | None = None
    # The new contents of each container among the arguments that the call changed.
    updates: list[Branch] = field(default_factory=list)
    # Further results by name: state that was rebound, gradients, what a block left alive.
    side_results: dict[str, Value] = field(default_factory=dict)
    obstacles: list[Obstacle] = field(default_factory=list)
    clock: Clock = Clock.LAUNCH  # of the times of the ops that ran on an accelerator

    def __post_init__(self) -> None:
        if not self.scopes:
            self.scopes.append(Scope(0, None, self.name, "", ScopeKind.ROOT))

    @property
    def root(self) -> Scope:
        return self.scopes[0]

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.kind is Kind.INPUT]

    @property
    def parameters(self) -> list[Node]:
        return [node for node in self.nodes if node.op == PARAMETER]

    @property
    def returned(self) -> list[Value]:
        """The values that a caller gets: the result's and the updates'."""
        trees = [self.result, *self.updates]
        return list(dict.fromkeys(value for tree in trees for _, value in tree_values(tree)))

    @property
    def outputs(self) -> list[Value]:
        """Every value that outlives a run: those returned, and the side results."""
        return list(dict.fromkeys([*self.returned, *self.side_results.values()]))

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def peek(self, node_id: int) -> Node:
        """A node to look at. A graph that is being recorded makes one for the occasion."""
        return self.nodes[node_id]

    def between(self, start: int, stop: int) -> list[Node]:
        """The nodes with these ids, as far as there are any."""
        return self.nodes[start:stop]

    def node(self, node_id: int) -> Node:
        """The node with an id that a user gave.

        >>> jv.trace(np.negative, np.ones(2)).graph.node(1).op
        'numpy.negative'
        """
        if not hasattr(node_id, "__index__") or not 0 <= node_id < len(self.nodes):
            raise UsageError(f"no node {node_id!r}: ids run from 0 to {len(self.nodes) - 1}")
        return self.nodes[node_id]

    def add_scope(
        self,
        parent: Scope,
        name: str,
        kind: ScopeKind,
        type_name: str = "",
        call_site: Stack | None = None,
        path: str | None = None,
    ) -> Scope:
        path = join_path(parent.path, name) if path is None else path
        scope = Scope(len(self.scopes), parent, name, path, kind, type_name, call_site)
        self.scopes.append(scope)
        return scope

    def add_side_result(self, name: str, value: Value) -> None:
        """Add a side result, and number it if its name is taken."""
        if self.side_results.setdefault(name, value) is not value:
            self.side_results[f"{name} ({value})"] = value

    def ancestors(self, node_ids: Iterable[int]) -> set[int]:
        """These nodes and all that feed them."""
        found, pending = set(), list(node_ids)
        while pending:
            if (node_id := pending.pop()) not in found:
                found.add(node_id)
                pending += self.nodes[node_id].inputs
        return found

    def verify(self) -> None:
        """Raise `GraphError` at the first rule that the graph breaks.

        >>> jv.trace(np.negative, np.ones(2)).graph.verify()
        """
        for index, scope in enumerate(self.scopes):
            parent = scope.parent
            nested = parent is not None and parent.id < index and self._owns_scope(parent)
            if scope.id != index or nested != (index > 0):
                raise GraphError(f"scope {index} ({scope.path!r}) is out of place")
        for index, node in enumerate(self.nodes):
            if fault := self._fault(index, node):
                raise GraphError(f"node {index} ({node.op}) {fault}")
            for subgraph in node.subgraphs:
                subgraph.verify()
        arguments = [value for tree in self.arguments.values() for _, value in tree_values(tree)]
        for value in [*arguments, *self.outputs]:
            if not self._defines(value, before=len(self.nodes)):
                raise GraphError(f"{value} is an argument or output, but no node defines it")

    def _fault(self, index: int, node: Node) -> str | None:
        if node.id != index:
            return f"has the id {node.id}"
        if not self._owns_scope(node.scope):
            return "is in another graph's scope"
        operands = node.operands
        for value in operands:
            if not self._defines(value, before=index):
                return f"reads {value} before it is defined"
        if operands and node.kind in (Kind.INPUT, Kind.CONSTANT):
            return f"is of kind {node.kind} but reads values"
        if any(value not in operands for value in node.writes):
            return "writes a value that is not among its arguments"
        if not all(0 <= writer < index and self.nodes[writer].writes for writer in node.after):
            return "has a write edge from something other than an earlier write"
        if node.forward is not None and not 0 <= node.forward < index:
            return "has a forward op that does not precede it"
        for position, value in enumerate(node.outputs):
            if (value.node, value.index) != (index, position):
                return f"lists {value} as output {position}"
            if value.base and (value.base.base or not self._defines(value.base, index + 1)):
                return f"gives {value} a base that owns no memory"
        return None

    def _owns_scope(self, scope: Scope) -> bool:
        return 0 <= scope.id < len(self.scopes) and self.scopes[scope.id] is scope

    def _defines(self, value: Value, before: int) -> bool:
        return 0 <= value.node < before and value in self.nodes[value.node].outputs

    def __str__(self) -> str:
        lines = [f"graph {self.name}({', '.join(self.arguments)}):"]
        for node in self.nodes:
            lines.append(f"  {format_node(node)}")
            lines += [indent(str(subgraph), "    ") for subgraph in node.subgraphs]
        if self.result is not None:
            results = ", ".join(repr(value) for _, value in tree_values(self.result))
            lines.append(f"  return {results}".rstrip())
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes, {len(self.scopes)} scopes>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
