"""Graphs as pandas frames."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING

from jitviz.analysis.cost import flops, output_bytes
from jitviz.ir import Node, Stats, Value
from jitviz.ir.devices import Clock, clock_of, times_an_accelerator

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    *("node", "inputs", "kind", "op", "label", "stage", "scope"),
    *("file", "line", "user_file", "user_line", "shape", "dtype", "time_us", "forward", "error"),
    *("bytes", "flops"),
)
STATS_COLUMNS = Stats._fields


def node_stats(node: Node, stats: Mapping[Value, Stats]) -> Stats:
    """The statistics of all the node's outputs together."""
    found = [stats[value] for value in node.outputs if value in stats]
    return reduce(Stats.merged, found) if found else Stats(math.nan, math.nan, 0, 0)


def node_row(node: Node) -> tuple[object, ...]:
    """The node's entries for `COLUMNS`."""
    site, user_site = node.site, node.user_site
    first = node.outputs[0].type if node.outputs else None
    head = node.id, node.inputs, node.kind.value, node.op, node.label, node.stage, node.scope.path
    line = (site.file, site.line) if site else (None, None)
    user_line = (user_site.file, user_site.line) if user_site else (None, None)
    array = (first.shape, first.dtype) if first else (None, None)
    cost = output_bytes(node), flops(node)
    return *head, *line, *user_line, *array, node.time_ns / 1000, node.forward, node.error, *cost


def to_frame(nodes: Iterable[Node], stats: Mapping[Value, Stats] | None = None) -> "pd.DataFrame":
    if stats is None:
        return frame_of(map(node_row, nodes), COLUMNS, forward="Int64")
    rows = (node_row(node) + node_stats(node, stats) for node in nodes)
    return frame_of(rows, COLUMNS + STATS_COLUMNS, forward="Int64")


def with_clocks(frame: "pd.DataFrame", nodes: Sequence[Node], clock: Clock) -> "pd.DataFrame":
    """Where some ops ran on an accelerator, a last column says what each time measures."""
    if times_an_accelerator(nodes):
        frame["clock"] = [clock_of(node, clock).value for node in nodes]
    return frame


def frame_of(
    rows: Iterable[Sequence[object]], columns: Sequence[str], **dtypes: str
) -> "pd.DataFrame":
    """Line numbers, which may be missing, stay integers. `dtypes` may name absent columns."""
    import pandas as pd

    dtypes |= {"line": "Int64", "user_line": "Int64"}
    frame = pd.DataFrame(list(rows), columns=list(columns))
    return frame.astype({name: dtypes[name] for name in columns if name in dtypes})
