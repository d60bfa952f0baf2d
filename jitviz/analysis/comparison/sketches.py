"""Summaries that no reshape or transpose changes. They propose pairs, and never confirm one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jitviz.analysis.comparison.elements import masked, sample_positions
from jitviz.ir import Value

_LARGE_WEIGHT = 1 << 17  # reading all of each weight would cost as much as the run
_NEIGHBOURS = 4  # looked at on either side, in each sorted order
_ALL_AGAINST_ALL = 1 << 16
_KEPT = 3
_FURTHEST = 0.6
_WORSE_THAN_BEST = 30
_TIE = 1e-6


class Sketch(NamedTuple):
    """The first and last elements stay where they are under every transpose. NaN is unknown."""

    first: float
    last: float
    mean: float
    spread: float
    low: float
    high: float
    scale: float  # the spread, or an estimate of it, or a lone number's size


class Candidate(NamedTuple):
    value: Value
    other: Value
    distance: float


def sketch_of(data: np.ndarray, is_weight: bool) -> Sketch | None:
    """None for an array that tells nothing, since many others would match it by chance."""
    if not data.size:
        return None
    if is_weight and data.size > _LARGE_WEIGHT:
        spread = float(data.flat[sample_positions(data.size, 1024)].std(dtype=np.float64))
        if 0 < spread < 1e3:
            unknown = [math.nan] * 4
            return Sketch._make([float(data.flat[0]), float(data.flat[-1]), *unknown, spread])
    if data.dtype.kind != "f" or data.itemsize < 4:
        data = data.astype(np.float32)
    low, high = float(data.min()), float(data.max())
    if not -9e3 < low <= high < 1e15:
        mask = masked(data)
        data = np.where(np.isfinite(data) if mask is None else ~mask, data, 0).astype(np.float64)
        low, high = float(data.min()), float(data.max())
    if data.size == 1:
        return Sketch(low, low, low, 0, low, low, abs(low)) if low != round(low) else None
    if low == high:
        return None
    flat = data.ravel(order="K")
    mean = float(np.einsum("i->", flat)) / flat.size
    variance = float(flat.dot(flat)) / flat.size - mean * mean
    if variance < 0.01 * mean * mean:  # the difference has lost its digits
        mean, variance = float(flat.mean(dtype=np.float64)), float(flat.var(dtype=np.float64))
    spread = math.sqrt(variance)
    if not 0 < spread < math.inf:
        return None
    return Sketch(float(data.flat[0]), float(data.flat[-1]), mean, spread, low, high, spread)


def candidates(
    sketches: Mapping[Value, tuple[int, Sketch]], others: Mapping[Value, tuple[int, Sketch]]
) -> list[Candidate]:
    """For each value, given with its size, the few on the other side that look most like it."""
    groups: dict[int, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, found in enumerate((sketches, others)):
        for value, (size, _) in found.items():
            groups[size][side].append(value)
    proposed = []
    for values, other_values in groups.values():
        if values and other_values:
            ours = np.array([sketches[value][1] for value in values])
            theirs = np.array([others[value][1] for value in other_values])
            proposed += [
                Candidate(values[at], other_values[to], distance)
                for at, to, distance in _near(ours, theirs)
            ]
    return proposed


def _near(ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[int, int, float]]:
    forth, distances = _nearest(ours, theirs)
    back, back_distances = _nearest(theirs, ours)
    at = np.concatenate([np.indices(forth.shape)[0].ravel(), back.ravel()])
    to = np.concatenate([forth.ravel(), np.indices(back.shape)[0].ravel()])
    found = np.concatenate([distances.ravel(), back_distances.ravel()])
    best = np.minimum(distances[at, 0], back_distances[to, 0])
    keep = np.flatnonzero((found < _FURTHEST) & (found <= _WORSE_THAN_BEST * best + 10 * _TIE))
    keep = keep[np.unique(at[keep] * len(theirs) + to[keep], return_index=True)[1]]
    return zip(at[keep].tolist(), to[keep].tolist(), found[keep].tolist(), strict=True)


def _nearest(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of our rows, the indices of their nearest and the distances, best first."""
    count, other_count = len(ours), len(theirs)
    facing = np.arange(count) * other_count // count
    if count * other_count <= _ALL_AGAINST_ALL:
        tried = np.tile(np.arange(other_count), (count, 1))
    else:
        window = np.arange(-_NEIGHBOURS, _NEIGHBOURS)
        columns = [np.clip(facing[:, None] + window, 0, other_count - 1)]
        for feature in range(4):
            order = np.argsort(theirs[:, feature], kind="stable")
            places = np.searchsorted(theirs[order, feature], ours[:, feature])
            columns.append(order[np.clip(places[:, None] + window, 0, other_count - 1)])
        tried = np.sort(np.concatenate(columns, axis=1), axis=1)
    distances = _distances(ours, theirs, tried)
    # Among equal values, the one at the same point of the run is the partner.
    distances += _TIE * np.abs(tried - facing[:, None]) / other_count
    distances[:, 1:][tried[:, 1:] == tried[:, :-1]] = np.inf
    best = np.argsort(distances, axis=1)[:, :_KEPT]
    return np.take_along_axis(tried, best, 1), np.take_along_axis(distances, best, 1)


def _distances(ours: np.ndarray, theirs: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """The mean gap of the known features, in spreads. An outlier is measured by its own size."""
    scale = np.maximum(ours[:, -1:], theirs[tried, -1])
    total, known = np.zeros(tried.shape), np.zeros(tried.shape)
    for feature in range(ours.shape[1] - 1):
        own = ours[:, feature, None]
        unit = np.fmax(scale, np.abs(own - ours[:, 2, None]))
        gaps = np.abs(own - theirs[tried, feature]) / unit
        total += np.nan_to_num(gaps)
        known += ~np.isnan(gaps)
    return total / np.maximum(known, 1)
