"""What `stats=` and `keep=` take from each output as it is made."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from jitviz.dialects import dialect_named, op_info, start_stats
from jitviz.ir import Array, Node, Stats, Value
from jitviz.traces.data import RunData


class Observer:
    def __init__(self, data: RunData, keep: Sequence[str]) -> None:
        self._data, self._keep = data, keep
        self._is_kept = cache(lambda scope: any(map(scope.matches, keep)))
        self._pending: list[tuple[dict[Any, Stats], object, Callable[[], Stats]]] = []

    def see(self, node: Node, arrays: Sequence[Array]) -> None:
        stats, is_kept = self._data.stats, self._keep and self._is_kept(node.scope)
        for value, array in zip(node.outputs, arrays, strict=True):
            if is_kept:
                self._data.value_store.kept[value] = dialect_named(value.type.library).copy(array)
            if stats is None or op_info(node.op).is_uninitialised:
                continue
            if (source := _rearranged(node, value)) and source in stats:
                stats[value] = stats[source]
            else:
                self._measure(stats, value, start_stats(value, array, node.op))

    def see_read(self, reader: int, value: Value, array: Array) -> None:
        """Note an operand whose statistics are out of date, since an alias was written."""
        if self._data.stats is not None:
            found = dialect_named(value.type.library).stats(array)
            self._measure(self._data.read_stats, (reader, value), found)

    def _measure(
        self, table: dict[Any, Stats], key: object, found: Stats | Callable[[], Stats] | None
    ) -> None:
        if callable(found):
            self._pending.append((table, key, found))
        elif found is not None:
            table[key] = found

    def finish(self) -> None:
        """Wait for the statistics that a device is still working on."""
        for table, key, fetch in self._pending:
            table[key] = fetch()
        self._pending.clear()
        for glob in self._keep:
            if not any(scope.matches(glob) for scope in self._data.graph.scopes):
                self._data.notices.append(f"keep={glob!r} matches no scope")


def _rearranged(node: Node, value: Value) -> Value | None:
    """The operand that has just the elements of this output, if there is one."""
    if node.after or not op_info(node.op).rearranges or not node.args:
        return None
    source = node.args[0]
    is_as_large = type(source) is Value and source.type.size == value.type.size
    return source if is_as_large and source.type.dtype == value.type.dtype else None
