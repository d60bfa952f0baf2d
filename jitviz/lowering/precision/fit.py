"""The search for a few handles whose full precision brings a module within a tolerance."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from tqdm.auto import tqdm

from jitviz.errors import LoweringError
from jitviz.lowering.core.findings import Findings, Row, Search
from jitviz.lowering.core.lowering import CompiledMethod
from jitviz.lowering.debug.comparison import worst_row
from jitviz.lowering.precision.judging import Judge

# The handles of one kernel, which are kept or lowered together.
Unit = frozenset[int]

_RANKED_SAMPLES, _INFLUENCE_SAMPLES = 4, 2
_OWN_SHARE = 1e-3  # own errors rank the kernels that move no result alone, as before an argmax
_SEVERE = 0.25  # an own error that no tolerance survives, as after an overflow
# Each trial builds a session, whose cost grows with the weights.
_FEWEST_PRUNING_TRIALS, _MOST_PRUNING_TRIALS, _PRUNING_BYTES = 16, 200, 2**31


@dataclass(eq=False)
class Fit:
    """Ranks kernels by their harm for their size, keeps the first few that do, and prunes.

    Trials only ever pass or fail, so a metric need not be smooth, nor fall as more is kept.
    """

    method: CompiledMethod
    judge: Judge
    tolerance: float
    findings: Findings

    def __post_init__(self) -> None:
        self._order = list(range(len(self.judge.samples)))  # in which to try them
        self._accuracy = self.findings.reset(self.method.name)
        self._trials = self._accuracy.trials
        self._keys = [sample.key for sample in self.judge.samples]
        self._search = Search(self.tolerance, self.judge.metric, self._keys, self._trials)
        program = self.method.source.program
        self._weights: dict[int, int] = {}  # how many numbers each handle reads from constants
        for node in program.graph.nodes:
            read = {value for value in node.operands if value.node in program.graph.arrays}
            handle = program.handle_of(node)
            self._weights[handle] = self._weights.get(handle, 0) + sum(v.type.size for v in read)

    def run(self, progress: bool) -> frozenset[int]:
        """The handles to keep, those that were kept already among them."""
        self.judge.check_metric(self.tolerance, self.method.keep)
        self.findings.searches = self.findings.searches | {self.method.name: self._search}
        with tqdm(desc="fit_precision", unit="trial", leave=False, disable=not progress) as bar:
            self._bar = bar
            errors, distances = zip(
                *self.judge.verdicts(self.method.keep, self._order), strict=True
            )
            self._accuracy.errors.update(zip(self._keys, distances, strict=True))
            self._accuracy.judged = frozenset(self._keys)
            self._record(self.method.keep, max(errors))
            kept: list[Unit] = []
            if failing := sum(error > self.tolerance for error in errors):
                self._order.sort(key=lambda index: (-errors[index], -distances[index]))
                kept = self._find(self._scores(self._order[: min(failing, _RANKED_SAMPLES)]))
        self._search.chosen = self.method.keep.union(*kept)
        return self._search.chosen

    def _find(self, scores: dict[Unit, float]) -> list[Unit]:
        # Errors add as squares. Even a kernel with no weights costs something, in time.
        overhead = fmean([1, *(self._cost([unit]) for unit in scores)]) or 1

        def worth(unit: Unit) -> tuple[float, float]:
            score = scores[unit]
            severity = score if score >= _SEVERE else 0
            return severity, score * abs(score) / (self._cost([unit]) + overhead)

        ranked = sorted(scores, key=worth, reverse=True)
        running = {h for kernel in self.method.executable.kernels for h in kernel.handles}
        rest = Unit(running - self.method.keep.union(*ranked))  # so the last resort is all of fp32
        budget = self._pruning_trials()
        self._bar.total = 1 + 2 * len(ranked).bit_length() + min(budget, len(ranked))
        severe = sum(score >= _SEVERE for score in scores.values())
        kept = self._shortest_run(ranked, severe) or self._last_resort([*ranked, rest])
        limit = len(self._trials) + budget
        kept = self._pruned(kept, limit)
        while (cheaper := self._without_costliest(kept, ranked)) and self._meets(cheaper):
            kept = self._pruned(cheaper, limit)
        return kept

    def _cost(self, units: Iterable[Unit]) -> int:
        return sum(self._weights.get(handle, 0) for unit in units for handle in unit)

    def _scores(self, samples: Sequence[int]) -> dict[Unit, float]:
        method = self.method
        worst: dict[int, Row] = {}
        for rows, _ in self.judge.measure("compare", method.keep, samples):
            for row in map(Row._make, rows):
                worst[row.handle] = worst_row(row.handle, [row, worst.get(row.handle, row)])
                self.findings.note(method.name, worst[row.handle])
        harm = {handle: row.own_error for handle, row in worst.items()}
        is_int8 = method.precision.startswith("int8")
        if not is_int8 and any(k.precision == "fp16" for k in method.executable.kernels):
            # An op that is harmless alone must still be kept if it reads what fp16 cannot hold.
            for losses in self.judge.measure("rounding", method.keep, samples):
                for handle, loss in losses:
                    harm[handle] = max(harm.get(handle, 0), loss)
        elif is_int8:
            # Few kernels are reduced, so each can have a run of the source to itself.
            harm = {handle: _OWN_SHARE * error for handle, error in harm.items()}
            for errors in self.judge.measure(
                "influence", method.keep, samples[:_INFLUENCE_SAMPLES]
            ):
                for handle, error in errors:
                    harm[handle] = max(harm.get(handle, 0), error)
        scores = {}
        for kernel in method.executable.kernels:
            if kernel.precision != "fp32":
                work = Unit(h for h in kernel.handles if not method.source.node_of(h).is_view)
                scores[work or Unit(kernel.handles)] = max([-1, *(harm.get(h, 0) for h in work)])
        return {unit: scores[unit] for unit in scores if not any(unit < other for other in scores)}

    def _shortest_run(self, ranked: list[Unit], guess: int) -> list[Unit] | None:
        """These few trials span the range of sizes, so each is measured on every sample."""
        too_few, enough = guess - 1, max(guess, 1)
        while not self._meets(ranked[:enough], in_full=True):
            if enough >= len(ranked):
                return None
            too_few, enough = enough, min(2 * enough, len(ranked))
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if self._meets(ranked[:middle], in_full=True):
                enough = middle
            else:
                too_few = middle
        return ranked[:enough]

    def _last_resort(self, everything: list[Unit]) -> list[Unit]:
        if self._meets(everything, in_full=True):
            return everything
        error = self._trials[self.method.keep.union(*everything)]
        what = "the metric still gives" if self.judge.metric else "an output is still off by"
        raise LoweringError(
            f"no keep_fp32 meets the tolerance {self.tolerance:g}: with every kernel in fp32, "
            f"{what} {error:.2g}. Loosen the tolerance, or see with compare() where the back end "
            "departs from the source."
        )

    def _pruning_trials(self) -> int:
        graph = self.method.source.program.graph
        size = sum(graph.nodes[node].outputs[0].type.size * 4 for node in graph.arrays)
        affordable = _PRUNING_BYTES // (size + 2**18 * len(graph))
        return min(max(affordable, _FEWEST_PRUNING_TRIALS), _MOST_PRUNING_TRIALS)

    def _pruned(self, kept: list[Unit], limit: int) -> list[Unit]:
        """Drop runs of the units of least worth, and single ones once the budget allows."""
        while (left := limit - len(self._trials)) > 0:
            before, width = kept, math.ceil(len(kept) / left) or 1
            for end in range(len(kept), 0, -width):
                fewer = kept[: max(end - width, 0)] + kept[end:]
                if self._meets(fewer):
                    kept = fewer
            if kept == before:
                break
        return kept

    def _without_costliest(self, kept: list[Unit], ranked: list[Unit]) -> list[Unit] | None:
        """In its place come as many others as have at most half its weights between them."""
        costliest = max(kept, key=lambda unit: self._cost([unit]), default=Unit())
        room, others = self._cost([costliest]) // 2, []
        for unit in ranked:
            if unit not in kept and 0 < self._cost([unit]) <= room:
                room -= self._cost([unit])
                others.append(unit)
        return [unit for unit in kept if unit != costliest] + others if others else None

    def _meets(self, units: Sequence[Unit], in_full: bool = False) -> bool:
        keep = self.method.keep.union(*units)
        if keep not in self._trials:
            worst, culprit = -math.inf, 0
            for position, (error, _) in enumerate(self.judge.verdicts(keep, self._order.copy())):
                if error > worst:
                    worst, culprit = error, position
                if worst == math.inf:
                    break
                if worst > self.tolerance and not in_full and position + 1 < len(self._order):
                    self._search.unfinished.add(keep)
                    break
            if worst > self.tolerance:  # the next trial is likely to fail on it too
                self._order.insert(0, self._order.pop(culprit))
            self._record(keep, worst)
        return self._trials[keep] <= self.tolerance

    def _record(self, keep: Unit, error: float) -> None:
        if (size := self.method.build(keep).file_size()) is not None:
            self._search.sizes[keep] = size
        self._trials[keep] = error
        self.findings.version += 1
        if self._bar.total:
            self._bar.total = max(self._bar.total, len(self._trials))
        self._bar.set_postfix(kept=len(keep), error=f"{error:.2g}", refresh=False)
        self._bar.update()
