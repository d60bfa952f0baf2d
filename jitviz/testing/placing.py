"""Where two summaries part, on the way to a result that differs."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from jitviz.ir import Node, Value
from jitviz.testing.projections import Projection, error_between
from jitviz.testing.summary import Summary

_MOST_TRIED = 64
_MOST_LINES = 4
_UNRELATED = 0.7

End = tuple[Value, Projection]  # a value that differs, to look back from


def by(error: float) -> str:
    return "in shape, NaN or infinity" if math.isinf(error) else f"by {error:.2g}"


class _Side:
    """One run's values on the way to the result, and which of them the other run has too."""

    def __init__(self, summary: Summary, other: Summary, end: End, level: float) -> None:
        self.summary, self.end = summary, end[0]
        self.projections = summary.projections | dict([end])
        self._other, self._level = other, level
        self._by_size: dict[int, list[Projection]] = defaultdict(list)
        for item in sorted(other.projections.values(), key=_norm):
            self._by_size[item.size].append(item)
        self.is_same_program = _ops(summary) == _ops(other)

    def facing(self, value: Value) -> Value:
        """The same value of the same program."""
        return self._other.run.nodes[value.node].outputs[value.index]

    def projection_of(self, value: Value) -> Projection | None:
        """A value that only reshapes its operand has none of its own."""
        while value not in self.projections and (operands := self.summary.run.operands(value)):
            value = operands[0]
        return self.projections.get(value)

    def _is_matched(self, value: Value, own: Projection) -> bool:
        if self.is_same_program and (theirs := self._other.projections.get(self.facing(value))):
            return error_between(theirs, own) <= self._level
        others = self._by_size[own.size]
        start = bisect_left(others, own.norm * (1 - self._level), key=_norm)
        stop = bisect_right(others, own.norm * (1 + self._level), key=_norm)
        near = others[start : min(stop, start + _MOST_TRIED)]
        return any(error_between(item, own) <= self._level for item in near)

    def suspects(self) -> list[Value]:
        """The values since the last ones that both runs have, in order."""
        run, behind, found = self.summary.run, {self.end}, []
        for value in reversed(run.times):
            if value not in behind or (run.is_source(value) and value is not self.end):
                continue
            if own := self.projections.get(value):
                if value is not self.end and self._is_matched(value, own):
                    continue
                found.append(value)
            behind.update(run.parents[value])
        found.reverse()
        # Another program may well prepare its weights and masks in another way.
        from_inputs = [value for value in found if value in self.summary.from_inputs]
        return found if self.is_same_program else from_inputs or found

    def node(self, value: Value) -> Node:
        return self.summary.run.nodes[value.node]

    def lines(self, value: Value, whose: str) -> list[str]:
        """An array that is written through a view was read only after that, so name both ops."""
        run, lines = self.summary.run, placed(self.node(value), whose)
        if (time := run.times[value]) > value.node:
            lines += placed(run.nodes[time], f"{whose}, then written by")
        return lines

    def sources(self, value: Value) -> Iterator[Value]:
        """The inputs and weights that an op reads, directly or through views."""
        run, pending, seen = self.summary.run, [value], set()
        while pending:
            for parent in run.parents[pending.pop()]:
                if run.is_source(parent):
                    yield parent
                elif parent not in self.projections and parent not in seen:
                    seen.add(parent)
                    pending.append(parent)


def _norm(projection: Projection) -> float:
    return projection.norm


def _ops(summary: Summary) -> list[tuple[str, int]]:
    return [(node.op, len(node.outputs)) for node in summary.run.nodes]


def _described(node: Node, number: str = "") -> str:
    scope = f" in {node.scope.path}" if node.scope.path else ""
    return f"{node.op}{scope} ({number or f'node {node.id}'})"


def placed(node: Node, whose: str, number: str = "") -> list[str]:
    """`number` words the node's id, where that is not the one that users know."""
    frames = dict.fromkeys(frame for frame in (node.user_site, node.site) if frame)
    lines = [f"    {frame.source.title}:{frame.line}: {frame.text}" for frame in frames]
    return [f"  In {whose}: {_described(node, number)}", *lines]


def place(
    summaries: tuple[Summary, Summary],
    ends: tuple[End, End],
    rtol: float,
    names: tuple[str, str],
) -> list[str]:
    """Lines that name the first op that differs, on both sides."""
    level = min(rtol, error_between(ends[0][1], ends[1][1]) / 10)
    old = _Side(summaries[0], summaries[1], ends[0], level)
    new = _Side(summaries[1], summaries[0], ends[1], level)
    olds, news = old.suspects(), new.suspects()
    first, other = olds[0], news[0]
    if new.is_same_program:
        first = min(first, new.facing(other), key=old.summary.run.times.__getitem__)
        other = old.facing(first)
    ours, theirs = old.projection_of(first), new.projection_of(other)
    error = error_between(ours, theirs) if ours and theirs else math.inf
    if new.is_same_program and error <= level and old.facing(old.end) is not new.end:
        said = ["That result now comes from another op."]
        return [*said, *new.lines(new.end, names[1]), *old.lines(old.end, names[0])]
    said = [f"The runs part at this op, whose values differ {by(error)}."]
    if not new.is_same_program and error > _UNRELATED:
        said = ["The ops are not the same. These are the first whose values the other run lacks."]
    said += [*new.lines(other, names[1]), *old.lines(first, names[0])]
    if changed := _changed_sources(old, first, new, other):
        said.append(f"It reads {', '.join(changed)}, whose data differs.")
    elif not new.is_same_program and (lines := _next_lines(new, news)):
        said.append(f"If that is only written in another way, look next at {', '.join(lines)}.")
    return said


def _changed_sources(old: _Side, first: Value, new: _Side, other: Value) -> list[str]:
    """Those with other data than any recorded, where the old op read one of that shape."""
    shapes = {value.type.shape for value in old.sources(first)}
    known, digests = set(old.summary.digests.values()), new.summary.digests
    changed = [
        new.node(value).label or "a constant"
        for value in new.sources(other)
        if value in digests and digests[value] not in known and value.type.shape in shapes
    ]
    return list(dict.fromkeys(changed))


def _next_lines(side: _Side, suspects: list[Value]) -> list[str]:
    sites = (side.node(value).site for value in suspects)
    lines = dict.fromkeys(f"{site.source.title}:{site.line}" for site in sites if site)
    return list(islice(lines, 1, 1 + _MOST_LINES))
