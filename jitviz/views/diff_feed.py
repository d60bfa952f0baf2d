"""The feed of two traces side by side."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jitviz.analysis.diff import Change
from jitviz.analysis.outline import unnumbered
from jitviz.views.feed import Data, Feed
from jitviz.views.lab.objects import variable_of
from jitviz.views.source_table import clean
from jitviz.views.trace_feed import MOST_STORED_NODES, GraphFeed, error_text

if TYPE_CHECKING:
    from jitviz.capture.trace import Trace

_NAME = re.compile(r" of \S+(?=:)")  # of a weight, which each block has its own of


class DiffFeed(Feed):
    """The selection holds ids of the first trace."""

    kind = "diff"

    def __init__(self, trace: Trace, other: Trace) -> None:
        self._alignment = trace._alignment(other)
        self._sides = GraphFeed(trace.graph), GraphFeed(other.graph)
        self._about = [
            {
                "variable": variable_of(side),
                "error": error_text(side),
                "notices": list(map(clean, side.notices)),
            }
            for side in (trace, other)
        ]

    def read(self, cursor: Any = None) -> tuple[Data, None]:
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
        }, None

    def summary(self) -> str:
        count = len(self._alignment.changes)
        names = " and ".join(side.graph.name for side in self._sides)
        text = f"<{count:,} difference{'s' * (count != 1)} between the traces of {names}>"
        return "\n".join(filter(None, [text, self._alignment.not_compared]))

    def picture(self) -> str | None:
        return self._sides[0].picture()

    def stored(self) -> Data | None:
        nodes = sum(len(side.graph) for side in self._sides)
        return self.read()[0] if nodes <= MOST_STORED_NODES else None

    def check_selection(self, ids: list[int]) -> None:
        self._sides[0].check_selection(ids)


def _with_repeats(changes: list[Change]) -> Iterator[tuple[Change, int | None]]:
    """Each with the index of the first like it, as when one edit shows in every block."""
    firsts: dict[object, int] = {}
    for index, change in enumerate(changes):
        place = change.file, change.line, unnumbered(change.scope)
        what = change.change, change.op, _NAME.sub("", change.detail)
        first = firsts.setdefault((place, what), index) if change.follows is None else index
        yield change, None if first == index else first
