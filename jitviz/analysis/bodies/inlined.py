"""A graph as it is written: each body once, in its node's place. It is only to look at."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jitviz.analysis import frames
from jitviz.analysis.bodies.flat import Flat, Visit
from jitviz.dialects import flow_of
from jitviz.dialects.flow import GLUE, Flow, Port
from jitviz.ir import Graph, Kind, Node, Scope, Stats, Value, values_in
from jitviz.ir.nesting import Nesting, name_of, results_of
from jitviz.ir.scope import join_path
from jitviz.runtime.patches import Patch

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("parent", "body", "runs")


class Inlined(Flat):
    """A body's ops read straight from outside. Its other inputs get a node each: the ports.

    A control-flow node comes after its bodies, and reads their results.
    """

    def __init__(self, nesting: Nesting) -> None:
        super().__init__(nesting)
        self.frames: dict[Scope, Node] = {}  # the scope around each node's bodies
        self.bodies: dict[Scope, Graph] = {}  # a node's only body has no scope of its own
        # By position: each port, and the position of what it is in the next round.
        self.ports: dict[int, tuple[Port, int | None]] = {}
        self._build()

    def stats(self, *parts: Mapping[Value, Stats] | None) -> dict[Value, Stats]:
        """The statistics of the run's values and of those inside, by their copies."""
        known = {value: stats for part in parts for value, stats in (part or {}).items()}
        return {
            copy: known[value]
            for origin, node in zip(self.origins, self.graph.nodes, strict=True)
            for value, copy in zip(origin.outputs, node.outputs, strict=True)
            if value in known
        }

    def patches(self, patches: Iterable[Patch]) -> dict[int, list[Patch]]:
        """By the position of the value that each replaces."""
        found: dict[int, list[Patch]] = {}
        for patch in patches:
            places = [(inner.body, inner.patch) for inner in patch.inside]
            for graph, own in places or [(self.nesting.graph, patch)]:
                found.setdefault(self.position(graph.nodes[own.values[0].node]), []).append(patch)
        return found

    def row(self, node: Node, runs: Mapping[Graph, int]) -> tuple[object, ...]:
        """A node's entries for the frame's columns and `COLUMNS`. Costs count all its runs."""
        holder = self.nesting.holder.get(node)
        if holder is None:
            return *frames.node_row(node), None, None, 1
        copy, count = self.graph.nodes[self.position(node)], runs.get(holder.body)
        row: dict[str, Any] = dict(zip(frames.COLUMNS, frames.node_row(copy), strict=True))
        visit = self.visits[holder.body, ()]
        read = values_in(visit.mapped(node.operands)) if node.subgraphs else ()
        inputs = dict.fromkeys(self.ids[at] for at in [v.node for v in read] or copy.inputs)
        row.update(node=self.nesting.ids[node], inputs=tuple(inputs), forward=None)
        row.update(kind=node.kind.value, op=node.op, scope=visit.scopes[node.scope].path)
        if count is not None and node.kind is Kind.OP:
            row.update(flops=row["flops"] * count, bytes=row["bytes"] * count)
        return *row.values(), self.nesting.ids[holder.node], name_of(holder.body), count

    def to_frame(
        self, runs: Mapping[Graph, int], stats: Mapping[Value, Stats] | None
    ) -> "pd.DataFrame":
        """`stats` are by the run's own values. The index is the id."""
        nodes = [node for node in self.nesting.nodes if node in self.positions]
        rows = [self.row(node, runs) for node in nodes]
        columns: tuple[str, ...] = frames.COLUMNS + COLUMNS
        if stats is not None:
            pairs = zip(rows, nodes, strict=True)
            rows = [row + frames.node_stats(node, stats) for row, node in pairs]
            columns += frames.STATS_COLUMNS
        frame = frames.frame_of(rows, columns, forward="Int64", parent="Int64", runs="Int64")
        return frame.set_axis(frame.node.to_numpy())

    def _expand(self, node: Node, visit: Visit) -> None:
        flow, frame = flow_of(node), self._frame(node, visit)
        self.frames[frame] = node
        kwargs = visit.mapped(dict(node.kwargs))
        ports: dict[int, Port] = {}
        for index, body in enumerate(node.subgraphs):
            if node.subgraphs[1:]:
                inner = self._enter(node, body, visit, frame, ())
            else:
                frame.path = join_path(frame.path, name_of(body))
                inner = self._visit(node, body, visit, frame, ())
            self.bodies[inner.scope] = body
            ports |= self._add_ports(flow.ports[index], visit, inner)
            self._copy_graph(inner)
            results = inner.mapped(results_of(body))
            name = name_of(body)
            kwargs[f"{name} {index}" if name in kwargs else name] = results
        # TorchScript's blocks leave their constant results out, which moves the others.
        nexts: dict[int | None, object] = dict(enumerate(results)) if flow.is_interpreted else {}
        for position, port in ports.items():
            self.ports[position] = port, getattr(nexts.get(port.carried), "node", None)
        self._copy_as(node, visit, frame, visit.mapped(_own_arguments(node, flow)), kwargs)

    def _add_ports(self, ports: Iterable[Port], outer: Visit, inner: Visit) -> dict[int, Port]:
        added = {}
        for entry, port in zip(inner.graph.inputs, ports, strict=True):
            value, source = entry.outputs[0], outer.mapped(port.source)
            if port.is_plain and type(source) is Value:
                inner.values[value] = source
                continue
            args, label = () if source is None else (source,), entry.label or "input"
            made = self._add(entry, inner, inner.scope, _op(port), args, [value.type], label=label)
            inner.values[value], added[made.id] = made.outputs[0], port
        return added


def _op(port: Port) -> str:
    if port.carried is not None:
        return f"{GLUE}carried"
    return GLUE + ("round" if port.counts else "given" if port.axis is None else "row")


def _own_arguments(node: Node, flow: Flow) -> tuple[Any, ...]:
    """Those that the node does more with than hand them to a body."""
    handed = set(values_in([port.source for ports in flow.ports for port in ports]))
    handed.difference_update(values_in(flow.deciders))
    return tuple(
        item
        for item in node.args
        if item is not None
        and not (handed.issuperset(values_in(item)) and isinstance(item, Value | list | tuple))
    )
