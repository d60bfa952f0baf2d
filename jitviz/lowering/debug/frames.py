"""A handle table's kernels and findings, as the frames that users get."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from jitviz.analysis.frames import frame_of
from jitviz.lowering.core.findings import Row
from jitviz.lowering.core.handles import HandleTable, NamedKernel
from jitviz.lowering.debug.info import SOURCE_COLUMNS, source_columns

if TYPE_CHECKING:
    import pandas as pd

_ROW_COLUMNS = ("handle", *SOURCE_COLUMNS[:4], *Row._fields[1:], *SOURCE_COLUMNS[4:])


def kernels(table: HandleTable, computes_in: list[str | None] | None = None) -> "pd.DataFrame":
    rows = [
        (*kernel[:4], table.leading_node(kernel.handles).scope.path, kernel.method)
        for kernel in table.kernels
    ]
    frame = frame_of(rows, ("kernel", "op_type", "handles", "precision", "scope", "method"))
    frame["computes_in"] = computes_in or [None] * len(rows)
    return frame


def times(table: HandleTable, timed: Iterable[tuple[NamedKernel, float]]) -> "pd.DataFrame":
    rows = [
        (kernel.name, kernel.handles, scope, time, kernel.op_type, *lines)
        for kernel, time in timed
        for _, scope, *lines in [source_columns(table.leading_node(kernel.handles))]
    ]
    columns = ("kernel", "handles", "scope", "time_us", "op_type", *SOURCE_COLUMNS[2:])
    return frame_of(rows, columns)


def comparison(table: HandleTable, method: str) -> "pd.DataFrame":
    found = table.findings.of(method).rows
    rows = [(*found[handle], *source_columns(table.node(handle))) for handle in sorted(found)]
    return frame_of(rows, (*Row._fields, *SOURCE_COLUMNS)).reindex(columns=_ROW_COLUMNS)
