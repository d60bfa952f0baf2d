"""How error grows along a run: which pairs matter to a result, and where it jumps."""

import math
from collections.abc import Iterable
from functools import cached_property

from jitviz.analysis.comparison.matching import Matching
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.run import Run
from jitviz.analysis.outline import literals_of
from jitviz.dialects import draws
from jitviz.ir import Value

_JUMP = 8  # rounding seldom grows this many times from one pair to the next
_RUINED, _JUMP_TO_RUIN = 0.5, 4
_LASTS = 2.5  # after a fault, the error stays this many times what it was before
_DILUTED = 20  # a fault matters until a result has this many times less than the tolerance
_HEALED = 100  # an error that shrinks this many times, back to rounding, was none
_CEILING = 1e3  # stands for an infinite error, so that the first of several is the largest jump
_LEAST_ROUNDING = 2e-16


class Growth:
    """A pair's `lasting` error is what gets from it to a result, past every pair on the way.

    So a pair that only looks wrong, as `var + eps` does beside `var`, has next to none: the
    pairs that read it agree again.
    """

    def __init__(self, matching: Matching, rtol: float) -> None:
        self._matching, self._rtol = matching, rtol
        carried = [self._carried(side) for side in (0, 1)]
        self.lasting: dict[Pair, float] = {}
        for pair in matching.pairs:
            onward = min(carried[0][pair.value], carried[1][pair.other])
            # A ruined part of a join is lost in the error of all that follows.
            is_final = pair.result is not None or (onward and self.is_lost_part(pair))
            self.lasting[pair] = min(self.severity(pair), math.inf if is_final else onward)
        self._before = [self._worst_before(side) for side in (0, 1)]

    def severity(self, pair: Pair) -> float:
        is_unequal = pair.is_exact and pair.severity
        return max(pair.severity, 2 * self._rtol) if is_unequal else pair.severity

    def is_lost_part(self, pair: Pair) -> bool:
        """Whether a join hides a part that has lost most of its digits."""
        return pair.severity > max(pair.error, _RUINED / 5)

    def _carried(self, side: int) -> dict[Value, float]:
        run, best = self._matching.runs[side], self._matching.best[side]
        carried = dict.fromkeys(run.times, 0.0)
        for pair in self._matching.pairs:
            if pair.result is not None:
                value = pair.other if side else pair.value
                carried[value] = max(carried[value], self.severity(pair))
        for value in reversed(run.times):
            passed = carried[value]
            if value in best:
                passed = min(passed, self.severity(best[value]))
            for parent in run.parents[value]:
                carried[parent] = max(carried[parent], passed)
        return carried

    def _worst_before(self, side: int) -> dict[Value, float]:
        run, best = self._matching.runs[side], self._matching.best[side]
        before: dict[Value, float] = {}
        through: dict[Value, float] = {}
        for value, parents in run.parents.items():
            before[value] = max((through[parent] for parent in parents), default=0.0)
            own = self.lasting.get(best[value], 0.0) if value in best else 0.0
            through[value] = max(before[value], own)
        return before

    def inherited(self, pair: Pair) -> float:
        """The worst lasting error among all that the pair is computed from."""
        return max(self._before[0][pair.value], self._before[1][pair.other])

    def expected(self, pair: Pair) -> float:
        """The error that the pair would have if nothing went wrong at it."""
        run, other_run = self._matching.runs
        rounding = max(run.rounding[pair.value], other_run.rounding[pair.other])
        return max(self.inherited(pair), rounding, _LEAST_ROUNDING)

    def jump(self, pair: Pair) -> float:
        """How many times the lasting error grew at this pair, or 0 if rounding explains that."""
        severity, expected = self.severity(pair), self.expected(pair)
        if pair.is_exact and self.inherited(pair) and severity < _RUINED:
            return 0.0  # a near tie fell the other way
        least = _JUMP_TO_RUIN if severity > _RUINED else _JUMP
        lasting = self.lasting[pair]
        is_healed = lasting < min(_JUMP * expected, severity / _HEALED)
        if severity > least * expected and lasting > _LASTS * expected and not is_healed:
            return 0.0 if self._only_magnifies(pair) else min(lasting, _CEILING) / expected
        return 0.0

    def _only_magnifies(self, pair: Pair) -> bool:
        """Whether both sides make the very same call, on operands that already differ a little.

        Then the call is not at fault, however much it magnifies that, as `x - x.mean()` may.
        """
        run, other_run = self._matching.runs
        call = _call(run, pair.value)
        is_same_call = call is not None and call == _call(other_run, pair.other)
        if not is_same_call or math.isinf(pair.error) or self.is_lost_part(pair):
            return False
        errors = []
        operands = run.operands(pair.value), other_run.operands(pair.other)
        for value, other in zip(*operands, strict=True):
            found = self._matching.best[0].get(value)
            if not found or found.other is not other or not found.axes or found.axes.order:
                return False
            errors.append(found.error)
        return any(errors)

    def matters(self, pair: Pair) -> bool:
        """Whether it disagrees, and a result shows that."""
        if pair.agrees(self._rtol):
            return False
        lasting = self.lasting[pair]
        if lasting > self._rtol:
            return True
        return lasting > self._rtol / _DILUTED and pair.severity <= _JUMP * self._faults[pair.value]

    @cached_property
    def _faults(self) -> dict[Value, float]:
        """For each of the first run's values, the error at the worst lasting jump up to it."""
        faults: dict[Value, float] = {}
        best = self._matching.best[0]
        for value, parents in self._matching.runs[0].parents.items():
            faults[value] = max((faults[parent] for parent in parents), default=0.0)
            pair = best.get(value)
            if pair and self.jump(pair) and self.lasting[pair] > _JUMP * self.expected(pair):
                faults[value] = max(faults[value], pair.severity)
        return faults

    def is_lookalike(self, pair: Pair) -> bool:
        """Whether two values only resemble each other, as a row's maximum does its log-sum-exp."""
        noise = _JUMP * self.expected(pair)
        is_off = not pair.agrees(self._rtol) and pair.severity > noise
        return (
            pair.is_guess and is_off and self.lasting[pair] <= min(noise, pair.severity / _HEALED)
        )

    def largest_jump(self, pairs: Iterable[Pair]) -> Pair | None:
        return max(filter(self.jump, pairs), key=self.jump, default=None)


def _call(run: Run, value: Value) -> tuple[object, ...] | None:
    """All that makes the value but the operands' numbers. None if there is more to it."""
    node, operands = run.nodes[value.node], run.operands(value)
    if run.parents[value] != operands or node.subgraphs or draws(run.graph, node):
        return None
    return node.op, value.index, literals_of(node), [run.shapes.get(item) for item in operands]
