"""Which values of two runs correspond. Structure and sketches propose, and elements confirm."""

from collections import Counter
from collections.abc import Iterator

from jitviz.analysis.comparison.lockstep import meetings
from jitviz.analysis.comparison.pairs import Measurer, Pair
from jitviz.analysis.comparison.run import Run
from jitviz.analysis.comparison.sketches import Candidate, Sketch, candidates, sketch_of
from jitviz.analysis.outline import Outline, literals_of
from jitviz.analysis.pairing import Pairing
from jitviz.ir import Node, Value

_RESEMBLES = 0.5  # the difference, in spreads; unrelated arrays are 1.4 apart
_BY_CHANCE, _LEAST_CHANCE = 1e-3, 1e-6  # how often a few numbers may resemble others by luck
_SAME_ELEMENTS = 2e-3  # sketches this near are worth a thorough search for their axes
UNMISTAKABLE = 1e-2  # an error within which two values are one
_STRUCTURAL = 1e-3  # how near a candidate counts as, when structure proposes it


class Matching:
    """`pairs` holds what corresponds. The results are paired afterwards, in `results`."""

    def __init__(self, run: Run, other_run: Run) -> None:
        self.runs = run, other_run
        self.measurer = Measurer(run, other_run)
        self.pairs: list[Pair] = []
        # For each side, the best pair of each of its values.
        self.best: tuple[dict[Value, Pair], dict[Value, Pair]] = ({}, {})
        self.is_same_program = len(run.nodes) == len(other_run.nodes) and all(
            map(_is_same_step, run.nodes, other_run.nodes)
        )
        if self.is_same_program:
            self._match_in_place()
        else:
            self._match_by_search()

    def add(self, pair: Pair) -> None:
        self.pairs.append(pair)
        self.best[0].setdefault(pair.value, pair)
        self.best[1].setdefault(pair.other, pair)

    def discard(self, pairs: set[Pair]) -> None:
        self.pairs = [pair for pair in self.pairs if pair not in pairs]
        for best in self.best:
            for value in [value for value, pair in best.items() if pair in pairs]:
                del best[value]

    def _match_in_place(self) -> None:
        run, other_run = self.runs
        proposed = [
            Candidate(value, other_run.nodes[value.node].outputs[value.index], 0.0)
            for value in run.times
            if run.is_compared(value)
        ]
        # With all their arguments alike too, neither can have laid a value out another way.
        steps = zip(run.nodes, other_run.nodes, strict=True)
        may_move = any(literals_of(node) != literals_of(other) for node, other in steps)
        for (value, other, _), data, other_data in meetings(self.runs, proposed):
            pair = None
            if may_move and not run.is_input(value):
                pair = self.measurer.if_near(value, other, data, other_data)
            self.add(pair or self.measurer.in_order(value, other, data, other_data))
            del data, other_data

    def _match_by_search(self) -> None:
        sketches, other_sketches = map(_sketches, self.runs)
        proposed = {(a, b): distance for a, b, distance in candidates(sketches, other_sketches)}
        structural = set(self._structural())
        for ends in structural:
            proposed[ends] = min(proposed.get(ends, _STRUCTURAL), _STRUCTURAL)
        counts = Counter(size for size, _ in sketches.values())
        near: list[tuple[float, bool, Pair]] = []
        far: list[Pair] = []
        wanted = [Candidate(*ends, distance) for ends, distance in proposed.items()]
        wanted.sort(key=lambda candidate: (candidate.value.node, candidate.other.node))
        for (value, other, distance), data, other_data in meetings(self.runs, wanted):
            is_structural = (value, other) in structural
            thorough = distance < _SAME_ELEMENTS and data.size >= 64 and not is_structural
            pair = self.measurer.if_near(value, other, data, other_data, thorough=thorough)
            sketched = sketches.get(value) or other_sketches.get(other)
            if pair and sketched and _resembles(pair, *sketched, counts[sketched[0]]):
                pair.is_guess = not is_structural and not self.runs[0].is_input(value)
                near.append((pair.error, not is_structural, pair))
            elif is_structural:
                far.append(pair or self.measurer.in_order(value, other, data, other_data))
            del data, other_data
        self._take_nearest([pair for *_, pair in sorted(near, key=lambda item: item[:2])])
        for pair in sorted(far, key=lambda pair: self.runs[0].times[pair.value]):
            is_free = pair.value not in self.best[0] and pair.other not in self.best[1]
            if is_free and self._follows_from_pairs(pair):
                self.add(pair)
        self._match_inputs()

    def _take_nearest(self, pairs: list[Pair]) -> None:
        """One partner each. Then a value that only repeats another may share its partner."""
        (run, other_run), (best, other_best) = self.runs, self.best
        for pair in pairs:
            are_sources = run.is_source(pair.value) and other_run.is_source(pair.other)
            is_free = pair.value not in best and pair.other not in other_best
            if is_free and (pair.error < UNMISTAKABLE or are_sources):
                self.add(pair)
        # A residual stream resembles itself a layer on, but has not seen the same weights there.
        depths, other_depths = self._depths(0), self._depths(1)
        for pair in pairs:
            is_free = pair.value not in best and pair.other not in other_best
            is_level = not pair.is_guess or depths[pair.value] == other_depths[pair.other]
            if is_free and is_level:
                self.add(pair)
        for pair in pairs:
            taken = [item for item in (best.get(pair.value), other_best.get(pair.other)) if item]
            if len(taken) == 1 and pair.error <= 1.01 * taken[0].error:
                self.add(pair)

    def _depths(self, side: int) -> dict[Value, int]:
        """For each value, when the first run reads the latest paired weight that it depends on."""
        (run, other_run), best = self.runs, self.best[side]
        depths: dict[Value, int] = {}
        for value, parents in self.runs[side].parents.items():
            depths[value] = max((depths[parent] for parent in parents), default=-1)
            pair = best.get(value)
            if pair and run.is_source(pair.value) and other_run.is_source(pair.other):
                readers = run.readers.get(pair.value)
                depths[value] = readers[0].id if readers and pair.other in other_run.readers else -1
        return depths

    def _structural(self) -> Iterator[tuple[Value, Value]]:
        run, other_run = self.runs
        outlines = (Outline(side.graph) for side in self.runs)
        for node_id, other_id in Pairing(*outlines).pairs.items():
            node, other_node = run.nodes[node_id], other_run.nodes[other_id]
            for value, other in zip(node.outputs, other_node.outputs, strict=False):
                are_seen = value in run.shapes and other in other_run.shapes
                are_compared = run.is_compared(value) and other_run.is_compared(other)
                if node.op == other_node.op and are_seen and are_compared:
                    yield value, other

    def _follows_from_pairs(self, pair: Pair) -> bool:
        """Whether two values that look unalike correspond all the same, by name or by operands."""
        run, other_run = self.runs
        if run.is_source(pair.value):
            return self.is_named_alike(pair)
        operands, others = run.operands(pair.value), other_run.operands(pair.other)
        if not operands:
            return not pair.error
        return len(operands) == len(others) and all(map(self._correspond, operands, others))

    def _correspond(self, value: Value, other: Value) -> bool:
        run, other_run = self.runs
        pair = self.best[0].get(value) or self.best[0].get(run.root(value))
        return pair is not None and other_run.root(pair.other) is other_run.root(other)

    def is_named_alike(self, pair: Pair) -> bool:
        label = self.runs[0].nodes[pair.value.node].label
        return bool(label) and label == self.runs[1].nodes[pair.other.node].label

    def _match_inputs(self) -> None:
        """Inputs that resemble nothing stand for each other, if their sizes allow."""
        run, other_run = self.runs
        spare, other_spare = (
            [
                value
                for node in side.graph.inputs
                if (value := node.outputs[0]) in side.shapes and value not in best
            ]
            for side, best in zip(self.runs, self.best, strict=True)
        )
        by_size: dict[int, list[Value]] = {}
        for other in reversed(other_spare):
            by_size.setdefault(other_run.size(other), []).append(other)
        for value in spare:
            if others := by_size.get(run.size(value)):
                other = others.pop()
                data, other_data = run.source(value), other_run.source(other)
                assert data is not None and other_data is not None
                self.add(self.measurer.at_best(value, other, data, other_data))


def _is_same_step(node: Node, other: Node) -> bool:
    """Whether they differ in nothing but dtypes, numbers among the arguments, and data."""

    def wiring(step: Node) -> tuple[object, ...]:
        read = [(value.node, value.index) for value in step.operands]
        return step.op, read, [value.type.shape for value in step.outputs]

    return wiring(node) == wiring(other)


def _sketches(run: Run) -> dict[Value, tuple[int, Sketch]]:
    """The size and sketch of each value that is more than another in a new shape."""
    found = {}
    for value in filter(run.is_source, run.times):
        data = run.source(value)
        if (
            data is not None
            and run.is_compared(value)
            and (sketch := sketch_of(data, is_weight=True))
        ):
            found[value] = data.size, sketch
    run.keep_products()
    for value, data in run.computed():
        root = run.root(value)
        is_new = (root is value or not run.is_compared(root)) and run.is_compared(value)
        if is_new and (sketch := sketch_of(data, is_weight=False)):
            found[value] = data.size, sketch
        del data
    return found


def _resembles(pair: Pair, size: int, sketch: Sketch, rivals: int) -> bool:
    """The mean counts for nothing: all of a norm's gains are near 1, yet are other weights."""
    limit = min(_RESEMBLES, max(_BY_CHANCE / max(rivals, 1), _LEAST_CHANCE) ** (1 / size))
    return pair.gap.difference <= limit * sketch.scale
