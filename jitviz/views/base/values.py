"""An array in brief: statistics, a histogram, and one two-dimensional slice."""

import numpy as np

from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.ir import Array
from jitviz.views.feed import Data

BINS = 40
HEAT_ROWS, HEAT_COLUMNS = 96, 128
TABLE_ROWS, TABLE_COLUMNS = 8, 4
FEWEST_DIGITS, MOST_DIGITS = 4, 17


def as_numbers(value: Array) -> np.ndarray:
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
def slice_of(
    array: np.ndarray, index: list[int], row: int, column: int, axes: list[int] | None = None
) -> Data:
    """The plane of two `axes`, by default the last, with every other axis at its `index`.

    All of it comes as a heat map, and one page, from `row` and `column`, as a table.
    """
    if not array.size:
        return {"rows": 0, "columns": 0, "heat": [], "row": 0, "column": 0, "table": []}
    plane = _plane(array, index, axes)
    # A cell of the map is the mean of a block, so that a single NaN still shows.
    heat = _real(plane).astype(np.float64)
    for axis, most in enumerate((HEAT_ROWS, HEAT_COLUMNS)):
        length = plane.shape[axis]
        starts = np.arange(min(length, most)) * length // min(length, most)
        sizes = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        heat = np.add.reduceat(heat, starts, axis) / sizes
    width = TABLE_COLUMNS if len(plane) > 1 else TABLE_ROWS * TABLE_COLUMNS  # one row is wrapped
    row = max(min(row, plane.shape[0] - TABLE_ROWS), 0)
    column = max(min(column, plane.shape[1] - width), 0)
    return {
        "rows": plane.shape[0],
        "columns": plane.shape[1],
        "heat": heat.tolist(),
        "row": row,
        "column": column,
        "table": _texts(plane[row : row + TABLE_ROWS, column : column + width]),
    }


def _plane(array: np.ndarray, index: list[int], axes: list[int] | None) -> np.ndarray:
    if array.ndim < 2:
        return np.atleast_2d(array)
    axes = axes or [array.ndim - 2, array.ndim - 1]
    if len(axes) != 2 or len(set(axes).intersection(range(array.ndim))) != 2:
        raise UsageError(f"a slice needs two of the array's {array.ndim} axes, not {axes}")
    places = enumerate(zip([*index, *[0] * array.ndim], array.shape, strict=False))
    position = [min(max(at, 0), length - 1) for axis, (at, length) in places if axis not in axes]
    return np.moveaxis(array, axes, (-2, -1))[tuple(position)]


def _texts(page: np.ndarray) -> list[list[str]]:
    """With as many digits as it takes for cells that differ to read differently."""
    if page.dtype.kind not in "fc":
        return [list(map(str, cells)) for cells in page.tolist()]
    numbers = page.ravel().tolist()
    distinct = len(set(map(repr, numbers)))
    for digits in range(FEWEST_DIGITS, MOST_DIGITS + 1):
        if len({format(number, f".{digits}g") for number in numbers}) == distinct:
            break
    return [[format(cell, f".{digits}g") for cell in cells] for cells in page.tolist()]
