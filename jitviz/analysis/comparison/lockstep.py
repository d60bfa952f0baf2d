"""Running two programs in step, so that each candidate's two values meet and few wait."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from jitviz.analysis.comparison.run import Run
from jitviz.analysis.comparison.sketches import Candidate
from jitviz.ir import Value

Meeting = tuple[Candidate, np.ndarray, np.ndarray]

_WAITING_VALUES = 3  # the room for values that wait, in units of the largest
_LEAST_ROOM = 4 << 20
_SURE = 1e-2  # candidates this near set the pace


def meetings(runs: tuple[Run, Run], candidates: Sequence[Candidate]) -> Iterator[Meeting]:
    """Each candidate with its arrays, but for poor ones that there was no room to wait for."""
    wanted: tuple[dict[Value, list[Candidate]], ...] = (defaultdict(list), defaultdict(list))
    computed, at_hand = [], []
    for candidate in candidates:
        ends = (candidate.value, candidate.other)
        made = [side for side in (0, 1) if not runs[side].is_at_hand(ends[side])]
        for side in made:
            wanted[side][ends[side]].append(candidate)
        if len(made) == 2:
            computed.append(candidate)
        elif not made:
            at_hand.append(candidate)
    for candidate in at_hand:
        data, other = runs[0].fetch(candidate.value), runs[1].fetch(candidate.other)
        if data is not None and other is not None:
            yield candidate, data, other
    awaited = [set(values) for values in wanted]
    clocks = _clocks(runs, computed)
    passes = [runs[side].computed(wanted[side]) for side in (0, 1)]
    waiting = _Waiting()
    for side, value, data in _in_turn(passes, runs, clocks):
        other_run, later = runs[1 - side], []
        for candidate in wanted[side].pop(value, ()):
            partner = candidate.value if side else candidate.other
            if partner not in awaited[1 - side]:
                other = other_run.fetch(partner)
            elif partner in wanted[1 - side]:
                later.append(candidate)
                continue
            else:
                other = waiting.take((1 - side, partner))
            if other is not None:
                yield (candidate, other, data) if side else (candidate, data, other)
        waiting.add((side, value), data, later)
        data = other = None  # so that the next step can reuse the memory


def _in_turn(
    passes: list[Iterator[tuple[Value, np.ndarray]]],
    runs: tuple[Run, Run],
    clocks: tuple[np.ndarray, np.ndarray],
) -> Iterator[tuple[int, Value, np.ndarray]]:
    """The values of both passes, each time from the one that is behind."""
    now = [-1.0, -1.0]
    while min(now) < np.inf:
        side = int(now[1] < now[0])
        found = next(passes[side], None)
        if found is None:
            now[side] = np.inf
        else:
            now[side] = clocks[side][runs[side].times[found[0]]]
            yield side, *found
            del found


def _clocks(runs: tuple[Run, Run], candidates: list[Candidate]) -> tuple[np.ndarray, np.ndarray]:
    """For each node of either run, when it is due, on the scale of the first run's ids."""
    times, other_times = runs[0].times, runs[1].times
    sure = [(times[a], other_times[b]) for a, b, distance in candidates if distance < _SURE]
    count, other_count = len(runs[0].nodes), len(runs[1].nodes)
    ours, theirs = zip((-1, -1), *_longest_chain(sure), (count, other_count), strict=True)
    return np.arange(count), np.interp(np.arange(other_count), theirs, ours)


def _longest_chain(points: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most points that rise in both coordinates."""
    points = sorted(points, key=lambda point: (point[0], -point[1]))
    heights: list[int] = []
    ends: list[int] = []
    previous = []
    for index, (_, height) in enumerate(points):
        length = bisect_left(heights, height)
        previous.append(ends[length - 1] if length else -1)
        heights[length : length + 1], ends[length : length + 1] = [height], [index]
    chain, index = [], ends[-1] if ends else -1
    while index >= 0:
        chain.append(points[index])
        index = previous[index]
    return chain[::-1]


class _Waiting:
    """Values whose partners are still to come. When room runs out, the least promising go."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, Value], tuple[np.ndarray, int]] = {}
        self._worst_first: list[tuple[float, int, tuple[int, Value]]] = []
        self._bytes = self._added = 0
        self._room = _LEAST_ROOM

    def add(self, key: tuple[int, Value], data: np.ndarray, awaited: list[Candidate]) -> None:
        self._room = max(self._room, _WAITING_VALUES * data.nbytes)
        if not awaited:
            return
        self._arrays[key] = data, len(awaited)
        self._bytes += data.nbytes
        self._added += 1
        distance = max(min(item.distance for item in awaited), _SURE)
        heapq.heappush(self._worst_first, (-distance, self._added, key))
        while self._worst_first and self._is_crowded():
            if dropped := self._arrays.pop(heapq.heappop(self._worst_first)[2], None):
                self._bytes -= dropped[0].nbytes

    def _is_crowded(self) -> bool:
        is_unsure = -self._worst_first[0][0] > _SURE
        return self._bytes > (max(self._room * 2 // 3, _LEAST_ROOM) if is_unsure else self._room)

    def take(self, key: tuple[int, Value]) -> np.ndarray | None:
        if key not in self._arrays:
            return None
        data, count = self._arrays.pop(key)
        if count > 1:
            self._arrays[key] = data, count - 1
        else:
            self._bytes -= data.nbytes
        return data
