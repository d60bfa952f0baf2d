"""A graph folded to a given number of boxes, for static pictures."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jitviz.ir import Graph, Kind, Node, Scope, Value
from jitviz.views.graph_table import GraphTable

MOST_CHUNKS = 8
SAMPLED_NAMES = 200


def short_name(node: Node) -> str:
    if node.kind in (Kind.INPUT, Kind.CONSTANT):
        return node.label or node.op
    namespace, _, name = node.op.partition(".")
    return (name.partition(".")[0] if namespace == "aten" else name) or namespace


@dataclass(eq=False)
class Part:
    """Nodes that ran in a row. They are all of `scope` if `is_scope`, and else lie within it."""

    nodes: list[int]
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
        counts = [len(call["operands"]) + call["after"] for call in table.columns["calls"]]
        links_of = np.array(counts, dtype=int)[table.columns["call"]]
        self._readers = np.repeat(np.arange(len(table)), links_of)
        self._sources = self._readers - np.array(table.columns["links"], dtype=int)
        weights = np.fromiter(table.weights, dtype=int)
        self.absorbed = set(weights[np.isin(weights, self._sources)].tolist())
        is_input = np.array([call["kind"] is Kind.INPUT for call in table.columns["calls"]], bool)
        # Inputs go first, wherever they were first read.
        order = np.argsort(~is_input[table.columns["call"]], kind="stable")
        shown = order[~np.isin(order, list(self.absorbed))].tolist()
        self._inputs = set(np.flatnonzero(is_input[table.columns["call"]]).tolist())
        self.root = Part(shown, self.graph.root, is_scope=True)
        self._open(most)
        self.boxes = [part for part in self.walk() if not part.parts and part.nodes]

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
        nodes, outer = self.graph.nodes, part.scope
        children: dict[Scope, Scope] = {outer: outer}

        def child_around(scope: Scope) -> Scope:
            if scope not in children:
                known = (s for s in scope.lineage() if s in children or s.parent is outer)
                found = next(known, outer)
                children[scope] = children.get(found, found)
            return children[scope]

        inputs = [node for node in part.nodes[: len(self._inputs)] if node in self._inputs]
        runs: list[tuple[Scope, list[int]]] = []
        for scope, members in groupby(part.nodes[len(inputs) :], lambda node: nodes[node].scope):
            child = child_around(scope)
            if runs and runs[-1][0] is child:
                runs[-1][1].extend(members)
            else:
                runs.append((child, list(members)))
        parts = []
        for scope, run in [(outer, inputs), *runs]:
            if scope is not outer:
                parts.append(Part(run, scope, True, scope.name or scope.type_name))
            elif fold and part.is_scope and len(run) > 4:
                parts.append(Part(run, outer, title=self._title(run)))
            else:
                parts += [Part([node], outer) for node in run]
        return _fold_repeats(parts) if fold else parts

    def _chunk(self, parts: list[Part]) -> list[Part]:
        size = -(-len(parts) // MOST_CHUNKS)
        chunks = []
        for start in range(0, len(parts), size):
            nodes = [node for part in parts[start : start + size] for node in part.nodes]
            chunks.append(Part(nodes, self.graph.root, title=self._title(nodes)))
        return chunks

    def _title(self, nodes: list[int]) -> str:
        names = Counter(short_name(self.graph.nodes[node]) for node in nodes[:SAMPLED_NAMES])
        return ", ".join(name for name, _ in names.most_common(3)) + ", …" * (len(names) > 3)


def _fold_repeats(parts: list[Part]) -> list[Part]:
    stems = {name: re.sub(r"\d+", "", name) for name in {part.title for part in parts}}

    def likeness(part: Part) -> object:
        return (part.scope.type_name, stems[part.title]) if part.is_scope else part

    folded = []
    for _, members in groupby(parts, likeness):
        first, *others = members
        if others:
            nodes = [node for part in (first, *others) for node in part.nodes]
            title = " – ".join(dict.fromkeys([first.title, others[-1].title]))
            first = Part(nodes, first.scope, True, title, repeats=len(others) + 1)
        folded.append(first)
    return folded
