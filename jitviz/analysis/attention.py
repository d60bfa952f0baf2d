"""Finding a graph's attention, fused or written out, and computing its weights."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from jitviz.analysis.outline import literals_of
from jitviz.analysis.targets import Targets
from jitviz.dialects import dialect_named, draws, library_of_op, op_info
from jitviz.errors import UsageError
from jitviz.ir import PARAMETER, Array, Graph, Kind, Node, Scope, Value, map_leaves, map_values
from jitviz.runtime.interpreter import refusal
from jitviz.runtime.state.trees import resolve_symbol
from jitviz.runtime.value_store import ValueStore

# Casts, views, a mask and dropout may lie between a softmax and its product.
_MOST_STEPS_TO_PRODUCT = 8
_MOST_STEPS_TO_SCORES = 8
# A mask or an epsilon may lie between the steps of a softmax that is written out.
_MOST_STEPS_INSIDE = 2
_MOST_LISTED = 4


class Attention(NamedTuple):
    weights: Array
    caveat: str  # a sentence on how the run's own weights differed, or ""


class AttentionFinder:
    """Attention is a fused op, or a softmax that a product applies to computed values.

    So the softmax of a classifier or of a router is none.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def is_attention(self, node: Node) -> bool:
        if node.stage or node.kind is not Kind.OP or not node.outputs:
            return False
        if op_info(node.op).attends:
            return True
        return self.is_softmax(node) and any(map(self._mixes_values, self.following(node)))

    def weighs_scores(self, node: Node, among: Collection[Node]) -> bool:
        """Whether it is a softmax of a product of computed values, which is `among` these nodes.

        That is attention too, whose weights go to a learnt table, a sum or the caller.
        """
        layer = [node] if self.is_softmax(node) else []
        for _ in range(_MOST_STEPS_TO_SCORES):
            sources = {self._graph.nodes[source] for item in layer for source in item.inputs}
            if any(source in among and self._mixes_values(source) for source in sources):
                return True
            layer = list(filter(_passes_weights_on, sources))
        return False

    def is_softmax(self, node: Node) -> bool:
        """Also the division in `e = exp(x); e / e.sum()`."""
        info = op_info(node.op)
        if not info.divides or len(operands := node.operands) < 2:
            return info.is_softmax and bool(node.outputs)
        powers, total = operands[:2]
        return any(op_info(source.op).exponentiates for source in self._behind(powers)) and any(
            op_info(source.op).sums
            and source.operands
            and self._is_same(source.operands[0], powers)
            for source in self._behind(total)
        )

    def following(self, node: Node) -> Iterator[Node]:
        """What reads a softmax, as far as the products and reductions that use it up."""
        layer, seen = [node], {node}
        for _ in range(_MOST_STEPS_TO_PRODUCT):
            readers = [item for source in layer for item in self._readers[source.id]]
            fresh = [item for item in dict.fromkeys(readers) if item not in seen]
            seen.update(fresh)
            yield from fresh
            layer = [item for item in fresh if _passes_weights_on(item)]

    def by_head(self, node: Node) -> Value:
        """A softmax's output; or, if it has batch and heads in one axis, a view that parts them."""
        value = node.outputs[0]
        shape = value.type.shape or ()
        for reader in self._readers[node.id] if len(shape) == 3 else ():
            parted = (reader.outputs[0].type.shape or ()) if reader.outputs else ()
            is_reshape = reader.is_view and op_info(reader.op).copying
            if is_reshape and len(parted) == 4 and parted[2:] == shape[1:]:
                return reader.outputs[0]
        return value

    def _mixes_values(self, node: Node) -> bool:
        weights = (self._graph.nodes[value.buffer.node].op == PARAMETER for value in node.operands)
        return op_info(node.op).category == "product" and not any(weights)

    def _is_same(self, value: Value, other: Value, depth: int = _MOST_STEPS_INSIDE + 2) -> bool:
        """Also where it is computed twice, as in `exp(x) / exp(x).sum()`."""
        if value is other:
            return True
        first, second = self._graph.nodes[value.node], self._graph.nodes[other.node]
        if not depth or not first.operands or first.op != second.op or value.index != other.index:
            return False
        return literals_of(first) == literals_of(second) and all(
            self._is_same(*pair, depth - 1)
            for pair in zip(first.operands, second.operands, strict=True)
        )

    def _behind(self, value: Value) -> Iterator[Node]:
        layer = [self._graph.nodes[value.node]]
        for _ in range(_MOST_STEPS_INSIDE + 1):
            yield from layer
            layer = [self._graph.nodes[item.node] for node in layer for item in node.operands]

    @cached_property
    def _readers(self) -> dict[int, list[Node]]:
        readers = defaultdict(list)
        for node in self._graph.nodes:
            for source in () if node.stage else node.inputs:
                readers[source].append(node)
        return readers


def _passes_weights_on(node: Node) -> bool:
    return op_info(node.op).category in ("shape", "arithmetic", "index")


def find_attention(graph: Graph, target: int | str) -> Node:
    """The fused op or softmax that `target` names, or the one attention in its scope."""
    targets, finder = Targets(graph), AttentionFinder(graph)
    found = targets.find(target)
    if not isinstance(found, Scope):
        if (op_info(found.op).attends and found.outputs) or finder.is_softmax(found):
            return found
        raise UsageError(f"node {found.id} ({found.op}) is neither fused attention nor a softmax")
    nodes, name = targets.nodes_in(found), repr(target) if target else "the trace"
    inside, own = list(filter(finder.is_attention, nodes)), set(nodes)
    inside = inside or [node for node in nodes if finder.weighs_scores(node, own)]
    if len(inside) > 1:
        raise UsageError(f"{name} has {len(inside)} attention ops. Choose {_listed(inside)}")
    if not inside:
        near = [node for node in nodes if op_info(node.op).category == "attention"]
        hint = f" It does have {_listed(near)}" if near else ""
        raise UsageError(
            f"{name} has no attention that jitviz knows: "
            f"no such fused op, and no softmax next to a product of computed values.{hint}"
        )
    return inside[0]


def attention_weights(store: ValueStore, node: Node) -> Attention:
    """Of a node that `find_attention` gave."""
    graph = store.graph
    if op_info(node.op).attends:
        weights, has_dropout = _of_fused(store, node), draws(graph, node)
    else:
        finder = AttentionFinder(graph)
        value = finder.by_head(node)
        weights = store.values([value], graph.nodes[value.node])[0]
        has_dropout = any(draws(graph, reader) for reader in finder.following(node))
    caveat = f"The attention of node {node.id} has dropout. These are its weights before that."
    return Attention(weights, caveat if has_dropout else "")


def _of_fused(store: ValueStore, node: Node) -> Array:
    previous = store.graph.nodes[node.id - 1]
    arrays = store.start(node.operands, at=previous, writers=node.after).finish()
    arguments = map_leaves((node.args, dict(node.kwargs)), resolve_symbol)
    dialect = dialect_named(library_of_op(node.op))
    try:
        with dialect.running():
            return dialect.attention(node, *map_values(arguments, arrays.__getitem__))
    except NotImplementedError as error:
        raise refusal(node, f"the weights of {node.op} cannot be had: {error}") from error


def _listed(nodes: list[Node]) -> str:
    names = [f"node {node.id} ({node.scope.path or node.op})" for node in nodes[:_MOST_LISTED]]
    return ", ".join(names) + (", …" if nodes[_MOST_LISTED:] else ".")
