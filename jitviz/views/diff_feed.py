"""The feed of two traces side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitviz.views.feed import Data, Feed
from jitviz.views.source_table import clean
from jitviz.views.trace_feed import MOST_STORED_NODES, GraphFeed

if TYPE_CHECKING:
    from jitviz.capture.trace import Trace


class DiffFeed(Feed):
    """The selection holds ids of the first trace."""

    kind = "diff"

    def __init__(self, trace: Trace, other: Trace) -> None:
        self._alignment = trace._alignment(other)
        self._sides = GraphFeed(trace.graph), GraphFeed(other.graph)

    def read(self, cursor: Any = None) -> tuple[Data, None]:
        pairs = self._alignment.pairs
        nodes = range(len(self._sides[0].graph))
        changes = [
            {
                "change": change.change,
                "node": (change.node, change.other_node),
                "nodes": (change.nodes, change.other_nodes),
                "detail": clean(change.detail),
            }
            for change in self._alignment.changes
        ]
        return {
            "graphs": [side.table.read()[0] for side in self._sides],
            "shifts": [pairs[node] - node if node in pairs else None for node in nodes],
            "changes": changes,
        }, None

    def summary(self) -> str:
        count = len(self._alignment.changes)
        names = " and ".join(side.graph.name for side in self._sides)
        return f"<{count:,} difference{'s' * (count != 1)} between the traces of {names}>"

    def picture(self) -> str | None:
        return self._sides[0].picture()

    def stored(self) -> Data | None:
        nodes = sum(len(side.graph) for side in self._sides)
        return self.read()[0] if nodes <= MOST_STORED_NODES else None

    def check_selection(self, ids: list[int]) -> None:
        self._sides[0].check_selection(ids)
