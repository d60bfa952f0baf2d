"""The feeds of graphs and traces."""

import threading
from traceback import format_exception_only

from jitviz.analysis.attention import AttentionFinder
from jitviz.analysis.masks import harmed_nodes, masked_nodes
from jitviz.analysis.targets import Targets
from jitviz.errors import UsageError
from jitviz.ir import Array, Graph, Kind, Stats, Value
from jitviz.ir.devices import Clock, times_an_accelerator
from jitviz.ir.log import LoggedGraph
from jitviz.ir.nesting import Rounds
from jitviz.traces.interior import Interior
from jitviz.traces.trace import Trace, data_of
from jitviz.traces.zeroing import python_for, zero
from jitviz.views.base import values
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data, Feed
from jitviz.views.graph.body_table import BodyTable, table_of
from jitviz.views.graph.overview import MOST_CHUNKS, Overview
from jitviz.views.graph.picture import draw, to_graph
from jitviz.views.graph_table import GraphTable, TableCursor, shortened_error
from jitviz.views.lab.objects import variable_of
from jitviz.views.trace.heads import heads_of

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

    def __init__(self, graph: Graph, table: GraphTable | None = None) -> None:
        self.table = table_of(graph) if table is None else table
        self.graph = self.table.graph  # with any subgraphs inlined
        self.inlined = self.table.inlined if isinstance(self.table, BodyTable) else None
        self._overview: Overview | None = None
        self._picture: tuple[int, str | None] = 0, None  # at that many nodes

    @property
    def is_large(self) -> bool:
        return len(self.graph) > MOST_NODES_AT_ONCE

    def version(self) -> object:
        return len(self.graph)

    def read(self, cursor: TableCursor | None = None) -> tuple[Data, TableCursor]:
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
            (self.inlined.nesting if self.inlined else self.graph).node(node_id)

    def position(self, node_id: int) -> int:
        """Where the view has the node with this id."""
        inlined = self.inlined
        return inlined.position(inlined.nesting.nodes[node_id]) if inlined else node_id

    def id_at(self, position: int) -> int:
        return self.inlined.ids[self.graph.node(position).id] if self.inlined else position

    def _draw(self) -> str:
        """The view as it opens, or else its overview."""
        if len(self.graph) <= MOST_STORED_NODES:
            picture = draw(self.table)
            if len(picture) <= PICTURE_LETTERS:
                return picture
        overview = self._folded()
        if len(overview.wires()) > PICTURE_WIRES:
            overview = Overview(self.table, MOST_CHUNKS)
        return draw(GraphTable(to_graph(overview)))

    def _folded(self) -> Overview:
        if self._overview is None or self._overview.size != len(self.graph):
            self._overview = Overview(self.table, PICTURE_BOXES)
        return self._overview


class TraceFeed(GraphFeed):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.graph, table_of_trace(trace))
        self.trace = trace
        self._progress = data_of(trace).progress
        self.held = False  # whether it counts as running: `%%trace` opens its view beforehand
        self._findings: Data | None = None
        self._table_of = None if trace.running else len(trace.graph)  # that many nodes, if final
        self._tables, self._renewing = [self.table], threading.Lock()
        self._has_early_times = False
        self._inspected: tuple[object, Array, Data] | None = None
        self._attention: tuple[int, Array, str] | None = None

    @property
    def running(self) -> bool:
        return self.held or self.trace.running

    def version(self) -> object:
        return len(self.graph), self._progress.running_scope(), len(self.trace.notices)

    def behind(self, cursor: TableCursor) -> bool:
        return cursor["call"] < len(self.graph) or self.has_restarted(cursor)

    def has_restarted(self, cursor: TableCursor) -> bool:
        self._renew()
        return self._tables[cursor["table"]] is not self.table

    def _is_stale(self) -> bool:
        """A table that grew with the run has no bodies in place, and a scope's first name."""
        graph = data_of(self.trace).graph
        if self.running or not isinstance(graph, LoggedGraph) or self._table_of == len(graph):
            return False
        return graph.is_revised or bool(graph.bodies)

    def _renew(self) -> None:
        with self._renewing:
            if self._is_stale():
                GraphFeed.__init__(self, self.trace.graph, table_of_trace(self.trace))
                self._tables.append(self.table)
                self._table_of = len(self.trace.graph)

    def picture(self) -> str | None:
        self._renew()
        return super().picture()

    def read(self, cursor: TableCursor | None = None) -> tuple[Data, TableCursor]:
        if cursor is None:
            self._renew()
        table = self._tables[cursor["table"] if cursor else -1]
        scope = self._progress.running_scope()
        running = self.running or self._is_stale() or table is not self.table
        rows, cursor = table.read(cursor, MOST_NODES_AT_ONCE if running else None)
        cursor["table"] = self._tables.index(table)
        run: Data = {
            "running": running,
            "nodes": len(self.graph),
            "openScope": scope.id if scope else None,
            "obstacles": [(clean(reason), node) for reason, node in self.graph.obstacles],
        }
        if not running:
            run |= self._find()
        if self.table.has_accelerator:
            run |= self._timing(running)
        return {"graph": rows, "run": run, "notices": list(map(clean, self.trace.notices))}, cursor

    def summary(self) -> str:
        return "\n".join([repr(self.trace), *self.trace.notices])

    def overview(self) -> Data:
        """The folded graph cannot show the run, so its warnings are kept as text."""
        overview, error = super().overview(), error_text(self.trace)
        failure = [] if error is None else [f"The run raised {error}"]
        overview["notices"] += [*map(clean, self.trace.notices), *failure]
        if patched := patched_nodes(self.trace):
            overview["notices"].append(f"Patched: {', '.join(name for _, name in patched)}")
        return overview

    def on_value(
        self,
        node: int,
        output: int = 0,
        index: list[int] | None = None,
        row: int = 0,
        column: int = 0,
        axes: list[int] | None = None,
        round: int | None = None,
    ) -> Data:
        """`round` counts the times that a node inside a loop ran."""
        if self.running:
            raise UsageError("values can be had once the trace has ended")
        node = self.id_at(node)
        rounds, about = self._choose_round(node, round)
        if self._inspected is None or self._inspected[0] != (node, output, rounds):
            self._inspected = None
            value = self.trace.value(node, round=rounds)
            array = values.as_numbers(value[output] if isinstance(value, tuple) else value)
            self._inspected = (node, output, rounds), array, values.statistics(array) | about
        _, array, statistics = self._inspected
        return statistics | {"slice": values.slice_of(array, index or [], row, column, axes)}

    def _choose_round(self, node_id: int, chosen: int | None) -> tuple[Rounds | None, Data]:
        """By default the round in which a NaN starts, or else the last."""
        interior = data_of(self.trace).interior()
        if interior is None or not interior.is_inside(node_id):
            return None, {}
        known = interior.unrolled.rounds_of(interior.nesting.nodes[node_id])
        if not known or not known[0]:
            return None, {}
        if chosen is None:
            birth = interior.birth
            chosen = known.index(birth.rounds) if birth and birth.rounds in known else len(known)
        chosen = min(max(chosen, 0), len(known) - 1)
        return known[chosen], {"round": {"at": chosen, "of": len(known), "rounds": known[chosen]}}

    def on_attention(self, node: int, batch: int = 0, head: int = 0) -> Data:
        data = data_of(self.trace)
        data.require_finished()
        if self._attention is None or self._attention[0] != node:
            self._attention = None
            found = data.attention(self.id_at(node))
            self._attention = node, values.as_numbers(found.weights), found.caveat
        _, weights, caveat = self._attention
        return heads_of(weights, batch, head) | {"caveat": caveat}

    def on_zero(self, node: int, scope: int | None = None) -> Data:
        """Zero the value of a scope if one is given, and else that of `node`."""
        graph, data = self.trace.graph, data_of(self.trace)
        data.require_finished()
        call = None if scope is None else self.graph.scopes[scope]
        if self.inlined and call:
            called = self.inlined.called.get(call)
            call = called.scope if called and called.graph is graph else None
        name = self.id_at(node) if call is None else Targets(graph).path_of(call)
        found = zero(data, name)
        self.table.extend()
        moved = found.results
        if self.inlined:
            moved = {self.inlined.top.values[value]: error for value, error in moved.items()}
        results = [
            (title, max(errors))
            for title, group in self.table.results().items()
            if (errors := [moved[value] for value in group if value in moved])
        ]
        return {
            "name": clean(found.target.name),
            "node": self.position(found.target.values[0].node),
            "errors": [(self.position(at), error) for at, error in found.errors.items()],
            "results": results,
            "refusal": clean(found.refusal),
            "skipsBackward": found.skips_backward,
            "python": clean(python_for(graph, name, variable_of(self.trace) or "trace")),
        }

    def _timing(self, running: bool) -> Data:
        """Rows that were sent while it ran have the times of launches."""
        if running:
            self._has_early_times = True
            return {"clock": Clock.LAUNCH}
        if not times_an_accelerator(self.graph.nodes):
            return {}
        if self._has_early_times and self.graph.clock is Clock.DEVICE:
            times = self.table.columns["time"][:] = [n.time_ns // 100 for n in self.graph.nodes]
            return {"clock": Clock.DEVICE, "times": times}
        return {"clock": self.graph.clock}

    def _find(self) -> Data:
        """What is known only once the run has ended."""
        if self._findings is None:
            findings: Data = {}
            graph, data = self.graph, data_of(self.trace)
            if any(n.kind is Kind.CONSTANT and n.id not in graph.arrays for n in graph.nodes):
                findings["lacksWeights"] = True
            if attention := list(filter(AttentionFinder(graph).is_attention, graph.nodes)):
                findings["attention"] = [node.id for node in attention]
            if patched := patched_nodes(self.trace):
                findings["patched"] = patched
            if self.trace.error is not None:
                findings["error"] = error_text(self.trace)
            if (stats := data.stats) is not None:
                findings["nonfinite"] = path = list(map(self.position, data.nonfinite_path()))
                reads = data.read_stats
                if self.inlined and (interior := data.interior()):
                    stats, reads = self.inlined.stats(interior.stats), {}
                    findings |= _describe_birth(interior)
                findings["stats"] = self._stats_columns(stats) | {
                    "masked": masked_nodes(self.graph, stats),
                    "harmed": harmed_nodes(self.graph, stats, reads, path),
                }
            self._findings = findings
        return self._findings

    def _stats_columns(self, by_value: dict[Value, Stats]) -> Data:
        """Each node's range over all its outputs, and its counts where they are not 0."""
        lows: list[float | None] = [None] * len(self.graph)
        highs = lows.copy()
        counts: dict[int, tuple[int, int]] = {}
        for value, stats in by_value.items():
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


def table_of_trace(trace: Trace) -> GraphTable:
    graph, interior = trace.graph, data_of(trace).interior()
    return BodyTable(interior.inlined, interior.runs) if interior else GraphTable(graph)


def _describe_birth(interior: Interior) -> Data:
    birth = interior.birth
    if not birth or not birth.path or not birth.stats:
        return {}
    within = interior.within(interior.nesting.nodes[birth.path[0]], birth.rounds)
    return {
        "birth": {
            "isNan": birth.stats.nan > 0,
            "within": clean(within),
            "doubt": clean(birth.doubt),
        }
    }


def patched_nodes(trace: Trace) -> list[tuple[int, str]]:
    """By their places in the view."""
    patched, interior = data_of(trace).patched, data_of(trace).interior()
    by_node = patched.by_node() if patched else {}
    if patched and interior:
        by_node = interior.inlined.patches(patched.patches)
    return [(node, clean(patches[-1].name)) for node, patches in by_node.items()]


def error_text(trace: Trace) -> str | None:
    error = trace.error
    return None if error is None else shortened_error("".join(format_exception_only(error)).strip())
