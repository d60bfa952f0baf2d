"""A graph folded to a given number of boxes, to stand for one that is too large to keep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from jitviz.ir import Graph, Kind, Node, Scope, Value
from jitviz.views.graph_table import GraphTable

MOST_CHUNKS = 8
SAMPLED_NAMES = 200
_NO_DIGITS = str.maketrans("", "", "0123456789")


def short_name(node: Node) -> str:
    if node.kind in (Kind.INPUT, Kind.CONSTANT):
        return node.label or node.op
    namespace, _, name = node.op.partition(".")
    return (name.partition(".")[0] if namespace == "aten" else name) or namespace


def _integers(values: Collection[int]) -> np.ndarray:
    return np.fromiter(values, np.intp, len(values))


@dataclass(eq=False)
class Part:
    """Nodes that ran in a row. They are all of `scope` if `is_scope`, and else lie within it."""

    nodes: np.ndarray
    scope: Scope
    is_scope: bool = False
    title: str = ""
    repeats: int = 1
    parts: list[Part] = field(default_factory=list)  # once it is open

    @property
    def is_node(self) -> bool:
        return len(self.nodes) == 1 and not self.is_scope


class Wire(NamedTuple):
    source: int  # indices into the boxes
    reader: int
    value: Value | None  # None for a write edge


class Outline:
    """Opens the largest parts first, for as long as there are at most `most` boxes."""

    def __init__(self, table: GraphTable, most: int) -> None:
        table.extend()
        self.table = table
        self.graph: Graph = table.graph
        self.size = len(table)
        calls, row_of = table.columns["calls"], _integers(table.columns["call"])
        links_of = _integers([len(call["operands"]) + call["after"] for call in calls])[row_of]
        self._readers = np.repeat(np.arange(len(table)), links_of)
        self._sources = self._readers - _integers(table.columns["links"])
        self._scopes = np.cumsum(_integers(table.columns["scope"]))
        steps_up = _integers(table.columns["scopeParent"])
        self._parents = np.arange(len(steps_up)) - steps_up
        weights = _integers(table.weights)
        absorbed = weights[np.isin(weights, self._sources)]
        self.absorbed = set(absorbed.tolist())
        is_input = np.array([call["kind"] is Kind.INPUT for call in calls], bool)[row_of]
        self._is_input = is_input
        # Inputs go first, wherever they were first read.
        order = np.argsort(~is_input, kind="stable")
        shown = order[~np.isin(order, absorbed)]
        self.root = Part(shown, self.graph.root, is_scope=True)
        self._open(most)
        self.boxes = [part for part in self.walk() if not part.parts and len(part.nodes)]

    def walk(self) -> list[Part]:
        """Every part, outer ones first, in running order."""
        found, pending = [], [self.root]
        while pending:
            found.append(pending.pop())
            pending += reversed(found[-1].parts)
        return found

    def wires(self) -> list[Wire]:
        owner = self.owners()
        sources, readers = owner[self._sources], owner[self._readers]
        crossing = np.flatnonzero((sources != readers) & (sources >= 0) & (readers >= 0))
        pairs = sources[crossing] * len(self.boxes) + readers[crossing]
        wires = []
        for link in crossing[np.unique(pairs, return_index=True)[1]].tolist():
            operands = self.graph.nodes[self._readers[link]].operands
            value = next((item for item in operands if item.node == self._sources[link]), None)
            wires.append(Wire(int(sources[link]), int(readers[link]), value))
        return wires

    def owners(self) -> np.ndarray:
        """The box of each node, or -1."""
        owner = np.full(len(self.table), -1)
        for index, box in enumerate(self.boxes):
            owner[box.nodes] = index
        return owner

    def weights_of(self, node: Node) -> list[Node]:
        weights = []
        for value in node.operands:
            if value.node in self.absorbed:
                weight = self.graph.nodes[value.node]
                while weight.operands:
                    weight = self.graph.nodes[weight.operands[0].node]
                weights.append(weight)
        return list(dict.fromkeys(weights))

    def _open(self, most: int) -> None:
        everything = len(self.root.nodes) <= most
        boxes, pending = 1, [self.root]
        while pending:
            part = pending.pop()
            room = most - boxes + 1
            if not part.is_scope and part.repeats == 1 and len(part.nodes) > room:
                continue
            parts = self._split(part, fold=not everything)
            if len(parts) > room and part is self.root:
                parts = self._chunk(parts)
            elif len(parts) > room:
                continue
            part.parts = parts
            boxes += len(parts) - 1
            pending += [inner for inner in parts if not inner.is_node and inner.repeats == 1]
            if not everything:
                pending.sort(key=lambda inner: len(inner.nodes))

    def _split(self, part: Part, fold: bool) -> list[Part]:
        scopes, outer = self.graph.scopes, part.scope
        inputs, nodes = np.split(part.nodes, [np.count_nonzero(self._is_input[part.nodes])])
        around = self._scopes[nodes]
        while (deeper := (around > outer.id) & (self._parents[around] != outer.id)).any():
            around = np.where(deeper, self._parents[around], around)
        bounds = [*np.flatnonzero(np.diff(around, prepend=-1)).tolist(), len(nodes)]
        runs = [(scopes[around[start]], nodes[start:end]) for start, end in pairwise(bounds)]
        parts = []
        for scope, run in [(outer, inputs), *runs]:
            if scope is not outer:
                parts.append(Part(run, scope, True, scope.name or scope.type_name))
            elif fold and part.is_scope and len(run) > 4:
                parts.append(Part(run, outer, title=self._title(run)))
            else:
                parts += [Part(node, outer) for node in run[:, None]]
        return _fold_repeats(parts) if fold else parts

    def _chunk(self, parts: list[Part]) -> list[Part]:
        size = -(-len(parts) // MOST_CHUNKS)
        chunks = []
        for start in range(0, len(parts), size):
            nodes = np.concatenate([part.nodes for part in parts[start : start + size]])
            chunks.append(Part(nodes, self.graph.root, title=self._title(nodes)))
        return chunks

    def _title(self, nodes: np.ndarray) -> str:
        names = Counter(short_name(self.graph.nodes[node]) for node in nodes[:SAMPLED_NAMES])
        return ", ".join(name for name, _ in names.most_common(3)) + ", …" * (len(names) > 3)


def _fold_repeats(parts: list[Part]) -> list[Part]:
    def likeness(part: Part) -> object:
        return (part.scope.type_name, part.title.translate(_NO_DIGITS)) if part.is_scope else part

    folded = []
    for _, members in groupby(parts, likeness):
        first, *others = members
        if others:
            nodes = np.concatenate([part.nodes for part in (first, *others)])
            title = " – ".join(dict.fromkeys([first.title, others[-1].title]))
            first = Part(nodes, first.scope, True, title, repeats=len(others) + 1)
        folded.append(first)
    return folded
