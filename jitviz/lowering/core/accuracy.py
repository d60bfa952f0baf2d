"""How far an array is from the source's, and what fp16 does to one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitviz.errors import UsageError
from jitviz.lite.values import elements, joined

HALF_MAX = float(np.finfo(np.float16).max)
# Attention masks say "minus infinity" with -1e9, the lowest float, or -inf itself.
_MASK_IN_SOURCE, _MASK_WHEN_LOWERED = -1e8, -HALF_MAX / 2
_SURELY_A_MASK = 1e29
_SAME_MASK = 1e-6  # relative, since a mask is often added to a score
_EXTREME = 1e38
# The lowest numbers of bfloat16 and float32, and that of float64.
_LOWEST_SINGLES, _LOWEST_DOUBLE = (-3.41e38, -3.38e38), -1.79e308


class Distance(NamedTuple):
    error: float
    nonfinite: bool  # whether there is NaN or infinity where the source has none


def distance(lowered: np.ndarray, source: np.ndarray, *, is_result: bool = False) -> Distance:
    """The relative L2 error, which is absolute where the source is all zeros.

    Elements on which both say the same thing, a NaN, an infinity or the lowest float, are left out.
    What looks like a mask is measured apart, since it would drown the rest. It may overflow fp16,
    but not in a result: it is only a guess that it is a mask.
    """
    lowered, source = elements(lowered), elements(source)
    if lowered.size != source.size:
        return Distance(math.inf, False)
    if source.dtype.kind in "OU":  # of text, the share that differs
        return Distance(
            np.count_nonzero(lowered.ravel() != source.ravel()) / (source.size or 1), False
        )
    found, wanted = (np.asarray(array, np.float64).ravel() for array in (lowered, source))
    with np.errstate(all="ignore"):
        if np.isfinite(found.sum() + wanted.sum()) and wanted.min(initial=0) > _MASK_IN_SOURCE:
            return Distance(_relative_error(found, wanted), False)
        is_mask = _masked(wanted)
        may_differ = (_LOWEST_SINGLES[0] < wanted) & (wanted < _LOWEST_SINGLES[1])
        may_differ |= wanted <= _LOWEST_DOUBLE
        if not is_result:
            has_overflowed = np.isinf(found) | (found > _MASK_IN_SOURCE)
            may_differ |= is_mask & has_overflowed | (wanted <= -_SURELY_A_MASK)
        agree = may_differ & (found <= _MASK_WHEN_LOWERED)
        agree |= (found == wanted) & (is_mask | np.isinf(wanted))
        agree |= np.isnan(wanted) & np.isnan(found)
        found, wanted, is_mask = found[~agree], wanted[~agree], is_mask[~agree]
        if not (np.isfinite(found).all() and np.isfinite(wanted).all()):
            return Distance(math.inf, not np.isfinite(found).all())
        errors = [_relative_error(found[part], wanted[part]) for part in (is_mask, ~is_mask)]
    return Distance(max(errors), False)


def _relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    error = float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1.0))
    return math.inf if math.isnan(error) else error


def _masked(wanted: np.ndarray) -> np.ndarray:
    """A mask is one number many times over, or a round one. Other numbers that low are results."""
    is_low = wanted <= _MASK_IN_SOURCE
    sizes = np.sort(-wanted[is_low & (wanted > -_SURELY_A_MASK)])
    is_apart = np.diff(sizes, prepend=0, append=np.inf) > _SAME_MASK * np.append(sizes, 0)
    lone = sizes[is_apart[:-1] & is_apart[1:]]
    digits = lone / 10 ** np.floor(np.log10(lone))
    is_round = np.abs(digits - np.rint(digits)) <= _SAME_MASK * digits
    return is_low if is_round.all() else wanted <= -_SURELY_A_MASK


def over_rounds(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """A value inside a body as it is measured: with those of all its rounds together."""
    if len(arrays) == 1:
        return arrays[0]
    return joined(arrays) if arrays and all(type(item) is np.ndarray for item in arrays) else None


def check_tolerance(tolerance: float) -> None:
    if not tolerance >= 0:
        raise UsageError(f"the tolerance is a relative error, such as 1e-2, not {tolerance!r}")


def to_half(array: np.ndarray, *, constant: bool = False) -> np.ndarray:
    """Round and overflow. A constant that was fp32's own extreme becomes fp16's."""
    with np.errstate(over="ignore", invalid="ignore"):
        half = np.asarray(array).astype(np.float16)
        if constant and np.isinf(half).any():
            extreme = np.isfinite(array) & (np.abs(array) >= _EXTREME)
            half = np.where(extreme, np.copysign(HALF_MAX, array), half).astype(np.float16)
    return half
