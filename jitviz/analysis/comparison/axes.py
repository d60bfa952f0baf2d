"""Finding the reshape and transpose that lay one array's elements on another's."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, permutations
from math import gcd, isqrt, prod
from typing import NamedTuple

import numpy as np

from jitviz.analysis.comparison.elements import Gap, gap_between, is_large_copy, sample_positions

Shape = tuple[int, ...]

_SAMPLES = 96
_MOST_MAPS = 1500
_MOST_AXES = 6
_MOST_TIES = 6  # samples of a sparse array cannot tell its maps apart
_CLEARLY_BETTER = 0.5
_CLIP = 5e3  # so that masks of all kinds look alike in a sample


class AxisMap(NamedTuple):
    """Reshape to `split`, then transpose by `order`. The default leaves the order as it is."""

    split: Shape = ()
    order: tuple[int, ...] = ()

    def apply(self, other: np.ndarray, shape: Shape) -> np.ndarray:
        """`other`, laid out as the array of `shape` that it corresponds to."""
        return self.transposed(other).reshape(shape)

    def transposed(self, other: np.ndarray) -> np.ndarray:
        return other.reshape(self.split).transpose(self.order) if self.order else other

    def inverse(self) -> "AxisMap":
        order = sorted(range(len(self.order)), key=self.order.__getitem__)
        return AxisMap(tuple(self.split[axis] for axis in self.order), tuple(order))


IN_ORDER = AxisMap()


def gap_under(axes: AxisMap, data: np.ndarray, other: np.ndarray) -> Gap:
    moved = axes.transposed(other)
    if moved.ndim > data.ndim:  # splitting an axis never copies
        data = data.reshape(moved.shape)
    else:
        moved = moved.reshape(data.shape)
    return Gap(0.0, 1.0, 1.0) if is_large_copy(data, moved) else gap_between(data, moved)


def best_map(
    data: np.ndarray, other: np.ndarray, *, within: float = np.inf, thorough: bool = False
) -> tuple[AxisMap, Gap] | None:
    """The map under which two arrays of one size are nearest, and their gap on all elements.

    None if a sample shows them further apart than `within` times their spread. A `thorough`
    search also splits an axis where neither shape shows a seam.
    """
    if not _maps(data.shape, other.shape, False)[0] and not (thorough or data.size > _SAMPLES):
        return IN_ORDER, gap_under(IN_ORDER, data, other)
    positions = sample_positions(data.size, _SAMPLES)
    ours = _sample(data, positions)
    spread = float(np.linalg.norm(ours - ours.mean())) or float(np.linalg.norm(ours))
    nearest = in_order = float(np.linalg.norm(_sample(other, positions) - ours))
    chosen = [IN_ORDER]
    for is_thorough in (False, True)[: 1 + thorough]:
        if nearest < spread * (0.1 if is_thorough else 1e-3):
            break
        maps, table = _maps(data.shape, other.shape, is_thorough)
        if not maps:
            continue
        distances = np.linalg.norm(_sample(other, table) - ours, axis=1)
        least = float(distances.min())
        ties = [maps[at] for at in np.flatnonzero(distances == least)[:_MOST_TIES]]
        if least < nearest * _CLEARLY_BETTER and least < spread:
            nearest, chosen = least, ties
        elif least == in_order:
            chosen += ties
    if spread and nearest > within * spread:
        return None
    found = [(axes, gap_under(axes, data, other)) for axes in chosen]
    return min(found, key=lambda item: item[1].difference)


def _sample(data: np.ndarray, positions: np.ndarray) -> np.ndarray:
    taken = data.flat[positions].astype(np.float64)
    if not np.isfinite(taken).all():
        taken = np.nan_to_num(taken, posinf=_CLIP, neginf=-np.inf)
    is_masked = taken < -_CLIP
    if is_masked.any() and not ((taken > _CLIP).any() or is_masked.all()):
        taken[is_masked] = 0
    return np.maximum(taken, -1e150)


@lru_cache(maxsize=64)
def _maps(shape: Shape, other: Shape, thorough: bool) -> tuple[list[AxisMap], np.ndarray]:
    """The maps that move something, and for each the places in `other` of our samples."""
    found = [
        *islice(_arrangements(shape, other, thorough), _MOST_MAPS),
        *(axes.inverse() for axes in islice(_arrangements(other, shape, thorough), _MOST_MAPS)),
    ]
    maps = [axes for axes in dict.fromkeys(map(_simplified, found)) if axes.order]
    maps.sort(key=lambda axes: len(axes.order))
    positions = sample_positions(prod(shape), _SAMPLES)
    rows = []
    for axes in maps:
        back = axes.inverse()
        indices = np.unravel_index(positions, back.split)
        rows.append(np.ravel_multi_index([indices[axis] for axis in back.order], axes.split))
    return maps, np.array(rows, np.min_scalar_type(prod(shape)))


# A piece of one of the source's axes: the axis, the stride within it, and the length.
_Piece = tuple[int, int, int]


def _arrangements(target: Shape, source: Shape, thorough: bool) -> Iterator[AxisMap]:
    """Each way to fill the target's axes, from the left, with pieces of the source's.

    A piece is the largest that fits, from the front of what is left of an axis. Where
    `thorough`, one piece may be smaller, or come from the back.
    """

    def fill(
        needs: Shape, left: tuple[tuple[int, int], ...], taken: tuple[_Piece, ...], spare: bool
    ) -> Iterator[AxisMap]:
        if not needs:
            pieces = sorted(taken, key=lambda piece: (piece[0], -piece[1]))
            yield AxisMap(tuple(piece[2] for piece in pieces), tuple(map(pieces.index, taken)))
            return
        for axis, (stride, length) in enumerate(left):
            most = gcd(length, needs[0])
            cuts = [(most, True, spare)] if most > 1 else []
            if spare:
                cuts += [(n, True, False) for n in _divisors(most) if n < most]
                cuts += [(n, False, False) for n in _divisors(most) if n < length]
            for count, is_front, still_spare in cuts:
                rest = length // count
                piece = (axis, stride * rest if is_front else stride, count)
                remains = (stride if is_front else stride * count, rest)
                yield from fill(
                    (needs[0] // count, *needs[1:]) if count < needs[0] else needs[1:],
                    (*left[:axis], remains, *left[axis + 1 :]),
                    (*taken, piece),
                    still_spare,
                )

    if not prod(target):
        return iter(())
    return fill(tuple(n for n in target if n > 1), tuple((1, n) for n in source), (), thorough)


@lru_cache(maxsize=512)
def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)} - {1})


def _simplified(axes: AxisMap) -> AxisMap:
    """With axes that move together made one, so that equal maps are equal tuples."""
    runs: list[list[int]] = []
    for axis in axes.order:
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) < 2:
        return IN_ORDER
    in_source = sorted(runs)
    split = tuple(prod(axes.split[axis] for axis in run) for run in in_source)
    return AxisMap(split, tuple(map(in_source.index, runs)))


def permutation_of(axes: AxisMap, shape: Shape, other: Shape) -> tuple[int, ...] | None:
    """The map as a transpose of whole axes, not counting those of one, if it is such a one."""
    shape, other = (tuple(n for n in item if n != 1) for item in (shape, other))
    if not axes.order or len(other) > _MOST_AXES:
        return None
    for order in permutations(range(len(other))):
        moved = tuple(other[axis] for axis in order)
        if moved == shape and _simplified(AxisMap(other, order)) == axes:
            return order
    return None


def error_as_part(whole: np.ndarray, part: np.ndarray) -> float | None:
    """The least error of `part` against a block of `whole`, as one of q, k and v is of all three.

    None if no block has its size.
    """
    errors = []
    for axis, length in enumerate(whole.shape):
        width, remainder = divmod(part.size * length, whole.size)
        if remainder or not 0 < width < length:
            continue
        step = max(gcd(width, length), length // 64)
        for start in range(0, length - width + 1, step):
            block = whole[(slice(None),) * axis + (slice(start, start + width),)]
            found = best_map(block, part, within=1)
            errors.append(found[1].error if found else 1.0)
    return min(errors, default=None)
