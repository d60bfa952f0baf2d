"""Expansions of the functions that look values up in a sorted table, by binary search."""

from typing import Any

import numpy as np

from jitviz.ir import Array
from jitviz.runtime.bisection import count_leading
from jitviz.transforms.expansions.symbolic import Symbolic, array_of, expands

# Comparing each key with a table this short is faster than searching it.
_SHORT_TABLE = 8


def _picked(array: Array, at: Array) -> Array:
    return at.call("numpy.take", array, at) if isinstance(at, Symbolic) else np.take(array, at)


def _precedes(a: Array, b: Array) -> Array:
    """`a < b` in the order of a sort, which has NaN last."""
    return (a < b) | (np.isnan(b) & ~np.isnan(a)) if "f" in a.dtype.kind + b.dtype.kind else a < b


@expands("searchsorted")
def _searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Array:
    a, v = array_of(a), array_of(v)
    dtype = np.result_type(a.dtype, v.dtype)
    if dtype.kind == "c":
        raise NotImplementedError
    a, v = a.astype(dtype), v.astype(dtype)
    a = a if sorter is None else _picked(a, array_of(sorter))

    def is_passed(entries: Array, keys: Array) -> Array:
        return _precedes(entries, keys) if side == "left" else ~_precedes(keys, entries)

    if len(a) <= _SHORT_TABLE:
        return np.sum(is_passed(a, v[..., None]), -1)
    # One zero broadcasts, and puts no array of the keys' size into the graph.
    return count_leading(len(a), lambda at: is_passed(_picked(a, at), v), np.zeros((), np.int64))


@expands("digitize")
def _digitize(x: Array, bins: Array, right: bool = False) -> Array:
    bins = array_of(bins)
    if not len(bins):
        return np.zeros(np.shape(x), np.int64)
    falling = bins[0] > bins[-1]
    below = np.searchsorted(np.where(falling, bins[::-1], bins), x, "left" if right else "right")
    return np.where(falling, len(bins) - below, below)


@expands("isin")
def _isin(
    element: Array, test_elements: Array, _: bool = False, invert: bool = False, **__: object
) -> Array:
    element, table = array_of(element), np.ravel(array_of(test_elements))
    dtypes = element.dtype, table.dtype
    if len(table) <= _SHORT_TABLE or np.result_type(*dtypes).kind == "c":
        return np.any(element[..., None] == table, -1) != invert
    keys = element
    if {dtype.kind for dtype in dtypes} == {"i", "u"} and np.result_type(*dtypes).kind == "f":
        # No dtype holds both. What does not fit the table's is no match anyway.
        keys = element.astype(table.dtype)
    table = np.sort(table)
    at = np.minimum(np.searchsorted(table, keys), len(table) - 1)
    return (_picked(table, at) == element) != invert


@expands("interp")
def _interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None) -> Array:
    if array_of(fp).dtype.kind == "c":
        raise NotImplementedError
    x, xp, fp = (array_of(item).astype(np.float64) for item in (x, xp, fp))
    result = fp[-1]
    if len(xp) > 1:
        upper = np.clip(np.searchsorted(xp, x, "right"), 1, len(xp) - 1)
        x0, x1, y0, y1 = (_picked(array, at) for array in (xp, fp) for at in (upper - 1, upper))
        slope = (y1 - y0) / (x1 - x0)
        result = slope * (x - x0) + y0
        # Beside an infinity, NumPy tries from the other end, and keeps a point that is hit.
        mended = np.where(y0 == y1, y0, slope * (x - x1) + y1)
        mended = np.where(x == x1, y1, np.where(x == x0, y0, mended))
        result = np.where(np.isnan(x), x, np.where(np.isnan(result), mended, result))
        result = np.where((x == x1) & (result != y1), y1, result)
    result = np.where(x < xp[0], fp[0] if left is None else left, result)
    return np.where(x > xp[-1], fp[-1] if right is None else right, result)


@expands("histogram")
def _histogram(a: Array, bins: Array = 10, range: Any = None, *, weights: Array = None) -> Array:
    a = np.ravel(array_of(a))
    if isinstance(bins, str):
        raise NotImplementedError
    if np.ndim(bins):
        edges = array_of(bins)
    elif range is not None:
        edges = np.histogram_bin_edges(np.empty(0, a.dtype), bins, range)
    else:
        dtype = np.result_type(a.dtype, 0.5)
        low, high = np.min(a).astype(dtype), np.max(a).astype(dtype)
        margin = np.where(low == high, 0.5, 0).astype(dtype)
        edges = np.linspace(low - margin, high + margin, bins + 1)
    # Only the last bin holds its upper edge. What lies outside lands in a spare bin at each end.
    at = np.searchsorted(edges, a, "right") - (a == edges[-1])
    amounts: Any = np.ones((), np.int64) if weights is None else np.ravel(array_of(weights))
    if not isinstance(at, Symbolic):
        at = amounts.call("numpy.copy", at)
    counts = at.call("pure.add.at", np.zeros(len(edges) + 1, amounts.dtype), at, amounts)
    return [counts[1:-1], edges]
