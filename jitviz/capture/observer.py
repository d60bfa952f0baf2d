"""What `stats=` and `keep=` take from each output as it is made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitviz.dialects import dialect_named
from jitviz.ir import Node, Scope, Value

if TYPE_CHECKING:
    from jitviz.capture.recorder import Record

# Their outputs hold the same elements as their first operand.
_REARRANGING = (
    *("aten.t.", "aten.view.", "aten._unsafe_view.", "aten.transpose.", "aten.permute."),
    *("aten.detach.", "aten.alias.", "aten.unsqueeze.", "aten.squeeze.", "aten.clone."),
    *("aten.expand.", "numpy.transpose", "numpy.ndarray.reshape"),
)
_UNINITIALISED = ("aten.empty", "aten.new_empty", "numpy.empty")


class Observer:
    def __init__(self, record: Record, keep: Sequence[str]) -> None:
        self._record = record
        self._keep = keep
        self._kept_scopes: dict[Scope, bool] = {}
        self._pending: list[tuple[dict[Any, Any], Any, Any]] = []

    def see(self, node: Node, arrays: Sequence[Any]) -> None:
        stats = self._record.stats
        kept = bool(self._keep) and self._is_kept(node)
        for value, array in zip(node.outputs, arrays, strict=True):
            dialect = dialect_named(value.type.library)
            if kept:
                self._record.recall.kept[value] = dialect.copy(array)
            if stats is None or node.op.startswith(_UNINITIALISED):
                continue
            found = self._inherited(node, value) or dialect.stats(array)
            if found is not None:
                self._pend(stats, value, found)

    def see_read(self, reader: int, value: Value, array: Any) -> None:
        """Note an operand whose statistics are out of date, since an alias was written."""
        if self._record.stats is not None:
            found = dialect_named(value.type.library).stats(array)
            if found is not None:
                self._pend(self._record.read_stats, (reader, value), found)

    def _pend(self, table: dict[Any, Any], key: Any, found: Any) -> None:
        if callable(found):
            self._pending.append((table, key, found))
        else:
            table[key] = found

    def finish(self) -> None:
        """Wait for the statistics that a device is still working on."""
        for table, key, fetch in self._pending:
            table[key] = fetch()
        self._pending.clear()
        for glob in self._keep:
            if not any(scope.matches(glob) for scope in self._record.graph.scopes):
                self._record.notices.append(f"keep={glob!r} matches no scope")

    def _inherited(self, node: Node, value: Value) -> Any:
        if node.after or not node.op.startswith(_REARRANGING) or not node.args:
            return None
        source = node.args[0]
        same = type(source) is Value and source.type.size == value.type.size
        if same and source.type.dtype == value.type.dtype:
            return (self._record.stats or {}).get(source)
        return None

    def _is_kept(self, node: Node) -> bool:
        scope = node.scope
        if scope not in self._kept_scopes:
            self._kept_scopes[scope] = any(map(scope.matches, self._keep))
        return self._kept_scopes[scope]
