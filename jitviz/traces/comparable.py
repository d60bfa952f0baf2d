"""What a comparison is given of a patched run: the part that holds, with its own constants."""

from collections import ChainMap
from collections.abc import Collection
from copy import copy
from dataclasses import fields
from typing import cast

from jitviz.ir import CONSTANT, Array, Graph
from jitviz.runtime.value_store import ValueStore

NO_GRADIENTS = (
    "Gradients were not compared, since the backward pass was recorded without the patch."
)


def end_of_true_part(graph: Graph, untrue: Collection[int]) -> int | None:
    """The first node that the patches make untrue, if the whole result comes before it."""
    end = min(untrue, default=None)
    return end if end is not None and all(value.node < end for value in graph.returned) else None


def comparable_store(store: ValueStore, end: int | None) -> ValueStore:
    """`store` with a graph that stops before `end`, and holds its constants as patched."""
    graph = store.graph
    patched = [graph.nodes[patch.at] for patch in store.patches.patches]
    constants = {node.id: store.value(node) for node in patched if node.op == CONSTANT}
    if end is None and not constants:
        return store
    part = Graph(**{item.name: getattr(graph, item.name) for item in fields(Graph)})
    part.arrays = cast(dict[int, Array], ChainMap(constants, graph.arrays))
    part.nodes = graph.nodes[:end]
    part.side_results = {
        name: value for name, value in graph.side_results.items() if value.node < len(part)
    }
    store = copy(store)
    store.graph = part
    return store
