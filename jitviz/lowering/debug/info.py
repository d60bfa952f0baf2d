"""`BackendDebugInfo`, the public face of a handle table, and the columns that its frames share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.analysis.frames import frame_of
from jitviz.display import Displayable
from jitviz.ir import Frame, Node, ScopeKind
from jitviz.lowering.core.handles import HandleTable

if TYPE_CHECKING:
    import pandas as pd

SOURCE_COLUMNS = ("op", "scope", "file", "line", "user_file", "user_line")


class InlinedCall(NamedTuple):
    function: str
    call_site: Frame | None
    module_type: str | None
    instance_name: str | None


class DebugEntry(NamedTuple):
    source_range: Frame | None
    op_name: str
    inlined_call_stack: tuple[InlinedCall, ...] | None  # outermost first; None at the top level


class BackendDebugInfo(Displayable):
    """The map from a lowered module's handles to its source. It is saved outside the module.

    >>> info = jv.lower(jv.trace(np.negative, np.ones(2))).debug_info
    >>> [op for _, op, _ in info.get_debug_info_map().values()]
    ['input', 'numpy.negative']
    """

    def __init__(self) -> None:
        self._map: dict[int, DebugEntry] | None = None
        self._table = HandleTable()

    def get_debug_info_map(self) -> dict[int, DebugEntry] | None:
        """`{handle: (source_range, op_name, inlined_call_stack)}`, or None until it is set."""
        return self._map

    def set_debug_info_map(self, debug_info_map: Mapping[int, Sequence[Any]]) -> None:
        self._map = {handle: DebugEntry(*entry) for handle, entry in debug_info_map.items()}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each handle. Its `fate` is `kernel`, `folded`, `removed` or `input`.

        Under `torch.compile` it may also be `recomputed`, `eager` or `unmatched`, and `match` says
        how it was found.

        >>> jv.lower(jv.trace(np.negative, np.ones(2))).debug_info.to_frame().fate.tolist()
        ['input', 'kernel']
        """
        rows = []
        for handle, entry in (self._map or {}).items():
            place = self._table.places.get(handle)
            node, method = (place.node.id, place.method) if place else (handle, None)
            described = source_columns(place.node) if place else _entry_columns(entry)
            rows.append((handle, node, *described, self._table.fates.get(handle), method))
        frame = frame_of(rows, ("handle", "node", *SOURCE_COLUMNS, "fate", "method"))
        if compiled := self._table.compiled:
            frame["match"] = [compiled.matches.get(handle) for handle in frame["handle"]]
        return frame

    def __repr__(self) -> str:
        if self._map is None:
            return "<BackendDebugInfo, empty>"
        kernels = self._table.kernels
        return f"<BackendDebugInfo: {len(self._map):,} handles, {len(kernels):,} kernels>"


def table_of(info: BackendDebugInfo) -> HandleTable:
    return info._table


def info_of(table: HandleTable, into: BackendDebugInfo | None = None) -> BackendDebugInfo:
    """An importer whose frame has more columns fills an instance of its own subclass."""
    info = into or BackendDebugInfo()
    info._table = table
    info._map = {handle: _entry_of(node) for handle, (_, node) in table.places.items()}
    return info


def _entry_of(node: Node) -> DebugEntry:
    calls = []
    for scope in list(node.scope.lineage())[-2::-1]:
        site = scope.call_site.site if scope.call_site else None
        if scope.kind is ScopeKind.MODULE:
            calls.append(InlinedCall("forward", site, scope.type_name, scope.name))
        else:
            calls.append(InlinedCall(scope.name, site, None, None))
    return DebugEntry(node.site, node.op, tuple(calls) or None)


def source_columns(node: Node) -> tuple[object, ...]:
    """The entries for `SOURCE_COLUMNS`."""
    return (node.op, node.scope.path, *_file_and_line(node.site, node.user_site))


def _entry_columns(entry: DebugEntry) -> tuple[object, ...]:
    scope = ".".join(call[3] or call[0] for call in entry.inlined_call_stack or ())
    site = entry.source_range if isinstance(entry.source_range, Frame) else None
    return (entry.op_name, scope, *_file_and_line(site, None))


def _file_and_line(*frames: Frame | None) -> list[str | int | None]:
    return [item for at in frames for item in ((at.file, at.line) if at else (None, None))]
