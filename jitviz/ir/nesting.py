"""The nodes inside subgraphs, and the ids by which users know them."""

from typing import NamedTuple

from jitviz.errors import UsageError
from jitviz.ir.graph import Graph
from jitviz.ir.log import LoggedGraph
from jitviz.ir.node import Node, Value
from jitviz.ir.tree import tree_values

# For each loop around a node, outermost first, its round from 0.
Rounds = tuple[int, ...]


class Holder(NamedTuple):
    """A node, and the one of its subgraphs in which something lies."""

    node: Node
    body: Graph


def has_bodies(graph: Graph) -> bool:
    if isinstance(graph, LoggedGraph):  # asking its nodes would build them all
        return bool(graph.bodies)
    return any(node.subgraphs for node in graph.nodes)


def all_nodes(graph: Graph) -> list[Node]:
    """The graph's own by id, then those of its subgraphs. Ids and debug handles count these."""
    nodes = list(graph.nodes)
    for node in nodes:
        for subgraph in node.subgraphs:
            nodes += subgraph.nodes
    return nodes


def nodes_inside(node: Node) -> list[Node]:
    return [inner for subgraph in node.subgraphs for inner in all_nodes(subgraph)]


def results_of(body: Graph) -> list[Value]:
    """In order, with repeats."""
    return [value for _, value in tree_values(body.result)]


def name_of(body: Graph) -> str:
    return body.name or "body"


class Nesting:
    """A subgraph numbers its nodes afresh, so `ids` numbers all of them in one run.

    No two nodes may share a subgraph.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = all_nodes(graph)
        self.ids = {node: node_id for node_id, node in enumerate(self.nodes)}
        self.holder = {
            inner: Holder(node, body)
            for node in self.nodes
            for body in node.subgraphs
            for inner in body.nodes
        }

    def node(self, node_id: int) -> Node:
        """The node with an id that a user gave."""
        if not hasattr(node_id, "__index__") or not 0 <= node_id < len(self.nodes):
            raise UsageError(f"no node {node_id!r}: ids run from 0 to {len(self.nodes) - 1}")
        return self.nodes[node_id]

    def holders(self, node: Node) -> list[Holder]:
        """Outermost first."""
        found = []
        while node in self.holder:
            found.append(self.holder[node])
            node = found[-1].node
        return found[::-1]

    def outermost(self, node: Node) -> Node:
        return next((holder.node for holder in self.holders(node)), node)

    def described(self, node: Node) -> str:
        return f"node {self.ids[node]} ({node.label or node.op})"
