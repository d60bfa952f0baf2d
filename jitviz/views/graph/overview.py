"""A graph folded to a given number of boxes, to stand for one that is too large to keep."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from jitviz.dialects import op_info
from jitviz.dialects.flow import GLUE
from jitviz.ir import Graph, Kind, Node, Scope, Value
from jitviz.views.graph_table import GraphTable

MOST_CHUNKS = 8
SAMPLED_NAMES = 200
_NO_DIGITS = str.maketrans("", "", "0123456789")


def short_name(node: Node) -> str:
    if node.kind in (Kind.INPUT, Kind.CONSTANT) or node.op.startswith(GLUE):
        return node.label or node.op
    return op_info(node.op).family.partition(".")[2] or node.op


def _integers(values: Collection[int]) -> np.ndarray:
    return np.fromiter(values, np.intp, len(values))


@dataclass(eq=False)
class Region:
    """Nodes that ran in a row: the whole of `scope` if `is_scope`, and else a part of it."""

    nodes: np.ndarray
    scope: Scope
    is_scope: bool = False
    title: str = ""
    repeats: int = 1
    regions: list["Region"] = field(default_factory=list)  # once it is open

    @property
    def is_node(self) -> bool:
        return len(self.nodes) == 1 and not self.is_scope


class Wire(NamedTuple):
    source: int  # indices into the boxes
    reader: int
    value: Value | None  # None for a write edge


class Overview:
    """Opens the largest regions first, for as long as there are at most `most` boxes."""

    def __init__(self, table: GraphTable, most: int) -> None:
        table.extend()
        self.table = table
        self.graph: Graph = table.graph
        self.size = len(table)
        calls, row_of = table.columns["calls"], _integers(table.columns["call"])
        self._readers, self._sources = table.edges()
        self._scopes = np.cumsum(_integers(table.columns["scope"]))
        steps_up = _integers(table.columns["scopeParent"])
        self._parents = np.arange(len(steps_up)) - steps_up
        weights = _integers(table.weights)
        absorbed = weights[np.isin(weights, self._sources)]
        self.absorbed = set(absorbed.tolist())
        self._is_input = np.array([call["kind"] is Kind.INPUT for call in calls], bool)[row_of]
        # Inputs go first, wherever they were first read.
        order = np.argsort(~self._is_input, kind="stable")
        self.root = Region(order[~np.isin(order, absorbed)], self.graph.root, is_scope=True)
        self._open(most)
        self.boxes = [region for region in self.walk() if not region.regions and len(region.nodes)]

    def walk(self) -> list[Region]:
        """Every region, outer ones first, in running order."""
        found, pending = [], [self.root]
        while pending:
            found.append(pending.pop())
            pending += reversed(found[-1].regions)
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
            region = pending.pop()
            room = most - boxes + 1
            if not region.is_scope and region.repeats == 1 and len(region.nodes) > room:
                continue
            regions = self._split(region, fold=not everything)
            if len(regions) > room and region is self.root:
                regions = self._chunk(regions)
            elif len(regions) > room:
                continue
            region.regions = regions
            boxes += len(regions) - 1
            pending += [inner for inner in regions if not inner.is_node and inner.repeats == 1]
            if not everything:
                pending.sort(key=lambda inner: len(inner.nodes))

    def _split(self, region: Region, fold: bool) -> list[Region]:
        scopes, outer = self.graph.scopes, region.scope
        inputs, nodes = np.split(region.nodes, [np.count_nonzero(self._is_input[region.nodes])])
        around = self._scopes[nodes]
        while (deeper := (around > outer.id) & (self._parents[around] != outer.id)).any():
            around = np.where(deeper, self._parents[around], around)
        bounds = [*np.flatnonzero(np.diff(around, prepend=-1)).tolist(), len(nodes)]
        runs = [(scopes[around[start]], nodes[start:end]) for start, end in pairwise(bounds)]
        regions = []
        for scope, run in [(outer, inputs), *runs]:
            if scope is not outer:
                regions.append(Region(run, scope, True, scope.name or scope.type_name))
            elif fold and region.is_scope and len(run) > 4:
                regions.append(Region(run, outer, title=self._title(run)))
            else:
                regions += [Region(node, outer) for node in run[:, None]]
        return _fold_repeats(regions) if fold else regions

    def _chunk(self, regions: list[Region]) -> list[Region]:
        size = -(-len(regions) // MOST_CHUNKS)
        parts = (regions[start : start + size] for start in range(0, len(regions), size))
        chunks = (np.concatenate([region.nodes for region in part]) for part in parts)
        return [Region(nodes, self.graph.root, title=self._title(nodes)) for nodes in chunks]

    def _title(self, nodes: np.ndarray) -> str:
        names = Counter(short_name(self.graph.nodes[node]) for node in nodes[:SAMPLED_NAMES])
        return ", ".join(name for name, _ in names.most_common(3)) + ", …" * (len(names) > 3)


def _fold_repeats(regions: list[Region]) -> list[Region]:
    def likeness(region: Region) -> object:
        name = region.title.translate(_NO_DIGITS)
        return (region.scope.type_name, name) if region.is_scope else region

    folded = []
    for _, members in groupby(regions, likeness):
        first, *others = members
        if others:
            nodes = np.concatenate([region.nodes for region in (first, *others)])
            title = " – ".join(dict.fromkeys([first.title, others[-1].title]))
            first = Region(nodes, first.scope, True, title, repeats=len(others) + 1)
        folded.append(first)
    return folded
