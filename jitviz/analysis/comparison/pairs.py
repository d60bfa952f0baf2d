"""A pair of values that correspond, and how it is measured."""

import math
from dataclasses import dataclass

import numpy as np

from jitviz.analysis.comparison.axes import IN_ORDER, AxisMap, best_map, gap_under
from jitviz.analysis.comparison.elements import Gap, gap_between
from jitviz.analysis.comparison.run import Run, is_float
from jitviz.ir import Value

_HIDDEN = 10  # a part counts by itself when its error is this many times the whole's


@dataclass(slots=True, eq=False)
class Pair:
    """`axes` lays the other's elements on ours. It is None where their numbers differ.

    `severity` is what the tolerance is held against. It is the error, but that of the worst part
    where a join hides a small part beside a large one, and 0 where both are only rounding noise.
    """

    value: Value
    other: Value
    axes: AxisMap | None
    gap: Gap
    severity: float
    is_exact: bool = False  # of integers, which agree only if they are equal
    is_guess: bool = False  # whether nothing but their resemblance speaks for it
    result: str | None = None  # its name, if it is a result

    @property
    def error(self) -> float:
        return self.gap.error

    def agrees(self, rtol: float) -> bool:
        return self.severity <= (0 if self.is_exact else rtol)


class Measurer:
    def __init__(self, run: Run, other_run: Run) -> None:
        self._run, self._other_run = run, other_run

    def in_order(
        self, value: Value, other: Value, data: np.ndarray, other_data: np.ndarray
    ) -> Pair:
        """The two as they lie, whatever their error."""
        return self.under([IN_ORDER], value, other, data, other_data)

    def under(
        self,
        maps: list[AxisMap],
        value: Value,
        other: Value,
        data: np.ndarray,
        other_data: np.ndarray,
    ) -> Pair:
        """The two under the best of these maps, whatever their error."""
        if data.size != other_data.size:
            return Pair(value, other, None, Gap(math.inf, math.inf, math.inf), math.inf)
        gaps = [(axes, gap_under(axes, data, other_data)) for axes in maps]
        nearest = min(gaps, key=lambda item: item[1].difference)
        return self._pair(value, other, data, other_data, *nearest)

    def at_best(self, value: Value, other: Value, data: np.ndarray, other_data: np.ndarray) -> Pair:
        """The two under their best map, whatever their error."""
        found = self.if_near(value, other, data, other_data, thorough=data.size >= 64)
        return found or self.in_order(value, other, data, other_data)

    def if_near(
        self,
        value: Value,
        other: Value,
        data: np.ndarray,
        other_data: np.ndarray,
        *,
        thorough: bool = False,
    ) -> Pair | None:
        if data.size != other_data.size or not data.size:
            return None
        found = best_map(data, other_data, within=1, thorough=thorough)
        return found and self._pair(value, other, data, other_data, *found)

    def _pair(
        self,
        value: Value,
        other: Value,
        data: np.ndarray,
        other_data: np.ndarray,
        axes: AxisMap,
        gap: Gap,
    ) -> Pair:
        is_exact = data.dtype.kind != "f" and other_data.dtype.kind != "f"
        if is_exact and not gap.error and data.itemsize == 8:  # beyond what floats can tell
            unequal = np.count_nonzero(data != axes.apply(other_data, data.shape))
            gap = gap._replace(difference=math.sqrt(unequal / max(data.size, 1)))
        worst = gap.error
        if 0 < worst < 1 / _HIDDEN and (is_float(value) or is_float(other)):
            if parts := self._run.parts(value):
                worst = _worst(parts, data, axes.apply(other_data, data.shape))
            elif parts := self._other_run.parts(other):
                worst = _worst(parts, other_data, axes.inverse().apply(data, other_data.shape))
        severity = worst if worst > _HIDDEN * gap.error else gap.error
        return Pair(value, other, axes, gap, severity, is_exact)


def _worst(parts: list[tuple[slice, ...]], data: np.ndarray, other: np.ndarray) -> float:
    gaps = [gap_between(data[part], other[part]) for part in parts]
    return max(gap.error for gap in gaps)
