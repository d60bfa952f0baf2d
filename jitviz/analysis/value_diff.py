"""Where the data of two aligned graphs first differs, and what cannot be told of it."""

from collections.abc import Mapping
from functools import cached_property

from jitviz.analysis.outline import Outline, is_source
from jitviz.dialects import op_info
from jitviz.ir import CONSTANT, Form, Kind, Node, Stats


class ValueDiff:
    def __init__(self, left: Outline, right: Outline, pairs: Mapping[int, int]) -> None:
        self._left, self._right, self._pairs = left, right, pairs
        self._nodes, self._others = left.graph.nodes, right.graph.nodes

    def data_differ(self, node: Node, other: Node) -> bool | None:
        """Whether two inputs, weights or constants differ. None if either's data is gone."""
        digests = {self._left.digest(node), self._right.digest(other)}
        return None if None in digests else len(digests) > 1

    def first_difference(
        self, changed: set[int], other_changed: set[int]
    ) -> tuple[int, str] | None:
        """The first node whose values differ though it reads nothing that changed, and how."""
        stats, other_stats = self._left.stats, self._right.stats
        if stats is None or other_stats is None:
            return None
        explained = _downstream(self._nodes, changed)
        other_explained = _downstream(self._others, other_changed)
        for node_id, other_id in sorted(self._pairs.items()):
            if node_id in explained or other_id in other_explained:
                continue
            node, other = self._nodes[node_id], self._others[other_id]
            name = f" of {node.label}" if node.label else ""
            for value, other_value in zip(node.outputs, other.outputs, strict=True):
                if op_info(self._nodes[value.buffer.node].op).is_uninitialised:
                    continue
                was, now = stats.get(value), other_stats.get(other_value)
                if was and now and repr(was) != repr(now) and was != now:
                    return node_id, f"values{name}: {_range(was)} → {_range(now)}"
            if is_source(node) and self.data_differ(node, other):
                return node_id, f"values{name}, within the same range"
        return None

    @property
    def has_same_data(self) -> bool:
        return self._first_doubt is None

    def not_compared(self) -> str | None:
        lacking = [side.stats is None for side in (self._left, self._right)]
        if not any(lacking):
            return None
        whose = "the second trace has no"
        if lacking[0]:
            whose = "neither trace has" if lacking[1] else "the first trace has no"
        text = f"Values were not compared, since {whose} statistics."
        node, differs = self._first_doubt or (None, False)
        if node and differs:
            text += f" The data of {node.label or f'node {node.id}'} is known to differ."
        return f"{text} Trace both with stats=True to find where they part."

    @cached_property
    def _first_doubt(self) -> tuple[Node, bool] | None:
        """The first weight or input that differs, with True; or that cannot be compared."""
        pairs = [
            (node, self._others[self._pairs[node.id]])
            for node in self._nodes
            if is_source(node) and node.op != CONSTANT and node.id in self._pairs
        ]
        unknown = None
        for node, other in sorted(pairs, key=lambda pair: pair[0].kind is Kind.INPUT):
            observed = node.outputs[0].type
            if observed == other.outputs[0].type and observed.form is not Form.GENERATOR:
                differs = self.data_differ(node, other)
                if differs:
                    return node, True
                if differs is None:
                    unknown = unknown or (node, False)
        return unknown


def _downstream(nodes: list[Node], reached: set[int]) -> set[int]:
    if reached:
        for node in nodes[min(reached) :]:
            if not reached.isdisjoint(node.inputs):
                reached.add(node.id)
    return reached


def _range(stats: Stats) -> str:
    counts = [
        f"{count} {name}" for name, count in (("NaN", stats.nan), ("inf", stats.inf)) if count
    ]
    return ", ".join([f"{stats.min:.9g} to {stats.max:.9g}", *counts])
