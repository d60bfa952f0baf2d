"""Pairing the results of two runs, which correspond however much they differ."""

import math
from collections import defaultdict

from jitviz.analysis.comparison.elements import gap_between
from jitviz.analysis.comparison.matching import UNMISTAKABLE, Matching
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.run import Run
from jitviz.ir import Value

_GRADIENT = ".grad"
_MOST_TRIED = 8
# A sum is only noise within this many roundings of its terms, but at most this share of them.
_CANCELLED, _MOST_NOISE = 100, 0.05


class Results:
    """Adds its pairs to the matching. `left_over` has each side's results with no partner."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._runs = run, other_run = matching.runs
        self.pairs: list[Pair] = []
        self.left_over = [side.returned | side.side_results for side in self._runs]
        self.unreadable = [self._drop_unreadable(side) for side in (0, 1)]
        self._has_other_layout = any(
            pair.axes
            and pair.axes.order
            and run.is_input(pair.value)
            and other_run.is_input(pair.other)
            for pair in matching.pairs
        )
        self._pair_by_name()
        self._pair_gradients()
        self._pair_by_value()
        self._pair_the_rest()
        replaced = {(pair.value, pair.other) for pair in self.pairs}
        matching.discard({pair for pair in matching.pairs if (pair.value, pair.other) in replaced})
        for pair in {(pair.value, pair.other): pair for pair in self.pairs}.values():
            matching.add(pair)
        for side in (0, 1):
            self._follow_extras(side)

    def _follow_extras(self, side: int) -> None:
        """What only one side returns, such as a cache, counts if the other computes it too."""
        run = self._runs[side]
        for name in () if run.is_block else self.returned_alone(side):
            value, best = self.left_over[side][name], self._matching.best[side]
            pair = best.get(value) or best.get(run.root(value))
            if pair and pair.error < UNMISTAKABLE:
                pair.result = name if pair.result is None else pair.result
                del self.left_over[side][name]

    def _drop_unreadable(self, side: int) -> list[str]:
        run, results = self._runs[side], self.left_over[side]
        names = [name for name, value in results.items() if run.fetch(value) is None]
        for name in names:
            del results[name]
        return [name for name in names if name in run.returned]

    def _measure(self, name: str, other_name: str) -> Pair:
        run, other_run = self._runs
        value, other = self.left_over[0][name], self.left_over[1][other_name]
        data, other_data = run.fetch(value), other_run.fetch(other)
        assert data is not None and other_data is not None
        # A caller reads two results of one shape alike, so a transpose between them is a fault.
        may_move = self._has_other_layout or (name.endswith(_GRADIENT) and name != other_name)
        may_move |= name.endswith(_GRADIENT) and not self._matching.is_same_program
        may_move |= data.squeeze().shape != other_data.squeeze().shape
        measurer = self._matching.measurer
        measure = measurer.at_best if may_move else measurer.in_order
        pair = measure(value, other, data, other_data)
        pair.result = name
        self._see_parts(pair)
        if pair.severity > 0.1 and name.endswith(_GRADIENT) and self._is_noise(pair):
            pair.severity = 0.0
        return pair

    def _see_parts(self, pair: Pair) -> None:
        """A join that is transposed on its way out has its parts all the same."""
        for run, best, value in zip(
            self._runs, self._matching.best, (pair.value, pair.other), strict=True
        ):
            joined = best.get(run.root(value))
            if joined and math.isclose(joined.error, pair.error, rel_tol=0.01):
                pair.severity = max(pair.severity, joined.severity)

    def _is_noise(self, pair: Pair) -> bool:
        """The gradient of a bias before a softmax or a norm is 0, but for rounding."""
        rounding = max(self._runs[0].rounding[pair.value], self._runs[1].rounding[pair.other])
        sizes = (pair.gap.size, pair.gap.other_size)
        return all(
            size <= min(_CANCELLED * rounding, _MOST_NOISE) * _size_of_terms(run, value)
            for run, value, size in zip(self._runs, (pair.value, pair.other), sizes, strict=True)
        )

    def _take(self, name: str, other_name: str, pair: Pair | None = None) -> None:
        self.pairs.append(pair or self._measure(name, other_name))
        del self.left_over[0][name], self.left_over[1][other_name]

    def _pair_by_name(self) -> None:
        (run, other_run), (ours, theirs) = self._runs, self.left_over
        same_names = run.returned.keys() == other_run.returned.keys()
        for name in [name for name in ours if name in theirs]:
            is_same_size = run.size(ours[name]) == other_run.size(theirs[name])
            if is_same_size or (same_names and name in run.returned and not run.is_block):
                self._take(name, name)

    def _pair_gradients(self) -> None:
        run, other_run = self._runs
        for pair in self._matching.pairs:
            labels = run.nodes[pair.value.node].label, other_run.nodes[pair.other.node].label
            name, other_name = (f"{label}{_GRADIENT}" for label in labels)
            if name in self.left_over[0] and other_name in self.left_over[1]:
                self._take(name, other_name)

    def _pair_by_value(self) -> None:
        run, other_run = self._runs
        names = {other_run.root(value): name for name, value in self.left_over[1].items()}
        for name, value in list(self.left_over[0].items()):
            pair = self._matching.best[0].get(run.root(value))
            if pair and (other_name := names.pop(other_run.root(pair.other), None)) is not None:
                self._take(name, other_name)

    def _pair_the_rest(self) -> None:
        """What is returned: the nearest of the same size, and failing that, any in its turn."""
        run, other_run = self._runs
        by_size: dict[int, list[str]] = defaultdict(list)
        for name in self.returned_alone(1):
            by_size[other_run.size(self.left_over[1][name])].append(name)
        lasts = [_last(side) for side in self._runs]
        are_blocks = run.is_block and other_run.is_block
        for name in self.returned_alone(0):
            others = by_size[run.size(self.left_over[0][name])]
            # A block leaves its scratch variables too, which the other need not have.
            if others and not (are_blocks and self.left_over[0][name] is not lasts[0]):
                tried = [(self._measure(name, item), item) for item in others[:_MOST_TRIED]]
                pair, other_name = min(tried, key=lambda item: item[0].error)
                others.remove(other_name)
                self._take(name, other_name, pair)
        if not (run.is_block or other_run.is_block):
            for names in zip(self.returned_alone(0), self.returned_alone(1), strict=False):
                self._take(*names)
            return
        ends = [
            [name for name in self.returned_alone(side) if results[name] is lasts[side]]
            for side, results in enumerate(self.left_over)
        ]
        if all(ends):
            self._take(ends[0][0], ends[1][0])

    def returned_alone(self, side: int) -> list[str]:
        return [name for name in self.left_over[side] if name in self._runs[side].returned]


def _last(run: Run) -> Value:
    return max(run.returned.values(), key=run.times.__getitem__)


def _size_of_terms(run: Run, value: Value) -> float:
    """The L2 norm of the terms that each element of a sum adds up, or 0 if it is no sum."""
    value = run.root(value)
    for operand in run.operands(value)[:1]:
        data = run.fetch(operand)
        if data is not None and data.size > run.size(value):
            return gap_between(data, data.copy()).size * math.sqrt(data.size / run.size(value))
    return 0.0
