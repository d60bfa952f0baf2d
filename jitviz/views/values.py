"""An array in brief: statistics, a histogram, and one two-dimensional slice."""

from typing import Any

import numpy as np

from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.views.feed import Data

BINS = 40
HEAT_ROWS, HEAT_COLUMNS = 96, 128
TABLE_ROWS, TABLE_COLUMNS = 8, 4


def as_numbers(value: Any) -> np.ndarray:
    """A NumPy array or PyTorch tensor as a NumPy array of numbers."""
    if getattr(value, "is_meta", False):
        raise UsageError("a tensor on the meta device has no data")
    dialect = dialect_of(value)
    array = np.asarray(dialect.to_numpy(value) if dialect else value)
    if array.dtype.kind not in "biufc":
        raise UsageError(f"values of type {array.dtype} have no statistics")
    return array


def _real(array: np.ndarray) -> np.ndarray:
    return np.abs(array) if array.dtype.kind == "c" else array


@np.errstate(all="ignore")
def statistics(array: np.ndarray) -> Data:
    """Of the finite elements, and of their magnitudes if they are complex."""
    real = _real(array).ravel()
    finite = real[np.isfinite(real)].astype(np.float64, copy=False)
    nan = int(np.isnan(real).sum())
    summary: Data = {
        "shape": array.shape,
        "complex": array.dtype.kind == "c",
        "nan": nan,
        "inf": real.size - finite.size - nan,
        "zeros": int(real.size - np.count_nonzero(real)),
        "histogram": [],
    }
    if not finite.size:
        return summary
    low, high = float(finite.min()), float(finite.max())
    # In units of the largest magnitude nothing overflows, not even a mask of the least float.
    unit = max(-low, high) or 1.0
    finite /= unit
    summary |= {"min": low, "max": high}
    summary |= {"mean": float(finite.mean()) * unit, "std": float(finite.std()) * unit}
    span = high / unit - low / unit or 1.0
    bins = np.minimum(((finite - low / unit) / span * BINS).astype(np.intp), BINS - 1)
    return summary | {"histogram": np.bincount(bins, minlength=BINS).tolist()}


@np.errstate(all="ignore")
def slice_of(array: np.ndarray, index: list[int], row: int, column: int) -> Data:
    """The last two axes at `index`: all as a heat map, and from `row` and `column` as a table."""
    if not array.size:
        return {"rows": 0, "columns": 0, "heat": [], "row": 0, "column": 0, "table": []}
    leading = [*index, *[0] * array.ndim][: max(array.ndim - 2, 0)]
    position = tuple(min(max(at, 0), n - 1) for at, n in zip(leading, array.shape, strict=False))
    plane = np.atleast_2d(array[position])
    # A cell of the map is the mean of a block, so that a single NaN still shows.
    heat = _real(plane).astype(np.float64)
    for axis, most in enumerate((HEAT_ROWS, HEAT_COLUMNS)):
        length = plane.shape[axis]
        starts = np.arange(min(length, most)) * length // min(length, most)
        sizes = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        heat = np.add.reduceat(heat, starts, axis) / sizes
    row = max(min(row, plane.shape[0] - TABLE_ROWS), 0)
    column = max(min(column, plane.shape[1] - TABLE_COLUMNS), 0)
    window = plane[row : row + TABLE_ROWS, column : column + TABLE_COLUMNS]
    digits = ".4g" if plane.dtype.kind in "fc" else ""
    return {
        "rows": plane.shape[0],
        "columns": plane.shape[1],
        "heat": heat.tolist(),
        "row": row,
        "column": column,
        "table": [[format(cell, digits) for cell in cells] for cells in window.tolist()],
    }
