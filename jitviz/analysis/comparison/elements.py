"""How far apart two arrays of one shape are."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_CHUNK = 1 << 15  # elements that stay in the cache between a subtraction and its norm
# The sums of squares that each dtype gives without underflow or overflow.
_SAFE_SQUARES = {"float32": (1e-25, 1e30), "float64": (1e-250, 1e250)}
_MASK_CEILING = -9e3  # old BERT masks with -10000, and scores are added to that
_MASK_GAP = 50  # a mask is at least this many times larger than all that it leaves
_TYPE_LIMITS = (65504.0, 2.0**15, 2.0**31, 2.0**32)
_BARE_MASKS = (*_TYPE_LIMITS, 9984.0, 998244352.0)  # with 1e4 and 1e9 in bfloat16
_HUGE = 1e30


class Gap(NamedTuple):
    """Root mean squares: of the difference, and of each array."""

    difference: float
    size: float
    other_size: float

    @property
    def error(self) -> float:
        """Relative L2, with the first array for reference unless it is all zero."""
        if not self.difference or math.isinf(self.difference):
            return self.difference
        return self.difference / (self.size or self.other_size)


@lru_cache(maxsize=512)
def sample_positions(size: int, count: int) -> np.ndarray:
    """The same flat indices for every array of this size."""
    if size <= count:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).integers(size, size=count))


def masked(data: np.ndarray) -> np.ndarray | None:
    """Where the array holds a stand-in for minus infinity, such as -1e9 or `finfo.min`."""
    if data.dtype.kind != "f" or not (low := data <= _MASK_CEILING).any() or low.all():
        return None
    level = -float(data[low].max())
    if level < _HUGE and not _usual_level(np.array([level]))[0]:
        return None
    return low if float(np.abs(data[~low]).max()) * _MASK_GAP < level else None


def _usual_level(depths: np.ndarray) -> np.ndarray:
    """The power of ten or limit of a type that each is near, or 0."""
    levels = (10.0 ** np.round(np.log10(depths)), *_TYPE_LIMITS)
    return np.select([abs(depths / level - 1) < 0.01 for level in levels], levels)


def _may_be_data(depths: np.ndarray, other_depths: np.ndarray) -> np.ndarray:
    """Of elements that pass for a mask, those that differ by more than the choice of a mask."""
    both = np.stack([depths, other_depths]).clip(max=_HUGE)
    levels, leading = _usual_level(both), both / 10.0 ** np.floor(np.log10(both))
    is_bare = (abs(leading - leading.round()) < 1e-6) | np.isin(both, _BARE_MASKS)
    return ~(is_bare.any(axis=0) | (levels.all(axis=0) & (levels[0] != levels[1])))


def gap_between(data: np.ndarray, other: np.ndarray) -> Gap:
    """Masks, NaN and infinity count for nothing where both have them, and else as infinite."""
    if not data.size:
        return Gap(0.0, 0.0, 0.0)
    squares = _sums_of_squares(data, other)
    least, most = _SAFE_SQUARES[_working_dtype(data, other)]
    is_safe = squares[1] and all(not item or least < item < most for item in squares)
    if is_safe and (squares[1] < _MASK_CEILING**2 or float(data.min()) > _MASK_CEILING):
        return _gap(squares, data.size)
    return _careful_gap(data, other)


def _working_dtype(*arrays: np.ndarray) -> str:
    is_single = all(item.dtype.kind == "f" and item.itemsize <= 4 for item in arrays)
    return "float32" if is_single else "float64"


def _gap(squares: tuple[float, float, float], count: int, unit: float = 1.0) -> Gap:
    return Gap(*(math.sqrt(item / count) * unit for item in squares))


def _sums_of_squares(data: np.ndarray, other: np.ndarray) -> tuple[float, float, float]:
    dtype = _working_dtype(data, other)
    if data.size <= _CHUNK:
        ours, theirs = (item.astype(dtype, copy=False).ravel() for item in (data, other))
        difference = np.subtract(ours, theirs)
        return float(difference.dot(difference)), float(ours.dot(ours)), float(theirs.dot(theirs))
    chunks = np.nditer(
        [data, other],
        ["external_loop", "buffered"],
        op_dtypes=[dtype, dtype],
        casting="unsafe",
        buffersize=_CHUNK,
    )
    apart = own = others = 0.0
    for ours, theirs in chunks:
        difference = np.subtract(ours, theirs)
        square, size = float(difference.dot(difference)), float(ours.dot(ours))
        apart += square
        own += size
        others += float(theirs.dot(theirs)) if square else size
    return apart, own, others


def _careful_gap(data: np.ndarray, other: np.ndarray) -> Gap:
    ours, theirs = data.astype(np.float64).ravel(), other.astype(np.float64).ravel()
    mask, other_mask = masked(ours), masked(theirs)
    if mask is None or other_mask is None or not np.array_equal(mask, other_mask):
        return _scaled_gap(ours, theirs)
    low, other_low = ours[mask], theirs[mask]
    ours[mask] = theirs[mask] = 0
    rest, counts = _scaled_gap(ours, theirs), low != other_low
    counts[counts] = _may_be_data(-low[counts], -other_low[counts])
    if not counts.any() or math.isinf(rest.difference):
        return rest
    # They are held against their own size, which would hide the errors of all the rest.
    deep = _scaled_gap(low[counts], other_low[counts])
    if deep.error <= rest.error:
        return rest
    return rest._replace(difference=deep.error * rest.size) if rest.size else deep


def _scaled_gap(ours: np.ndarray, theirs: np.ndarray) -> Gap:
    odd = ~(np.isfinite(ours) & np.isfinite(theirs))
    if not np.array_equal(ours[odd], theirs[odd], equal_nan=True):
        return Gap(math.inf, math.inf, math.inf)
    ours[odd] = theirs[odd] = 0
    unit = float(max(np.abs(ours).max(), np.abs(theirs).max())) or 1.0
    return _gap(_sums_of_squares(ours / unit, theirs / unit), ours.size, unit)


def is_large_copy(data: np.ndarray, other: np.ndarray) -> bool:
    """A quick way out for weights, which are most of the elements and mostly equal."""
    if data.size <= _CHUNK or data.dtype != other.dtype or data.flat[-1] != other.flat[-1]:
        return False
    if data.__array_interface__ == other.__array_interface__:
        return True
    chunks = np.nditer([data, other], ["external_loop", "buffered"], buffersize=4 * _CHUNK)
    return all((ours == theirs).all() for ours, theirs in chunks)
