"""The statistics that `stats=True` would have recorded, from a second run of the graph."""

import warnings
from collections.abc import Iterable

import numpy as np

from jitviz.dialects import op_info, start_stats
from jitviz.ir import Array, Kind, Node, Stats, Value
from jitviz.runtime.interpreter import Arrays, Hooks
from jitviz.runtime.value_store import ValueStore

# Of each value as it was made, and by a reader's id as a write through an alias had left it.
RunStats = tuple[dict[Value, Stats], dict[tuple[int, Value], Stats]]


def stats_of(value: Value, array: Array, op: str = "") -> Stats | None:
    """`op` is the one that gave it, if any did."""
    found = start_stats(value, array, op)
    return found() if callable(found) else found


def measure_again(value_store: ValueStore, nodes: Iterable[Node]) -> RunStats:
    """Run `nodes` and all that feed them. Raises `ReplayError` where that cannot be done."""
    stats: dict[Value, Stats] = {}
    read_stats: dict[tuple[int, Value], Stats] = {}
    last_writer: dict[Value, int] = {}

    def see_reads(node: Node, arrays: Arrays) -> None:
        for value in node.operands if node.after else ():
            is_stale = last_writer.get(value.buffer, -1) > value.node
            if is_stale and (found := stats_of(value, arrays[value])):
                read_stats[node.id, value] = found

    def see_outputs(node: Node, arrays: Arrays) -> None:
        last_writer.update((value.buffer, node.id) for value in node.writes)
        for value in () if op_info(node.op).is_uninitialised else node.outputs:
            if found := stats_of(value, arrays[value], node.op):
                stats[value] = found

    # The others have no value, and may have an effect, as seeding a generator does.
    ids = [node.id for node in nodes if node.outputs and node.kind is not Kind.GUARD]
    if ids:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            run = value_store.start([], Hooks(before=see_reads, after=see_outputs), writers=ids)
            for value, array in run.arrays.items():
                if found := stats_of(value, array, value_store.graph.nodes[value.node].op):
                    stats[value] = found
            run.finish()
    return stats, read_stats
