"""Pairing the results of two runs, which correspond however much they differ."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from jitviz.analysis.comparison.matching import UNMISTAKABLE, Matching
from jitviz.analysis.comparison.noise import is_noise, norms_of_terms
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.result_layouts import GRADIENT, ResultLayouts
from jitviz.analysis.comparison.run import Run
from jitviz.ir import Value

_MOST_TRIED = 8


class Results:
    """Adds its pairs to the matching. `left_over` has each side's results with no partner.

    `blank` has the pairs whose values hold no finite number, so that any two programs agree there.
    """

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._runs = matching.runs
        self.pairs: list[Pair] = []
        self.blank: set[Pair] = set()
        self.left_over = [side.returned | side.side_results for side in self._runs]
        self.unreadable = [self._drop_unreadable(side) for side in (0, 1)]
        self._layouts = ResultLayouts(matching)
        # Inserting a layer renumbers those after it, and one name then stands for two weights.
        labels, other_labels = ({node.label for node in run.graph.parameters} for run in self._runs)
        unsure = {} if labels == other_labels else self._layouts.owners[0]
        self._pair_by_name(name for name in self.left_over[0] if name not in unsure)
        self._pair_by_weight()
        self._pair_by_value()
        self._pair_by_name(self.left_over[0])
        for side in (0, 1):
            self._pair_with_returned_gradients(side)
        self._pair_the_rest()
        self._excuse_noise()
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
        pair = self._layouts.measure((name, other_name), value, other, data, other_data)
        pair.result = name
        if not pair.error and not _has_number(data):
            self.blank.add(pair)
        self._see_parts(pair)
        return pair

    def _see_parts(self, pair: Pair) -> None:
        """A join that is transposed on its way out has its parts all the same."""
        for run, best, value in zip(
            self._runs, self._matching.best, (pair.value, pair.other), strict=True
        ):
            joined = best.get(run.root(value))
            if joined and math.isclose(joined.error, pair.error, rel_tol=0.01):
                pair.severity = max(pair.severity, joined.severity)

    def _excuse_noise(self) -> None:
        """Two gradients that are only rounding noise are unrelated, and agree all the same."""
        pairs = [p for p in self.pairs if p.severity > 0.1 and str(p.result).endswith(GRADIENT)]
        run, other_run = self._runs
        for side, own in enumerate(self._runs):
            ends = [pair.other if side else pair.value for pair in pairs]
            terms = norms_of_terms(own, ends)
            pairs = [
                pair
                for pair, end in zip(pairs, ends, strict=True)
                if is_noise(
                    (pair.gap.other_size if side else pair.gap.size) * math.sqrt(own.size(end)),
                    terms[end],
                    max(run.rounding[pair.value], other_run.rounding[pair.other]),
                )
            ]
        for pair in pairs:
            pair.severity = 0.0

    def _take(self, name: str, other_name: str, pair: Pair | None = None) -> None:
        self.pairs.append(pair or self._measure(name, other_name))
        del self.left_over[0][name], self.left_over[1][other_name]

    def _pair_by_name(self, names: Iterable[str]) -> None:
        (run, other_run), (ours, theirs) = self._runs, self.left_over
        same_names = run.returned.keys() == other_run.returned.keys()
        for name in [name for name in names if name in theirs]:
            is_same_size = run.size(ours[name]) == other_run.size(theirs[name])
            if is_same_size or (same_names and name in run.returned and not run.is_block):
                self._take(name, name)

    def _pair_by_weight(self) -> None:
        owners, other_owners = self._layouts.owners
        other_names = {owner: name for name, owner in other_owners.items()}
        for name, (weight, ending) in owners.items():
            pair = self._matching.best[0].get(weight)
            other_name = other_names.get((pair.other, ending)) if pair else None
            if name in self.left_over[0] and other_name and other_name in self.left_over[1]:
                self._take(name, other_name)

    def _pair_with_returned_gradients(self, side: int) -> None:
        """A port that returns some of this side's gradients is held to the rest by their sizes."""
        run, port = self._runs[side], self._runs[1 - side]
        gradients = {name: v for name, v in run.side_results.items() if name.endswith(GRADIENT)}
        ends = {*gradients.values(), *port.returned.values()}
        if not any(pair.value in ends and pair.other in ends for pair in self.pairs):
            return
        by_size: dict[int, list[str]] = defaultdict(list)
        for name in self.returned_alone(1 - side):
            value = port.returned[name]
            known = self._matching.best[1 - side].get(port.root(value))
            if not known or known.error >= UNMISTAKABLE:  # else it is some other value
                by_size[port.size(value)].append(name)
        # A port often leaves out the gradients of its inputs, so those come last.
        of_inputs = {f"{node.label}{GRADIENT}" for node in run.graph.inputs}
        for name in sorted(gradients, key=of_inputs.__contains__):
            if name in self.left_over[side] and (others := by_size[run.size(gradients[name])]):
                other_name = others.pop(0)
                self._take(*((other_name, name) if side else (name, other_name)))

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


def _has_number(data: np.ndarray) -> bool:
    return bool(data.size and (np.isfinite(data.flat[0]) or np.isfinite(data).any()))


def _last(run: Run) -> Value:
    return max(run.returned.values(), key=run.times.__getitem__)
