"""The feed of a run's memory: its buffers as columns, with the graph and the source."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jitviz.analysis.memory.buffers import Buffer, live_bytes
from jitviz.analysis.memory.report import Memory, failure_text, measured_of
from jitviz.dialects import op_info
from jitviz.ir import Kind, Node
from jitviz.ir.lifetimes import Role
from jitviz.views.base.source_table import SourceTable, clean
from jitviz.views.feed import Data, Feed
from jitviz.views.graph_table import GraphTable
from jitviz.views.memory.picture import draw, fullest_nodes
from jitviz.views.stored import OUTPUT_BYTES, PICTURE_BYTES, pack
from jitviz.views.trace.feed import MOST_NODES_AT_ONCE, MOST_STORED_NODES

# An overview keeps the most of these moments that fit in a notebook's output.
_MOMENTS = (400, 100, 25, 1)
_ROLES = list(Role)
_COLUMNS = ("node", "start", "end", "lastUse", "bytes", "count", "role", "device", "name", "place")


class _Row(NamedTuple):
    """A buffer, or in an overview the like ones that are alive at the same moments."""

    first: Buffer
    start: int
    end: int
    bytes: int
    buffers: int


class MemoryFeed(Feed):
    kind = "memory"

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        measured = measured_of(memory)
        self._graph = measured.graph
        self._table = GraphTable(self._graph)
        self._devices = {name: Memory(measured, name) for name in memory.devices}
        self._buffers = [buffer for buffer in measured.buffers if buffer.device in self._devices]

    @property
    def is_large(self) -> bool:
        return len(self._graph) > MOST_NODES_AT_ONCE

    def read(self, cursor: None = None) -> tuple[Data, None]:
        self._table.extend()
        rows = (_Row(item, item.start, item.end, item.bytes, 1) for item in self._buffers)
        data = self._snapshot(rows, self._table.sources)
        return data | {"graph": self._table.read()[0]}, None

    def summary(self) -> str:
        return clean(repr(self.memory))

    def picture(self) -> str | None:
        if not self._devices:
            return None
        device, memory = next(iter(self._devices.items()))
        return draw(self._on(device), len(self._graph), memory.peak, memory.resident)

    def stored(self) -> Data | None:
        return self.read()[0] if len(self._graph) <= MOST_STORED_NODES else None

    def overview(self) -> Data:
        """No graph, and only the fullest moments. What it says of those is exact."""
        for count in _MOMENTS:
            moments = {0}
            for device, memory in self._devices.items():
                live = live_bytes(self._on(device), len(self._graph))
                moments.update(fullest_nodes(live, count), [memory.peak_node or 0])
            sources, ordered = SourceTable(), sorted(moments)
            data = self._snapshot(self._merged(ordered), sources)
            data["moments"] = ordered
            lines = sources.lines if count > 1 else []
            data["sources"] = {"frames": sources.frames, "files": sources.files, "lines": lines}
            if len(pack(self.kind, data)["data"]) <= OUTPUT_BYTES - PICTURE_BYTES:
                break
        return data

    def check_selection(self, ids: list[int]) -> None:
        for node_id in (min(ids), max(ids)) if ids else ():
            self._graph.node(node_id)

    def _on(self, device: str) -> list[Buffer]:
        return [buffer for buffer in self._buffers if buffer.device == device]

    def _merged(self, moments: list[int]) -> Iterable[_Row]:
        bounds = [*moments, len(self._graph)]
        rows: dict[object, _Row] = {}
        for buffer in self._buffers:
            start, end = (bounds[bisect_left(moments, at)] for at in (buffer.start, buffer.end))
            if start < end:
                node = buffer.node
                key = start, end, node.stack, node.scope.path, node.op, buffer.role, buffer.device
                row = rows.get(key) or _Row(buffer, start, end, 0, 0)
                rows[key] = row._replace(bytes=row.bytes + buffer.bytes, buffers=row.buffers + 1)
        return rows.values()

    def _snapshot(self, rows: Iterable[_Row], sources: SourceTable) -> Data:
        places: dict[tuple[str, int], int] = {}
        names: dict[object, int] = {}
        texts: list[tuple[str, str]] = []
        devices = list(self._devices)

        def place_of(node: Node) -> int:
            return places.setdefault((node.scope.path, sources.index(node.stack)), len(places))

        table = []
        for buffer, start, end, size, count in rows:
            node, kind = buffer.node, buffer.value.type
            name = names.setdefault((node.op, node.label, kind), len(names))
            if name == len(texts):
                texts.append((clean(_title(node)), str(kind._replace(device="cpu"))))
            last_use = -1 if buffer.last_use is None else buffer.last_use
            role, device = _ROLES.index(buffer.role), devices.index(buffer.device)
            life = node.id, start, end, last_use
            table.append((*life, size, count, role, device, name, place_of(node)))
        summaries = [
            {
                "name": clean(name),
                "peak": memory.peak,
                "peakNode": memory.peak_node,
                "resident": memory.resident,
                "failure": clean(failure_text(memory) or ""),
                "limits": list(map(clean, memory.limits)),
                "advice": [
                    (clean(item.text), item.node, place_of(self._graph.nodes[item.node]))
                    for item in memory.advice
                ],
            }
            for name, memory in self._devices.items()
        ]
        return {
            "name": clean(self._graph.name),
            "nodes": len(self._graph),
            "roles": _ROLES,
            "devices": summaries,
            "backward": self._backward_passes(),
            "buffers": _columns(table),
            "names": texts,
            "places": [(clean(scope), frame) for scope, frame in places],
        }

    def _backward_passes(self) -> list[tuple[int, int]]:
        stages = groupby(self._graph.nodes, lambda node: node.stage)
        runs = [[node.id for node in nodes] for stage, nodes in stages if stage]
        return [(run[0], run[-1] + 1) for run in runs] if len(runs) <= _MOMENTS[1] else []


def _columns(rows: Sequence[tuple[int, ...]]) -> Data:
    """Ids go as differences, which compress well."""
    table = np.array(rows, np.int64).reshape(-1, len(_COLUMNS))
    columns = dict(zip(_COLUMNS, table.T, strict=True))
    for name in ("start", "end", "lastUse"):
        columns[name] = columns[name] - columns["node"]
    columns["node"] = np.diff(columns["node"], prepend=0)
    return {name: column.tolist() for name, column in columns.items()}


def _title(node: Node) -> str:
    return node.label if node.label and node.kind is not Kind.OP else op_info(node.op).title
