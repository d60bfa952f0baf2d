"""The feed of two traces side by side."""

import re
from collections.abc import Iterator

import numpy as np

from jitviz.analysis.diff import Change
from jitviz.analysis.outline import unnumbered
from jitviz.errors import UsageError
from jitviz.traces.trace import Trace, alignment_of, comparison_of
from jitviz.views.base.source_table import clean
from jitviz.views.diff.values import ComparedValues
from jitviz.views.feed import Data, Feed, refusal_text
from jitviz.views.graph.overview import Overview
from jitviz.views.graph.picture import to_graph
from jitviz.views.graph_table import GraphTable
from jitviz.views.lab.objects import variable_of
from jitviz.views.trace.feed import (
    MOST_STORED_NODES,
    GraphFeed,
    TraceFeed,
    error_text,
    patched_nodes,
    table_of_trace,
)

RTOL = 1e-4
OVERVIEW_BOXES = 24

_NAME = re.compile(r" of \S+(?=:)")  # of a weight, which each block has its own of


def trace_feed(
    trace: Trace, *, against: Trace | None = None, rtol: float = RTOL, values: bool = True
) -> Feed:
    if against is not None:
        return DiffFeed(trace, against, rtol, values)
    if rtol != RTOL or not values:
        raise UsageError("rtol and values are for two traces: jv.show(trace, against=other, ...)")
    return TraceFeed(trace)


class DiffFeed(Feed):
    """The selection holds ids of the first trace."""

    kind = "diff"

    def __init__(self, trace: Trace, other: Trace, rtol: float, values: bool) -> None:
        self._alignment = alignment_of(trace, other)
        self._sides = [GraphFeed(side.graph, table_of_trace(side)) for side in (trace, other)]
        self._about: list[Data] = [
            {
                "variable": variable_of(side),
                "error": error_text(side),
                "notices": list(map(clean, side.notices)),
                "patched": [node for node, _ in patched_nodes(side)],
            }
            for side in (trace, other)
        ]
        self._values: ComparedValues | None = None
        self._no_values = ""
        if values:
            try:
                self._values = ComparedValues(comparison_of(trace, other, rtol), self._sides)
            except Exception as error:  # the structure is worth seeing all the same
                self._no_values = clean(f"Values were not compared: {refusal_text(error)}")

    def read(self, cursor: None = None) -> tuple[Data, None]:
        pairs = self._alignment.pairs
        nodes = range(len(self._sides[0].graph))
        changes = [
            {
                "change": change.change,
                "node": (change.node, change.other_node),
                "nodes": (change.nodes, change.other_nodes),
                "detail": clean(change.detail),
                "follows": change.follows,
                "repeats": repeats,
            }
            for change, repeats in _with_repeats(self._alignment.changes)
        ]
        return {
            "graphs": [side.table.read()[0] for side in self._sides],
            "shifts": [pairs[node] - node if node in pairs else None for node in nodes],
            "changes": changes,
            "sides": self._about,
            "notCompared": clean(self._alignment.not_compared or ""),
            "values": self._values and self._values.read(),
            "noValues": self._no_values,
        }, None

    def on_pair(
        self,
        pair: int,
        index: list[int] | None = None,
        row: int = 0,
        column: int = 0,
        axes: list[int] | None = None,
    ) -> Data:
        if self._values is None:
            raise UsageError(self._no_values or "values were not compared")
        return self._values.slices(pair, index, row, column, axes)

    def summary(self) -> str:
        count = len(self._alignment.changes)
        names = " and ".join(side.graph.name for side in self._sides)
        text = f"<{count:,} difference{'s' * (count != 1)} between the traces of {names}>"
        if self._values:
            return "\n".join([*self._values.sentences(), text])
        return "\n".join(filter(None, [text, self._no_values or self._alignment.not_compared]))

    def picture(self) -> str | None:
        return self._sides[0].picture()

    def stored(self) -> Data | None:
        nodes = sum(len(side.graph) for side in self._sides)
        return self.read()[0] if nodes <= MOST_STORED_NODES else None

    def overview(self) -> Data | None:
        if self._values is None:
            return None
        folded = [Overview(side.table, OVERVIEW_BOXES) for side in self._sides]
        graphs = map(to_graph, folded, self._values.parting_nodes)
        boxes = list(map(_boxes_of, folded))
        return {
            "graphs": [GraphTable(graph).read()[0] for graph in graphs],
            "shifts": [],
            "changes": [],
            "sides": [
                about | {"patched": box[about["patched"]].tolist()}
                for about, box in zip(self._about, boxes, strict=True)
            ],
            "values": self._values.overview(boxes),
            "isOverview": True,
        }

    def check_selection(self, ids: list[int]) -> None:
        self._sides[0].check_selection(ids)


def _boxes_of(overview: Overview) -> np.ndarray:
    """The box of each node. A weight has that of a node that reads it."""
    boxes = overview.owners()
    for node in reversed(overview.graph.nodes):
        for source in node.inputs:
            if source in overview.absorbed:
                boxes[source] = boxes[node.id]
    return np.maximum(boxes, 0)


def _with_repeats(changes: list[Change]) -> Iterator[tuple[Change, int | None]]:
    """Each with the index of the first like it, as when one edit shows in every block."""
    firsts: dict[object, int] = {}
    for index, change in enumerate(changes):
        place = change.file, change.line, unnumbered(change.scope)
        what = change.change, change.op, _NAME.sub("", change.detail)
        first = firsts.setdefault((place, what), index) if change.follows is None else index
        yield change, None if first == index else first
