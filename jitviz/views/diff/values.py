"""The comparison of two runs by value, as the side-by-side view shows it."""

import math
from collections.abc import Sequence

import numpy as np

from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.report import Comparison
from jitviz.errors import UsageError
from jitviz.views.base.source_table import clean
from jitviz.views.base.values import slice_of
from jitviz.views.feed import Data
from jitviz.views.trace.feed import GraphFeed

# An overview keeps the worst pair of each of this many stretches of the run.
STRETCHES = 600


class ComparedValues:
    """A view names a pair by its index in the comparison."""

    def __init__(self, comparison: Comparison, sides: Sequence[GraphFeed]) -> None:
        self._comparison = comparison
        # For each side, where the view has each node. It draws all rounds of a loop as one.
        self._positions = [
            np.array([side.position(run.known_id(at)) for at in range(len(run.nodes))])
            for run, side in zip(comparison.runs, sides, strict=True)
        ]
        self._fetched: tuple[int, list[np.ndarray]] | None = None

    def sentences(self) -> list[str]:
        return list(map(clean, self._comparison.verdict()))

    @property
    def parting_nodes(self) -> tuple[int, int] | tuple[None, None]:
        found = self._comparison.divergence
        if found is None:
            return None, None
        first, second = self._positions
        return int(first[found.origin.value.node]), int(second[found.origin.other.node])

    def read(self) -> Data:
        return self._table(self._comparison.pairs, self._positions)

    def overview(self, boxes: Sequence[np.ndarray]) -> Data:
        """Fewer pairs, for two folded graphs. `boxes` has each side's box for each node."""
        pairs, found = self._comparison.pairs, self._comparison.divergence
        step = math.ceil(len(pairs) / STRETCHES)
        kept = {len(pairs) - 1, *([_index_of(found.origin, pairs)] if found else [])}
        errors = [_brief(pair.severity) for pair in pairs]
        for start in range(0, len(pairs), step):
            kept.add(start + int(np.argmax(errors[start : start + step])))
        ids = [box[at] for box, at in zip(boxes, self._positions, strict=True)]
        return self._table([pairs[index] for index in sorted(kept)], ids)

    def _table(self, pairs: list[Pair], ids: Sequence[np.ndarray]) -> Data:
        """`ids` has, for each side, the id by which the view knows each node."""
        comparison, found = self._comparison, self._comparison.divergence
        sentences, left_out = self.sentences(), list(map(clean, comparison.not_compared))
        ends = [pair.value for pair in pairs], [pair.other for pair in pairs]
        return {
            "outcome": "differ" if found else "agree" if comparison.agrees else "unsure",
            "verdict": [sentence for sentence in sentences if sentence not in left_out],
            "leftOut": left_out,
            "rtol": comparison.rtol,
            "steps": [
                np.diff(known[[end.node for end in side]], prepend=0).tolist()
                for known, side in zip(ids, ends, strict=True)
            ],
            "outputs": [[end.index for end in side] for side in ends],
            "errors": [_brief(pair.severity) for pair in pairs],
            "differs": [int(not pair.agrees(comparison.rtol)) for pair in pairs],
            "wholeErrors": [
                (index, _brief(pair.error))
                for index, pair in enumerate(pairs)
                if _brief(pair.error) != _brief(pair.severity)
            ],
            "divergence": found
            and {
                "kind": found.kind.value,
                "pair": _index_of(found.origin, pairs),
                "suspects": [
                    np.unique(known[list(side)]).tolist()
                    for known, side in zip(ids, (found.suspects, found.other_suspects), strict=True)
                ],
            },
        }

    def slices(
        self, pair: int, index: list[int] | None, row: int, column: int, axes: list[int] | None
    ) -> Data:
        """One plane of each value and of their difference: by default, where that is largest."""
        arrays = self._arrays(pair)
        first, second, *difference = arrays
        largest = _largest(difference[0]) if difference and first.size else None
        if index is None:
            index = largest["at"] if largest else []
        # Axes that were chosen for one shape may not exist in another.
        planes = [
            slice_of(array, index, row, column, axes if difference else None) for array in arrays
        ]
        return {
            "shapes": (first.shape, second.shape),
            "index": index,
            "largest": largest,
            "slices": planes,
        }

    def _arrays(self, index: int) -> list[np.ndarray]:
        """Both values, and the second less the first if their elements correspond."""
        pairs = self._comparison.pairs
        if not 0 <= index < len(pairs):
            raise UsageError(f"no pair {index}: there are {len(pairs)}")
        if self._fetched is None or self._fetched[0] != index:
            self._fetched = None
            arrays = list(self._comparison.arrays(pairs[index]))
            if pairs[index].axes is not None:
                arrays.append(_difference(*arrays))
            self._fetched = index, arrays
        return self._fetched[1]


def _brief(error: float) -> float:
    """Few digits, which pack well. NaN counts as infinite."""
    return math.inf if math.isnan(error) else float(f"{error:.3g}")


def _index_of(wanted: Pair, pairs: list[Pair]) -> int:
    ends = wanted.value, wanted.other
    return next(index for index, pair in enumerate(pairs) if (pair.value, pair.other) == ends)


@np.errstate(all="ignore")
def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """It is 0 where both have the same infinity or NaN."""
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    dtype = np.result_type(first, second, np.float32)
    return np.where(is_same, 0, np.subtract(second, first, dtype=dtype))


def _largest(difference: np.ndarray) -> Data:
    """NaN counts as larger than any number."""
    at = np.unravel_index(np.argmax(np.abs(difference)), difference.shape)
    return {"at": list(map(int, at)), "difference": f"{difference[at]:.3g}"}
