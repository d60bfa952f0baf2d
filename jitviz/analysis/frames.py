"""Graphs as pandas frames."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jitviz.ir import Node, Stats, Value

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    *("node", "inputs", "kind", "op", "label", "stage", "scope"),
    *("file", "line", "user_file", "user_line", "shape", "dtype", "time_us", "forward", "error"),
)
STATS_COLUMNS = Stats._fields

_UNKNOWN = Stats(math.nan, math.nan, 0, 0)


def node_stats(node: Node, stats: Mapping[Value, Stats]) -> Stats:
    """The statistics of all the node's outputs together."""
    found = [stats[value] for value in node.outputs if value in stats]
    if len(found) <= 1:
        return found[0] if found else _UNKNOWN
    ranged = [item for item in found if not math.isnan(item.min)]
    return Stats(
        min((item.min for item in ranged), default=math.nan),
        max((item.max for item in ranged), default=math.nan),
        sum(item.nan for item in found),
        sum(item.inf for item in found),
    )


def node_row(node: Node) -> tuple[Any, ...]:
    """The node's entries for `COLUMNS`."""
    site, user_site = node.site, node.user_site
    first = node.outputs[0].type if node.outputs else None
    return (
        node.id,
        node.inputs,
        node.kind.value,
        node.op,
        node.label,
        node.stage,
        node.scope.path,
        *((site.file, site.line) if site else (None, None)),
        *((user_site.file, user_site.line) if user_site else (None, None)),
        *((first.shape, first.dtype) if first else (None, None)),
        node.time_ns / 1000,
        node.forward,
        node.error,
    )


def to_frame(nodes: Iterable[Node], stats: Mapping[Value, Stats] | None = None) -> "pd.DataFrame":
    import pandas as pd

    if stats is None:
        frame = pd.DataFrame([node_row(node) for node in nodes], columns=list(COLUMNS))
    else:
        rows = [node_row(node) + node_stats(node, stats) for node in nodes]
        frame = pd.DataFrame(rows, columns=[*COLUMNS, *STATS_COLUMNS])
    return frame.astype(dict.fromkeys(("line", "user_line", "forward"), "Int64"))
