"""A few numbers for an array, from which its distance to another can be estimated.

Each element is multiplied by a fixed random coefficient and added to one of a few buckets, as in
a count sketch. Files hold the buckets, so nothing that decides them may change within a version.
"""

import hashlib
import math
from functools import cache

import numpy as np
import xxhash

from jitviz.analysis.comparison.elements import masked
from jitviz.storage.records import Index, Record

_BLOCK = 1 << 16
_OUTLIER = 9  # in median gaps: six standard deviations of rounding noise


class Projection(Record):
    """Of the finite elements that are no mask. With a bucket for each, the buckets are those."""

    size: Index
    norm: float
    buckets: bytes  # little-endian floats, in units of `norm`
    is_double: bool = False
    odd: int = 0  # a digest of where NaN, infinities and masks are

    def numbers(self, width: int | None = None) -> np.ndarray:
        """The buckets, or as few as `width`, which is a power of two."""
        own = np.frombuffer(self.buckets, "<f8" if self.is_double else "<f4").astype(np.float64)
        if width is None or width == own.size:
            return own
        return _buckets(own, width) if own.size == self.size else own.reshape(-1, width).sum(0)

    @property
    def width(self) -> int:
        return len(self.buckets) // (8 if self.is_double else 4)


@cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Coefficients by place in a block and by block, and buckets. SHAKE is the same everywhere."""
    stream = hashlib.shake_128(b"jitviz projection 1").digest(6 * _BLOCK)
    words = np.frombuffer(stream, "<u2").astype(np.int64).reshape(3, _BLOCK)
    # No coefficient is near 0, so every element counts. Their mean square is 1.
    sizes = (0.75 + (words[:2] >> 1) / _BLOCK) / math.sqrt(49 / 48)
    by_place, by_block = np.where(words[:2] & 1, -sizes, sizes)
    return by_place, by_block, words[2]


def _buckets(flat: np.ndarray, width: int) -> np.ndarray:
    by_place, by_block, places = _tables()
    folded = flat[:_BLOCK].copy()
    for index, start in enumerate(range(_BLOCK, flat.size, _BLOCK)):
        block = flat[start : start + _BLOCK]
        folded[: block.size] += block * by_block[index % _BLOCK]
    count = folded.size
    return np.bincount(places[:count] & (width - 1), folded * by_place[:count], width)


def digest(data: np.ndarray) -> int:
    """Of the elements in C order. It is never 0."""
    ordered = np.ascontiguousarray(data, data.dtype.newbyteorder("<")).reshape(-1)
    return xxhash.xxh3_64_intdigest(ordered.view(np.uint8).data) or 1


def project(data: np.ndarray, width: int) -> tuple[Projection, float, float]:
    """The projection, the largest magnitude in it, and the mean of a mask's finite elements."""
    flat = data.astype(np.float64, order="C").reshape(-1)
    low, high = (float(flat.min()), float(flat.max())) if flat.size else (0.0, 0.0)
    odd, mask_level = 0, 0.0
    if data.dtype.kind == "f" and not -9e3 < low <= high < math.inf:
        kinds = np.select([np.isnan(flat), flat == math.inf, flat == -math.inf], [1, 2, 3])
        flat[kinds > 0] = 0
        if (mask := masked(flat)) is not None:
            mask_level = float((flat[mask] / np.count_nonzero(mask)).sum())
            kinds[mask], flat[mask] = 3, 0
        odd = digest(kinds.astype(np.uint8)) if kinds.any() else 0
        low, high = float(flat.min()), float(flat.max())
    peak = max(-low, high)
    flat /= peak or 1.0
    length = math.sqrt(np.einsum("i,i->", flat, flat))  # BLAS's sum would depend on its threads
    buckets = (flat if flat.size <= width else _buckets(flat, width)) / (length or 1.0)
    is_double = data.dtype.itemsize > 4
    stored = buckets.astype("<f8" if is_double else "<f4").tobytes()
    norm = min(length * peak, np.finfo(np.float64).max.item())
    return Projection(flat.size, norm, stored, is_double, odd), peak, mask_level


def _gaps(ours: Projection, theirs: Projection, unit: float) -> np.ndarray:
    width = min(ours.width, theirs.width)
    return ours.numbers(width) * (ours.norm / unit) - theirs.numbers(width) * (theirs.norm / unit)


def error_between(ours: Projection, theirs: Projection) -> float:
    """An estimate of the relative L2 error, with `ours` for reference unless it is all zero."""
    if ours.size != theirs.size or ours.odd != theirs.odd:
        return math.inf
    if not (unit := ours.norm or theirs.norm):
        return 0.0
    at_least = abs(ours.norm - theirs.norm) / unit
    if at_least > 1e100:
        return at_least
    return max(at_least, float(np.linalg.norm(_gaps(ours, theirs, unit))))


def outlier_between(ours: Projection, theirs: Projection, peak: float) -> float:
    """How far a few elements are off, over `peak`. In a large array, L2 hardly shows that."""
    if not peak or not 0 < error_between(ours, theirs) < 1:
        return 0.0
    gaps = np.abs(_gaps(ours, theirs, peak))
    return max(float(gaps.max() - _OUTLIER * np.median(gaps)), 0.0)
