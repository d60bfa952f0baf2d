"""The feeds of graphs and traces."""

from __future__ import annotations

from traceback import format_exception_only
from typing import TYPE_CHECKING, Any

from jitviz.analysis.masks import harmed_nodes, masked_nodes
from jitviz.errors import UsageError
from jitviz.ir import Graph, Kind
from jitviz.views import values
from jitviz.views.drawing import draw
from jitviz.views.feed import Data, Feed
from jitviz.views.graph_table import Cursor, GraphTable, shortened_error
from jitviz.views.outline import MOST_CHUNKS, Outline
from jitviz.views.picture import to_graph
from jitviz.views.source_table import clean

if TYPE_CHECKING:
    from jitviz.capture.trace import Trace

PICTURE_LETTERS = 55_000
PICTURE_BOXES = 24
# More wires than this are too many bytes for an output.
PICTURE_WIRES = 80
# A larger graph cannot fit in a notebook's output, so it is not worth packing to see.
MOST_STORED_NODES = 30_000
# While the cell runs, one update takes no more nodes than this, to keep out of its way.
MOST_NODES_AT_ONCE = 2_500


class GraphFeed(Feed):
    """A graph with no run behind it."""

    kind = "trace"

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.table = GraphTable(graph)
        self._outline: Outline | None = None
        self._picture: tuple[int, str | None] = 0, None  # at that many nodes

    def version(self) -> object:
        return len(self.graph)

    def read(self, cursor: Cursor | None = None) -> tuple[Data, Cursor]:
        rows, cursor = self.table.read(cursor)
        return {"graph": rows, "run": None, "notices": []}, cursor

    def summary(self) -> str:
        return repr(self.graph)

    def picture(self) -> str | None:
        if self._picture[0] != (size := len(self.graph)):
            self._picture = size, self._draw()
        return self._picture[1]

    def stored(self) -> Data | None:
        return self.read()[0] if len(self.graph) <= MOST_STORED_NODES else None

    def overview(self) -> Data:
        notice = f"The notebook keeps only this overview of {len(self.graph):,} nodes."
        return GraphFeed(to_graph(self._folded())).read()[0] | {"notices": [notice]}

    def check_selection(self, ids: list[int]) -> None:
        for node_id in (min(ids), max(ids)) if ids else ():
            self.graph.node(node_id)

    def _draw(self) -> str:
        """The view as it opens, or else its overview."""
        if len(self.graph) <= MOST_STORED_NODES:
            picture = draw(self.table)
            if len(picture) <= PICTURE_LETTERS:
                return picture
        outline = self._folded()
        if len(outline.wires()) > PICTURE_WIRES:
            outline = Outline(self.table, MOST_CHUNKS)
        return draw(GraphTable(to_graph(outline)))

    def _folded(self) -> Outline:
        if self._outline is None or self._outline.size != len(self.graph):
            self._outline = Outline(self.table, PICTURE_BOXES)
        return self._outline


class TraceFeed(GraphFeed):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.graph)
        self.trace = trace
        self.held = False  # counts as running, for a view that opens before its trace starts
        self._findings: Data | None = None
        self._inspected: tuple[tuple[int, int], Any, Data] | None = None

    @property
    def running(self) -> bool:
        return self.held or self.trace.running

    def version(self) -> object:
        return len(self.graph), self.trace._open_scope(), len(self.trace.notices)

    def behind(self, cursor: Cursor) -> bool:
        return cursor["call"] < len(self.graph)

    def read(self, cursor: Cursor | None = None) -> tuple[Data, Cursor]:
        running, scope = self.running, self.trace._open_scope()
        rows, cursor = self.table.read(cursor, MOST_NODES_AT_ONCE if running else None)
        run: Data = {
            "running": running,
            "nodes": len(self.graph),
            "openScope": scope.id if scope else None,
            "obstacles": [(clean(reason), node) for reason, node in self.graph.obstacles],
        }
        if not running:
            run |= self._find()
        return {"graph": rows, "run": run, "notices": list(map(clean, self.trace.notices))}, cursor

    def summary(self) -> str:
        return "\n".join([repr(self.trace), *self.trace.notices])

    def overview(self) -> Data:
        """The folded graph cannot show the run, so its warnings are kept as text."""
        overview, error = super().overview(), error_text(self.trace)
        failure = [] if error is None else [f"The run raised {error}"]
        overview["notices"] += [*map(clean, self.trace.notices), *failure]
        return overview

    def on_value(
        self,
        node: int,
        output: int = 0,
        index: list[int] | None = None,
        row: int = 0,
        column: int = 0,
        axes: list[int] | None = None,
    ) -> Data:
        if self.running:
            raise UsageError("values can be had once the trace has ended")
        if self._inspected is None or self._inspected[0] != (node, output):
            self._inspected = None
            value = self.trace.value(node)
            array = values.as_numbers(value[output] if isinstance(value, tuple) else value)
            self._inspected = (node, output), array, values.statistics(array)
        _, array, statistics = self._inspected
        return statistics | {"slice": values.slice_of(array, index or [], row, column, axes)}

    def _find(self) -> Data:
        """What is known only once the run has ended."""
        if self._findings is None:
            findings: Data = {}
            graph = self.graph
            if any(n.kind is Kind.CONSTANT and n.id not in graph.arrays for n in graph.nodes):
                findings["lacksWeights"] = True
            if self.trace.error is not None:
                findings["error"] = error_text(self.trace)
            if self.trace._stats is not None:
                findings["nonfinite"] = path = self.trace._nonfinite_path()
                stats, read_stats = self.trace._stats, self.trace._record.read_stats
                findings["stats"] = self._stats_columns() | {
                    "masked": masked_nodes(self.graph, stats),
                    "harmed": harmed_nodes(self.graph, stats, read_stats, path),
                }
            self._findings = findings
        return self._findings

    def _stats_columns(self) -> Data:
        """Each node's range over all its outputs, and its counts where they are not 0."""
        lows: list[float | None] = [None] * len(self.graph)
        highs = lows.copy()
        counts: dict[int, tuple[int, int]] = {}
        for value, stats in (self.trace._stats or {}).items():
            node = value.node
            if not stats.finite:
                nan, inf = counts.get(node, (0, 0))
                counts[node] = (nan + stats.nan, inf + stats.inf)
            if stats.min <= stats.max:
                low, high = float(f"{stats.min:.4g}"), float(f"{stats.max:.4g}")
                earlier_low, earlier_high = lows[node], highs[node]
                lows[node] = low if earlier_low is None else min(low, earlier_low)
                highs[node] = high if earlier_high is None else max(high, earlier_high)
        return {"min": lows, "max": highs, "counts": counts}


def error_text(trace: Trace) -> str | None:
    error = trace.error
    return None if error is None else shortened_error("".join(format_exception_only(error)).strip())


def trace_feed(trace: Trace, *, against: Trace | None = None) -> Feed:
    from jitviz.views.diff_feed import DiffFeed

    return TraceFeed(trace) if against is None else DiffFeed(trace, against)
