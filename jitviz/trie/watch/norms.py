"""The gradient norms of a watched loop, in bounded memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# The newest steps are all kept. Of the older ones, as many again are.
KEPT_STEPS = 512
_ABSENT = -1.0
_COMPARED_STEPS = 64
_LEAST_GROWTH = 2.0
_MOST_LAYERS = 5


class Row(NamedTuple):
    step: int
    total: float
    packed: bytes  # an array's header would outweigh a small model's norms

    @property
    def norms(self) -> np.ndarray:
        """By the position of each parameter's name."""
        return np.frombuffer(self.packed)


class Growth(NamedTuple):
    layer: str
    factor: float
    norms: list[float]  # in the steps up to the last one whose gradients were finite

    def __str__(self) -> str:
        return f"{self.layer} {self.factor:.3g}×"


class NormHistory:
    """Any thread may read it."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}
        self._rows: list[Row] = []
        self._stride = 1  # each stretch of this many older steps keeps its largest

    def add(self, step: int, norms: Mapping[str, float]) -> None:
        """A step's second optimiser adds to its row."""
        positions, rows = self._positions, self._rows
        places = [positions.setdefault(name, len(positions)) for name in norms]
        merged = np.full(len(positions), _ABSENT)
        is_same_step = bool(rows) and rows[-1].step == step
        if is_same_step:
            merged[: len(rows[-1].norms)] = rows[-1].norms
        merged[places] = list(norms.values())
        row = Row(step, _total(merged), merged.tobytes())
        rows[len(rows) - is_same_step :] = [row]
        if len(rows) > 2 * KEPT_STEPS:
            self._thin()

    def rows(self) -> list[Row]:
        return self._rows.copy()

    def records(self) -> list[tuple[int, str, float]]:
        rows, names = self.rows(), list(self._positions)
        return [
            (row.step, name, norm)
            for row in rows
            for name, norm in zip(names, row.norms.tolist(), strict=False)
            if norm != _ABSENT
        ]

    def growth(self) -> list[Growth]:
        """The layers whose newest finite norm is well above their median in earlier steps."""
        rows = [row for row in self._rows[-_COMPARED_STEPS:] if np.isfinite(row.total)]
        if len(rows) < 3:
            return []
        layers: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(list(self._positions)):
            layers[name.rpartition(".")[0] or name].append(position)
        table = np.zeros((len(rows), sum(map(len, layers.values()))))
        for at, row in enumerate(rows):
            table[at, : len(row.norms)] = np.maximum(row.norms, 0)
        found = []
        for layer, positions in layers.items():
            norms = np.hypot.reduce(table[:, positions], axis=1)
            # Norms that fell as the model learnt would hide a rise at the end.
            usual = float(min(np.median(norms[: len(norms) // 2]), np.median(norms[-16:-1])))
            if usual > 0 and norms[-1] >= _LEAST_GROWTH * usual:
                found.append(Growth(layer, float(norms[-1]) / usual, norms.tolist()))
        return sorted(found, key=lambda item: -item.factor)[:_MOST_LAYERS]

    def _thin(self) -> None:
        older, recent = self._rows[:-KEPT_STEPS], self._rows[-KEPT_STEPS:]
        while len(older := _largest_in_each(older, self._stride)) > KEPT_STEPS * 3 // 4:
            self._stride *= 2
        self._rows = older + recent


def _total(norms: np.ndarray) -> float:
    if np.isnan(norms).any():
        return float("nan")
    return float(np.hypot.reduce(np.maximum(norms, 0), initial=0))


def _largest_in_each(rows: list[Row], stride: int) -> list[Row]:
    largest: dict[int, Row] = {}
    for row in rows:
        other = largest.get(row.step // stride)
        if other is None or row.total > other.total or np.isnan(row.total):
            largest[row.step // stride] = row
    return list(largest.values())
