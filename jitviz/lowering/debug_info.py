"""Debug handles, and what leads from one back to the source."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.display import Displayable
from jitviz.ir import Frame, Graph, Kind, Node, ScopeKind
from jitviz.lowering.findings import Findings

if TYPE_CHECKING:
    import pandas as pd


class InlinedCall(NamedTuple):
    function: str
    call_site: Frame | None
    module_type: str | None
    instance_name: str | None


class DebugEntry(NamedTuple):
    source_range: Frame | None
    op_name: str
    inlined_call_stack: tuple[InlinedCall, ...] | None  # outermost first; None at the top level


class Place(NamedTuple):
    method: str
    node: Node


class NamedKernel(NamedTuple):
    """`reads` are positions among the kernels of the same method."""

    name: str
    op_type: str
    handles: tuple[int, ...]
    precision: str = "fp32"
    reads: tuple[int, ...] = ()
    method: str = "forward"


def all_nodes(graph: Graph) -> list[Node]:
    """In the order of their handles: the graph's own by id, then those of its subgraphs."""
    nodes = list(graph.nodes)
    for node in nodes:
        for subgraph in node.subgraphs:
            nodes += subgraph.nodes
    return nodes


class BackendDebugInfoRecorder:
    """Numbers the nodes of one module's graphs, alike in every lowering of it."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []

    def generate_debug_handles(self, graph: Graph) -> dict[Node, int]:
        nodes = all_nodes(graph)
        handles = {node: len(self._nodes) + index for index, node in enumerate(nodes)}
        self._nodes += nodes
        return handles

    def stop_recording(self) -> dict[int, DebugEntry]:
        return dict(enumerate(map(entry_of, self._nodes)))


def entry_of(node: Node) -> DebugEntry:
    calls = []
    for scope in list(node.scope.lineage())[-2::-1]:
        site = scope.call_site.site if scope.call_site else None
        if scope.kind is ScopeKind.MODULE:
            calls.append(InlinedCall("forward", site, scope.type_name, scope.name))
        else:
            calls.append(InlinedCall(scope.name, site, None, None))
    return DebugEntry(node.site, node.op, tuple(calls) or None)


class BackendDebugInfo(Displayable):
    """The map from a lowered module's handles to its source. It is saved outside the module."""

    def __init__(self) -> None:
        self._map: dict[int, DebugEntry] | None = None
        self._module_id = ""
        self._type_name = ""
        self._graphs: dict[str, Graph] = {}  # by method
        self._places: dict[int, Place] = {}
        self._kernels: list[NamedKernel] = []
        self._fates: dict[int, str] = {}
        self._findings = Findings()

    def get_debug_info_map(self) -> dict[int, DebugEntry] | None:
        """`{handle: (source_range, op_name, inlined_call_stack)}`, or None until it is set."""
        return self._map

    def set_debug_info_map(self, debug_info_map: Mapping[int, Any]) -> None:
        self._map = {handle: DebugEntry(*entry) for handle, entry in debug_info_map.items()}

    def to_frame(self) -> pd.DataFrame:
        """One row for each handle. Its `fate` is `kernel`, `folded`, `removed` or `input`."""
        rows = []
        for handle, entry in (self._map or {}).items():
            place = self._places.get(handle)
            node, method = (place.node.id, place.method) if place else (handle, None)
            described = self._columns(handle) if place else _columns_of(entry)
            rows.append((handle, node, *described, self._fates.get(handle), method))
        return frame_of(rows, ("handle", "node", *SOURCE_COLUMNS, "fate", "method"))

    def __repr__(self) -> str:
        if self._map is None:
            return "<BackendDebugInfo, empty>"
        return f"<BackendDebugInfo: {len(self._map):,} handles, {len(self._kernels):,} kernels>"

    def _columns(self, handle: int) -> tuple[Any, ...]:
        """The entries for `SOURCE_COLUMNS`."""
        node = self._places[handle].node
        return (node.op, node.scope.path, *_file_and_line(node.site, node.user_site))

    def _leading(self, handles: Sequence[int]) -> int:
        """The handle to name a kernel by: its first op that is more than a view."""
        nodes = {handle: self._places[handle].node for handle in handles}
        return next((handle for handle in handles if not is_view(nodes[handle])), handles[0])


SOURCE_COLUMNS = ("op", "scope", "file", "line", "user_file", "user_line")


def is_view(node: Node) -> bool:
    return not node.writes and all(value.base for value in node.outputs)


def _columns_of(entry: DebugEntry) -> tuple[Any, ...]:
    scope = ".".join(call[3] or call[0] for call in entry.inlined_call_stack or ())
    site = entry.source_range if isinstance(entry.source_range, Frame) else None
    return (entry.op_name, scope, *_file_and_line(site, None))


def _file_and_line(*frames: Frame | None) -> list[Any]:
    return [item for at in frames for item in ((at.file, at.line) if at else (None, None))]


def frame_of(rows: Iterable[Sequence[Any]], columns: Sequence[str]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(list(rows), columns=list(columns))
    return frame.astype({name: "Int64" for name in ("line", "user_line") if name in columns})


def describe(
    graphs: Mapping[str, Graph],
    places: Mapping[int, Place],
    kernels: Sequence[NamedKernel] = (),
    folded: Collection[int] = (),
    module_id: str = "",
    type_name: str = "",
) -> BackendDebugInfo:
    """The debug info of a lowering, ours or another tool's."""
    info = BackendDebugInfo()
    info.set_debug_info_map({handle: entry_of(place.node) for handle, place in places.items()})
    info._graphs, info._places, info._kernels = dict(graphs), dict(places), list(kernels)
    info._module_id = module_id
    info._type_name = type_name or next((graph.name for graph in graphs.values()), "")
    running = {handle for kernel in kernels for handle in kernel.handles}
    for handle, (_, node) in places.items():
        if handle in running:
            info._fates[handle] = "kernel"
        elif node.kind is Kind.INPUT:
            info._fates[handle] = "input"
        else:
            info._fates[handle] = "folded" if handle in folded else "removed"
    return info
