"""The search for a few handles whose full precision brings a module within a tolerance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from jitviz.errors import LoweringError
from jitviz.lowering.core.findings import Findings, Row, Sample
from jitviz.lowering.core.lowering import CompiledMethod
from jitviz.lowering.debug.comparison import worst_row
from jitviz.lowering.precision.examiner import Examine

# The handles of one kernel, which are kept or lowered together.
Unit = frozenset[int]

_RANKED_SAMPLES = 4
_SEVERE = 0.25  # an own error that no tolerance survives, as after an overflow
# Each trial builds a session, whose cost grows with the weights.
_FEWEST_PRUNING_TRIALS, _MOST_PRUNING_TRIALS, _PRUNING_BYTES = 16, 200, 2**31


@dataclass(eq=False)
class Fit:
    """Ranks kernels by their own error, keeps the worst few that suffice, and prunes those."""

    method: CompiledMethod
    samples: Sequence[Sample]
    tolerance: float
    examine: Examine
    findings: Findings

    def __post_init__(self) -> None:
        self._order = list(range(len(self.samples)))  # in which to try them
        self._accuracy = self.findings.reset(self.method.name)

    def run(self, progress: bool) -> frozenset[int]:
        """The handles to keep, those that were kept already among them."""
        with tqdm(desc="fit_precision", unit="trial", leave=False, disable=not progress) as bar:
            self._bar = bar
            errors = list(self._measure("error", self.method.keep, self._order))
            keys = [sample.key for sample in self.samples]
            self._accuracy.errors.update(zip(keys, errors, strict=True))
            self._accuracy.judged = frozenset(keys)
            self._record(self.method.keep, max(errors))
            if max(errors) <= self.tolerance:
                return self.method.keep
            self._order.sort(key=lambda index: -errors[index])
            failing = sum(error > self.tolerance for error in errors)
            scores = self._scores(self._order[: min(failing, _RANKED_SAMPLES)])
            ranked = sorted(scores, key=lambda unit: -scores[unit])
            budget = self._pruning_trials()
            bar.total = 1 + 2 * len(ranked).bit_length() + min(budget, len(ranked))
            severe = sum(score >= _SEVERE for score in scores.values())
            kept = self._pruned(self._shortest_run(ranked, severe), budget)
        return self.method.keep.union(*kept)

    def _measure(self, what: str, keep: Unit, order: Sequence[int]) -> Iterator[Any]:
        return self.examine((at, (what, sorted(keep), self.samples[at].inputs)) for at in order)

    def _scores(self, samples: Sequence[int]) -> dict[Unit, float]:
        method = self.method
        worst: dict[int, Row] = {}
        for rows, _ in self._measure("compare", method.keep, samples):
            for row in map(Row._make, rows):
                worst[row.handle] = worst_row(row.handle, [row, worst.get(row.handle, row)])
                self.findings.note(method.name, worst[row.handle])
        harm = {handle: row.own_error for handle, row in worst.items()}
        if method.precision == "fp16":
            # An op that is harmless alone must still be kept if it reads what fp16 cannot hold.
            for losses in self._measure("rounding", method.keep, samples):
                for handle, loss in losses:
                    harm[handle] = max(harm.get(handle, 0), loss)
        scores = {}
        for kernel in method.executable.kernels:
            if kernel.precision != "fp32":
                work = Unit(h for h in kernel.handles if not method.source.node_of(h).is_view)
                scores[work or Unit(kernel.handles)] = max([-1, *(harm.get(h, 0) for h in work)])
        return {unit: scores[unit] for unit in scores if not any(unit < other for other in scores)}

    def _shortest_run(self, ranked: list[Unit], guess: int) -> list[Unit]:
        too_few, enough = guess - 1, max(guess, 1)
        while not self._meets(ranked[:enough]):
            if enough >= len(ranked):
                error = self._accuracy.trials[self.method.keep.union(*ranked)]
                raise LoweringError(
                    f"no keep_fp32 meets the tolerance {self.tolerance:g}: with every kernel in "
                    f"fp32, an output is still off by {error:.2g}. Loosen the tolerance, or see "
                    "with compare() where the back end departs from the source."
                )
            too_few, enough = enough, min(2 * enough, len(ranked))
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if self._meets(ranked[:middle]):
                enough = middle
            else:
                too_few = middle
        return ranked[:enough]

    def _pruning_trials(self) -> int:
        graph = self.method.source.program.graph
        size = sum(graph.nodes[node].outputs[0].type.size * 4 for node in graph.arrays)
        affordable = _PRUNING_BYTES // (size + 2**18 * len(graph))
        return min(max(affordable, _FEWEST_PRUNING_TRIALS), _MOST_PRUNING_TRIALS)

    def _pruned(self, kept: list[Unit], budget: int) -> list[Unit]:
        """Drop runs of the least harmful units, and single ones once the budget allows."""
        limit = len(self._accuracy.trials) + budget
        while (left := limit - len(self._accuracy.trials)) > 0:
            before, width = kept, math.ceil(len(kept) / left) or 1
            for end in range(len(kept), 0, -width):
                fewer = kept[: max(end - width, 0)] + kept[end:]
                if self._meets(fewer):
                    kept = fewer
            if kept == before:
                break
        return kept

    def _meets(self, units: Sequence[Unit]) -> bool:
        keep = self.method.keep.union(*units)
        if keep not in self._accuracy.trials:
            worst = 0.0
            for index, error in enumerate(self._measure("error", keep, self._order)):
                worst = max(worst, error)
                if error > self.tolerance:  # the next trial is likely to fail on it too
                    self._order.insert(0, self._order.pop(index))
                    break
            self._record(keep, worst)
        return self._accuracy.trials[keep] <= self.tolerance

    def _record(self, keep: Unit, error: float) -> None:
        self._accuracy.trials[keep] = error
        self.findings.version += 1
        if self._bar.total:
            self._bar.total = max(self._bar.total, len(self._accuracy.trials))
        self._bar.set_postfix(kept=len(keep), error=f"{error:.2g}", refresh=False)
        self._bar.update()
