"""What would lower the peak: buffers held after their last use, and scopes that save much."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from jitviz.analysis.memory.buffers import Buffer, bytes_of, live_bytes, sum_spans
from jitviz.analysis.memory.wording import line_of, place_text, size_text
from jitviz.ir import Graph, Scope
from jitviz.ir.lifetimes import Role

_MOST = 5  # of each kind
_SMALLEST_SHARE = 0.01  # of the peak
# Away from the peak, a buffer is named if it lies idle for this many ops, and this share of all.
_SHORTEST_WAIT, _LONG_SHARE = 4, 0.2
_FEWEST_REPEATS = 3  # numbered scopes that save the same are named as one
_NUMBER = re.compile(r"(?<![^.\[])\d+(?![^.\]])")

_Key = TypeVar("_Key")
_bytes = attrgetter("bytes")


class Advice(NamedTuple):
    kind: str  # "held", "viewed" or "saved"
    bytes: int
    saves: int  # the most that the peak would fall by
    node: int  # that made the largest of the buffers
    scope: str
    text: str


def advice_for(graph: Graph, made: list[Buffer], *, is_block: bool) -> list[Advice]:
    """`made` are the buffers that the run allocated."""
    if not made:
        return []
    live = live_bytes(made, len(graph))
    found = [*_held(made, live, is_block), *_viewed(made, live), *_saved(made, live)]
    # What hardly lowers the peak comes last.
    return sorted(found, key=lambda item: item.saves < _SMALLEST_SHARE * live.max())


def _last_use(buffer: Buffer) -> int:
    return buffer.start if buffer.last_use is None else buffer.last_use


def _size(buffers: list[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _largest(groups: dict[_Key, list[Buffer]], live: np.ndarray) -> list[tuple[_Key, list[Buffer]]]:
    ranked = sorted(groups.items(), key=lambda pair: _size(pair[1]), reverse=True)[:_MOST]
    return [pair for pair in ranked if _size(pair[1]) >= _SMALLEST_SHARE * live.max()]


def _fall(live: np.ndarray, spans: list[tuple[int, int, int]]) -> int:
    """How far the peak falls without these bytes. It may then lie elsewhere."""
    return int(live.max() - (live - sum_spans(spans, len(live))).max())


def _may_be_let_go(buffer: Buffer, is_block: bool) -> bool:
    if buffer.role is Role.SAVED:  # a variable holds it, once its backward op has run
        return buffer.is_read_backward
    # All of a block's variables are its results.
    return buffer.role is Role.ACTIVATION or (is_block and buffer.role is Role.RESULT)


def _wait(buffer: Buffer) -> int:
    """How many nodes it outlasts its last use by."""
    return buffer.end - 1 - _last_use(buffer)


def _idle_at(node_id: int, buffers: list[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if _last_use(buffer) < node_id < buffer.end]


def _held(made: list[Buffer], live: np.ndarray, is_block: bool) -> Iterator[Advice]:
    """First the lines whose buffers lie idle at the peak, then those whose do for long."""
    # Of equal peaks the last, by when more has lost its use.
    peak = len(live) - 1 - int(live[::-1].argmax())
    by_line: defaultdict[object, list[Buffer]] = defaultdict(list)
    for buffer in made:
        if _wait(buffer) > 0 and _may_be_let_go(buffer, is_block):
            by_line[line_of(buffer.node), buffer.node.user_site].append(buffer)
    at_peak = dict(_largest({line: _idle_at(peak, own) for line, own in by_line.items()}, live))
    long_wait, elsewhere = max(_SHORTEST_WAIT, len(live) * _LONG_SHARE), {}
    for line, own in by_line.items():
        if line not in at_peak and (waiting := [item for item in own if _wait(item) >= long_wait]):
            elsewhere[line] = _idle_at(max(waiting, key=_bytes).end - 1, waiting)
    for line, group in [*at_peak.items(), *_largest(elsewhere, live)][:_MOST]:
        first = max(group, key=_bytes)
        node, size, wait = first.node, _size(group), _wait(first)
        saves = _fall(live, [(_last_use(item) + 1, item.end, item.bytes) for item in by_line[line]])
        count = f" in {len(group):,} buffers" if len(group) > 1 else ""
        used = "without being used" if first.last_use is None else "after its last use"
        effect = f"lowers the peak by {size_text(saves)}" if saves else "does not lower the peak"
        text = (
            f"{size_text(size)}{count} from {place_text(node)} is held for {wait:,} "
            f"op{'s' * (wait != 1)} {used}. Letting go of it, as with del, {effect}."
        )
        yield Advice("held", size, saves, node.id, node.scope.path, text)


def _viewed(made: list[Buffer], live: np.ndarray) -> Iterator[Advice]:
    """The lines whose buffers stay whole for the sake of small views of them."""
    by_line: defaultdict[object, list[Buffer]] = defaultdict(list)
    for buffer in made:
        may_be_copied = buffer.role in (Role.ACTIVATION, Role.RESULT)
        if may_be_copied and 0 < 2 * _viewed_bytes(buffer) < buffer.bytes:
            by_line[line_of(buffer.node), buffer.node.user_site].append(buffer)
    for _, group in _largest(by_line, live):
        spans = []
        for buffer in group:
            unneeded = min((buffer.last_whole_use or buffer.start) + 1, buffer.end)
            spans.append((unneeded, buffer.end, buffer.bytes - _viewed_bytes(buffer)))
        if (saves := _fall(live, spans)) < _SMALLEST_SHARE * live.max():
            continue
        fullest = int(sum_spans(spans, len(live)).argmax())
        alive = [buffer for buffer in group if buffer.is_alive(fullest)]
        node, size = max(alive, key=_bytes).node, _size(alive)
        text = (
            f"{size_text(size)} from {place_text(node)} is held while only views of "
            f"{size_text(sum(map(_viewed_bytes, alive)))} are used. Copying those, and letting go "
            f"of the rest, lowers the peak by at most {size_text(saves)}."
        )
        yield Advice("viewed", size, saves, node.id, node.scope.path, text)


def _viewed_bytes(buffer: Buffer) -> int:
    return sum(map(bytes_of, buffer.parts))


def _saved(made: list[Buffer], live: np.ndarray) -> Iterator[Advice]:
    saved = [buffer for buffer in made if buffer.role is Role.SAVED and not buffer.node.stage]
    if not saved:
        return
    fullest = int(live_bytes(saved, len(live)).argmax())
    by_scope = _by_scope([buffer for buffer in saved if buffer.is_alive(fullest)])
    for (scope, count), group in _largest(by_scope, live):
        size = _size(group)
        saves = _fall(live, [(buffer.start, buffer.end, buffer.bytes) for buffer in group])
        if count > 1:
            who = f"{count} scopes named {scope} together save"
        else:
            who = f"{scope} saves" if scope else "The code outside all scopes saves"
        if not saves:
            effect = "The peak lies elsewhere, so checkpointing does not lower it."
        elif any(buffer.is_read_backward for buffer in group):
            effect = f"Checkpointing lowers the peak by at most {size_text(saves)}."
        else:
            effect = (
                "No backward pass read it. Switching gradients off, or checkpointing if they are "
                f"needed, lowers the peak by at most {size_text(saves)}."
            )
        node = max(group, key=_bytes).node
        text = f"{who} {size_text(size)} for backward. {effect}"
        yield Advice("saved", size, saves, node.id, scope, text)


def _by_scope(buffers: list[Buffer]) -> dict[tuple[str, int], list[Buffer]]:
    """Split them among scopes, each named with the number of like scopes that it stands for.

    A scope that has more than half of the bytes is split among those inside it.
    """
    total, depth = _size(buffers), 1
    scopes = {buffer.node.scope for buffer in buffers}
    lineages = {scope: list(scope.lineage())[::-1] for scope in scopes}
    by_path: defaultdict[str, list[Buffer]] = defaultdict(list)
    while buffers:
        level: defaultdict[Scope, list[Buffer]] = defaultdict(list)
        for buffer in buffers:
            lineage = lineages[buffer.node.scope]
            level[lineage[min(depth, len(lineage) - 1)]].append(buffer)
        buffers = []
        for scope, group in level.items():
            if 2 * _size(group) > total and any(item.node.scope is not scope for item in group):
                buffers = group
            else:
                by_path[scope.path] += group
        depth += 1
    alike: defaultdict[str, list[tuple[str, list[Buffer]]]] = defaultdict(list)
    for path, group in by_path.items():
        alike[_NUMBER.sub("*", path)].append((path, group))
    found: defaultdict[tuple[str, int], list[Buffer]] = defaultdict(list)
    for glob, members in alike.items():
        sizes = Counter(_size(group) for _, group in members)
        usual = sizes.most_common(1)[0][0]
        for path, group in members:
            is_repeat = sizes[_size(group)] >= _FEWEST_REPEATS and _size(group) == usual
            found[(glob, sizes[usual]) if is_repeat else (path, 1)] += group
    return found
