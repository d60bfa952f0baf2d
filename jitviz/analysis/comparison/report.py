"""The comparison of two runs: its pairs, its first divergence, and what it could not look at."""

import math
from collections import namedtuple
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jitviz.analysis.comparison import wording
from jitviz.analysis.comparison.divergence import Search
from jitviz.analysis.comparison.matching import Matching
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.plain import PlainResults
from jitviz.analysis.comparison.results import Results
from jitviz.analysis.comparison.run import Run
from jitviz.analysis.frames import frame_of
from jitviz.errors import UsageError
from jitviz.ir import Value

if TYPE_CHECKING:
    import pandas as pd

_UNRELATED = 0.5
_PLACE = ("node", "op", "scope", "file", "line", "user_file", "user_line")
COLUMNS = (*_PLACE, *(f"other_{name}" for name in _PLACE), "error", "agrees")
_ROUNDS = ("round", "other_round")
_RECORD_FIELDS = (*COLUMNS, "suspects", "other_suspects", "kind", "verdict", *_ROUNDS)
DivergenceRecord = namedtuple("DivergenceRecord", _RECORD_FIELDS)  # type: ignore[misc]


def check_rtol(rtol: float) -> None:
    if not isinstance(rtol, int | float | np.floating) or not 0 <= rtol < math.inf:
        raise UsageError(f"rtol must be a number that is 0 or more, and is {rtol!r}")


class Comparison:
    """Raises `UsageError` if nothing corresponds, and `ReplayError` if values cannot be had.

    - `pairs` are in the first run's order.
    - `divergence` is the first one, or None.
    - `doubt` says why the runs cannot be called equal, though there is no divergence.
    - `not_compared` has a sentence for each thing that was left out.
    - `unmatched` has those about results that only one run has, and `unchecked` those about
      results that tell nothing.
    """

    def __init__(self, run: Run, other_run: Run, rtol: float) -> None:
        check_rtol(rtol)
        self.runs, self.rtol = (run, other_run), float(rtol)
        for side, name in zip(self.runs, wording.SIDES, strict=True):
            if not side.results:
                raise UsageError(f"the {name} trace computes no array, so nothing can be compared")
            side.store.require_values(side.nodes[-1])
        with np.errstate(all="ignore"):
            matching = Matching(run, other_run)
            has_pairs = any(pair.axes is not None for pair in matching.pairs)
            self._results = Results(matching)
            self._plain = PlainResults(self.runs, self._results, self.rtol)
            if not has_pairs and all(pair.error > _UNRELATED for pair in self._results.pairs):
                raise UsageError(
                    "no value of one trace corresponds to any of the other's: not an input, and "
                    "not a result. Trace both on the same input."
                )
            if self._plain.is_all:  # so the last values, which stood in for them, need not agree
                matching.discard({pair for pair in self._results.pairs if not pair.agrees(rtol)})
            self.divergence = Search(matching, self.rtol).first_divergence()
        self.pairs = sorted(
            matching.pairs, key=lambda pair: (pair.value.node, pair.value.index, pair.other.node)
        )
        self.unmatched, self.unchecked = list(self._unmatched(matching)), list(self._unchecked())
        self.not_compared = [*self.unmatched, *self.unchecked, *self._cut_short()]
        self.doubt = None if self.divergence else next(self._doubts(), None)
        for side in self.runs:
            side.release()

    @property
    def agrees(self) -> bool:
        return self.divergence is None and self.doubt is None

    @property
    def result_pairs(self) -> list[Pair]:
        return [] if self._plain.is_all else self._results.pairs

    @property
    def has_unequal_plain_results(self) -> bool:
        """Whether both runs ended, and Python's numbers or text in their results differ."""
        return bool(self._plain.unequal) and not any(run.failure for run in self.runs)

    def verdict(self) -> list[str]:
        """What was found, and then what was not compared."""
        if self.divergence:
            said = wording.sentences(self.divergence, *self.runs)
        elif self.doubt:
            said = [f"The runs cannot be said to agree: {self.doubt}."]
        elif self._plain.is_all:
            said = [f"The results agree within {self.rtol:g}."]
        else:
            worst = max(pair.severity for pair in self._results.pairs)
            said = [f"The results agree within {self.rtol:g}: the largest error is {worst:.2g}."]
            if count := sum(not pair.agrees(self.rtol) for pair in self.pairs):
                said.append(f"Of the values on the way, {count} differ, and no result shows it.")
        return said + self.not_compared

    def arrays(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        """Copies of both values, computed again. If `pair.axes`, both have the first's shape."""
        data, other = self.runs[0].fetch(pair.value), self.runs[1].fetch(pair.other)
        for run in self.runs:
            run.release()
        assert data is not None and other is not None
        if pair.axes is not None:
            other = pair.axes.apply(other, data.shape)
        return data.copy(), other.copy()

    def row(self, pair: Pair) -> tuple[object, ...]:
        """The pair's entries for `COLUMNS`."""
        places = _place(self.runs[0], pair.value), _place(self.runs[1], pair.other)
        return *places[0], *places[1], pair.error, pair.agrees(self.rtol)

    def _rounds(self, pair: Pair) -> tuple[int | None, int | None]:
        return self.runs[0].round_of(pair.value.node), self.runs[1].round_of(pair.other.node)

    def to_frame(self) -> "pd.DataFrame":
        rows, columns = [self.row(pair) for pair in self.pairs], COLUMNS
        if any(run.flat for run in self.runs):
            rows = [self.row(pair) + self._rounds(pair) for pair in self.pairs]
            columns += _ROUNDS
        whole = dict.fromkeys(("other_line", "other_user_line", *_ROUNDS), "Int64")
        frame = frame_of(rows, columns, **whole)
        frame.attrs["verdict"] = " ".join(self.verdict())
        frame.attrs["not_compared"] = " ".join(self.not_compared) or None
        return frame

    def record(self) -> Any:
        """The first divergence as users get it. None means that the runs agree."""
        if self.doubt:
            raise UsageError(f"the runs cannot be said to agree: {self.doubt}")
        if (found := self.divergence) is None:
            return None
        sides = zip(self.runs, (found.suspects, found.other_suspects), strict=True)
        suspects = [tuple(dict.fromkeys(map(run.known_id, ids))) for run, ids in sides]
        extras = *suspects, found.kind.value, " ".join(self.verdict()), *self._rounds(found.pair)
        return DivergenceRecord._make([*self.row(found.pair), *extras])

    def _unmatched(self, matching: Matching) -> Iterator[str]:
        for side, (run, whose) in enumerate(zip(self.runs, wording.SIDES, strict=True)):
            best = matching.best[side]
            agreeing = {run.root(value) for value, pair in best.items() if pair.agrees(self.rtol)}
            lone = [
                wording.result_name(run, name)
                for name, value in self._results.left_over[side].items()
                if run.root(value) not in agreeing
            ]
            lone += [wording.result_path(path) for path in self._plain.left_over[side]]
            if lone:
                yield f"The other run has no match for the {whose} run's {wording.listed(lone)}."

    def _unchecked(self) -> Iterator[str]:
        for side, (run, whose) in enumerate(zip(self.runs, wording.SIDES, strict=True)):
            names = [wording.result_name(run, name) for name in self._results.unreadable[side]]
            if names := names + list(map(wording.result_path, self._plain.opaque[side])):
                yield f"The {whose} run's {wording.listed(names)} cannot be read as numbers."
        first = self.runs[0]
        blank = [pair for pair in self.result_pairs if pair in self._results.blank]
        is_all = len(blank) == len(self.result_pairs)
        # An empty result beside others is common, as where a cache starts empty.
        if blank := [pair for pair in blank if is_all or first.size(pair.value)]:
            names = [wording.result_name(first, pair.result or "") for pair in blank]
            yield f"Neither run has a finite number in its {wording.listed(names)}."

    def _cut_short(self) -> Iterator[str]:
        for run, whose in zip(self.runs, wording.SIDES, strict=True):
            if run.failure:
                yield f"The {whose} run raised {run.failure}, so it was compared only that far."
            elif run.returns_no_array and run.returns_nothing:
                yield f"The {whose} run has no result, so its last value stood in for one."

    def _doubts(self) -> Iterator[str]:
        for run, whose in zip(self.runs, wording.SIDES, strict=True):
            if run.failure:
                yield f"the {whose} run raised {run.failure}, and has no result"
        for item, other in self._plain.unequal:
            what = "text" if isinstance(item, str | bytes) else "number"
            yield f"their arrays do, but one returns the {what} {item!r} and the other {other!r}"
        if self._plain.is_all:
            return
        for run, whose in zip(self.runs, wording.SIDES, strict=True):
            if run.returns_no_array and not run.returns_nothing:
                yield f"the {whose} run returns no array, and the other nothing to compare it with"
        if not any(pair.result in self.runs[0].returned for pair in self._results.pairs):
            yield "no result of one corresponds to a result of the other"


def _place(run: Run, value: Value) -> tuple[object, ...]:
    node = run.nodes[value.node]
    sites = [
        (site.file, site.line) if site else (None, None) for site in (node.site, node.user_site)
    ]
    return run.known_id(node.id), run.known_op(node.id), node.scope.path, *sites[0], *sites[1]
