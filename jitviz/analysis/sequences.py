"""Aligning two sequences, in time close to linear."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

Pair = tuple[int, int]
Keys = Sequence[Hashable]
Span = tuple[int, int, int, int]  # where it starts and ends on the left, then on the right

# Up to this many cells, a span is aligned by comparing each item with each.
_MOST_CELLS = 10_000
# After a difference, this many items in a row must agree. Fewer do where that finds none.
_RUNS = (24, 3)


def align_sequences(
    levels: Sequence[tuple[Keys, Keys]], score: Callable[[int, int], float]
) -> list[Pair]:
    """Pairs of positions, ascending on both sides.

    `levels` holds both sides' keys, from the strictest to the loosest. `score` says how well two
    items go together, and is 0 where they must not be paired.
    """
    pairs: list[Pair] = []
    pending = [((0, len(levels[0][0]), 0, len(levels[0][1])), 0)]
    while pending:
        span, level = pending.pop()
        left, right = levels[min(level, len(levels) - 1)]
        span = _trim(left, right, span, pairs)
        cells = (span[1] - span[0]) * (span[3] - span[2])
        if cells <= _MOST_CELLS:
            pairs += _best_pairs(span, score)
            continue
        if level < len(levels) - 1:
            anchors = _unique_anchors(left, right, span)
        elif (attempt := level - len(levels) + 1) < len(_RUNS):
            anchors = _runs(left, right, span, _RUNS[attempt])
        else:
            continue
        pairs += anchors
        pending += [(gap, level + 1) for gap in gaps_between(anchors, span)]
    return sorted(pairs)


def gaps_between(pairs: Sequence[Pair], span: Span) -> list[Span]:
    """The unpaired stretches that have items on both sides."""
    gaps = []
    start, other_start = span[0], span[2]
    for end, other_end in [*pairs, (span[1], span[3])]:
        if start < end and other_start < other_end:
            gaps.append((start, end, other_start, other_end))
        start, other_start = end + 1, other_end + 1
    return gaps


def _trim(left: Keys, right: Keys, span: Span, pairs: list[Pair]) -> Span:
    start, end, other_start, other_end = span
    while start < end and other_start < other_end and left[start] == right[other_start]:
        pairs.append((start, other_start))
        start, other_start = start + 1, other_start + 1
    while start < end and other_start < other_end and left[end - 1] == right[other_end - 1]:
        end, other_end = end - 1, other_end - 1
        pairs.append((end, other_end))
    return start, end, other_start, other_end


def _best_pairs(span: Span, score: Callable[[int, int], float]) -> list[Pair]:
    start, end, other_start, other_end = span
    height, width = end - start, other_end - other_start
    if not height or not width:
        return []
    # The best total for what is left from each pair of positions on.
    best = [[0.0] * (width + 1) for _ in range(height + 1)]
    for row in reversed(range(height)):
        here, below = best[row], best[row + 1]
        for column in reversed(range(width)):
            paired = score(start + row, other_start + column) + below[column + 1]
            here[column] = max(paired, below[column], here[column + 1])
    pairs = []
    row = column = 0
    while row < height and column < width:
        gain = score(start + row, other_start + column)
        if gain and best[row][column] == gain + best[row + 1][column + 1]:
            pairs.append((start + row, other_start + column))
            row, column = row + 1, column + 1
        elif best[row][column] == best[row + 1][column]:
            row += 1
        else:
            column += 1
    return pairs


def _unique_anchors(left: Keys, right: Keys, span: Span) -> list[Pair]:
    """The longest ascending chain of the keys that occur once on each side."""
    counts, other_counts = Counter(left[span[0] : span[1]]), Counter(right[span[2] : span[3]])
    places = {right[at]: at for at in range(span[2], span[3]) if other_counts[right[at]] == 1}
    ends: list[int] = []
    chains: list[Pair] = []
    previous: dict[Pair, Pair | None] = {}
    for at in range(span[0], span[1]):
        if counts[left[at]] == 1 and left[at] in places:
            pair = (at, places[left[at]])
            length = bisect_left(ends, pair[1])
            previous[pair] = chains[length - 1] if length else None
            ends[length : length + 1] = [pair[1]]
            chains[length : length + 1] = [pair]
    anchors = []
    link = chains[-1] if chains else None
    while link:
        anchors.append(link)
        link = previous[link]
    return anchors[::-1]


def _runs(left: Keys, right: Keys, span: Span, length: int) -> list[Pair]:
    """Pair equal keys, and after each difference go on from the nearest run that agrees."""
    at, end, other_at, other_end = span
    pairs = []
    while at < end and other_at < other_end:
        if left[at] == right[other_at]:
            pairs.append((at, other_at))
            at, other_at = at + 1, other_at + 1
        else:
            at, other_at = _next_run(left, right, (at, end, other_at, other_end), length)
    return pairs


def _next_run(left: Keys, right: Keys, span: Span, length: int) -> Pair:
    start, end, other_start, other_end = span
    seen: dict[Hashable, int] = {}
    other_seen: dict[Hashable, int] = {}
    for distance in range(max(end - start, other_end - other_start)):
        at, other_at = start + distance, other_start + distance
        run = tuple(left[at : min(at + length, end)])
        other_run = tuple(right[other_at : min(other_at + length, other_end)])
        seen.setdefault(run, at)
        other_seen.setdefault(other_run, other_at)
        if run and run in other_seen:
            return at, other_seen[run]
        if other_run and other_run in seen:
            return seen[other_run], other_at
    return end, other_end
