"""Expansions of the ops that arrange elements.

What is left is `reshape`, `transpose`, `broadcast_to`, `concatenate`, `getitem` and `where`.
"""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitviz.ir import Array
from jitviz.transforms.expansions.symbolic import Axes, Symbolic, along, array_of, axes_of, expands
from jitviz.transforms.functional import function_of


@expands("squeeze", "expand_dims", "copy", "ndarray.copy", "positive", "astype")
@expands("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
def _same_elements(a: Array, *_: object, **__: object) -> Array:
    return array_of(a)


@expands("ravel", "ndarray.flatten")
def _ravel(a: Array, order: str = "C") -> Array:
    if order not in "CF" and a.ndim > 1:
        raise NotImplementedError
    return np.transpose(a) if order == "F" else a


@expands("ndarray.reshape")
def _reshape_method(a: Array, *shape: Any, order: str = "C", copy: object = None) -> Array:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order) if order != "C" else a


@expands("reshape")
def _reshape(a: Array, shape: Any, order: str = "C", *, copy: object = None) -> Array:
    if order != "F":
        return NotImplemented
    return np.transpose(np.transpose(a).reshape(np.atleast_1d(shape).tolist()[::-1]))


def _transposed(function: Callable[..., Array], a: Array, *args: Any, **kwargs: Any) -> Array:
    # An array whose every length is its axis's number shows where each axis goes.
    return np.transpose(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)


for _name in ("swapaxes", "moveaxis", "rollaxis", "matrix_transpose", "linalg.matrix_transpose"):
    expands(_name)(partial(_transposed, function_of(f"numpy.{_name}")))


def _joined(arrays: Array, widen: Callable[[Array], Array], axis: int | None) -> Array:
    return np.concatenate([widen(array_of(array)) for array in arrays], axis)


@expands("stack")
def _stack(arrays: Array, axis: int = 0, out: None = None, **_: object) -> Array:
    return _joined(arrays, lambda a: np.expand_dims(a, axis), axis)


@expands("column_stack")
def _column_stack(tup: Array) -> Array:
    return _joined(tup, lambda a: a.reshape((-1, 1)) if a.ndim < 2 else a, 1)


expands("atleast_1d", "atleast_2d", "atleast_3d")(lambda *arrays: list(map(array_of, arrays)))
expands("hstack")(lambda tup, **_: _joined(tup, np.atleast_1d, int(array_of(tup[0]).ndim > 1)))
expands("vstack")(lambda tup, **_: _joined(tup, np.atleast_2d, 0))
expands("dstack")(lambda tup: _joined(tup, np.atleast_3d, 2))
expands("append")(lambda arr, values, axis=None: _joined([arr, values], array_of, axis))


@expands("concatenate")
def _concatenate(arrays: Array, axis: int | None = 0, out: None = None, **_: object) -> Array:
    if axis is None:
        return _joined(arrays, lambda a: a.reshape((-1,)), 0)
    if not isinstance(arrays, Symbolic) and all(isinstance(a, Symbolic) for a in arrays):
        return NotImplemented
    return np.concatenate([array_of(array) for array in arrays], axis)


@expands("split", "array_split")
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> Array:
    parts = np.array_split(np.arange(ary.shape[axis]), indices_or_sections)
    return [along(ary, axis, slice(p[0], p[-1] + 1) if p.size else slice(0)) for p in parts]


expands("hsplit")(lambda ary, sections: _split(ary, sections, min(ary.ndim - 1, 1)))
expands("vsplit")(lambda ary, sections: _split(ary, sections, 0))
# NumPy's own code for `flip` only indexes.
expands("flip")(lambda m, axis=None: unwrap(np.flip)(m, axes_of(axis, m.ndim)))
expands("unstack")(lambda x, axis=0: [along(x, axis, at) for at in range(x.shape[axis])])


@expands("roll")
def _roll(a: Array, shift: ArrayLike, axis: Any = None) -> Array:
    if axis is None:
        a, axis = a.reshape((-1,)), 0
    for distance, at in np.broadcast(shift, axis):
        if cut := -int(distance) % max(a.shape[at], 1):
            parts = [along(a, at, slice(cut, None)), along(a, at, slice(cut))]
            a = np.concatenate(parts, int(at))
    return a


@expands("repeat")
def _repeat(a: Array, repeats: Array, axis: int | None = None) -> Array:
    length = a.size if axis is None else a.shape[axis]
    return np.take(a, np.repeat(np.arange(length), np.asarray(repeats)), axis)


@expands("tile")
def _tile(A: Array, reps: Array) -> Array:
    reps = np.atleast_1d(np.asarray(reps)).tolist()
    lengths = [1] * (len(reps) - A.ndim) + list(A.shape)
    pairs = list(zip([1] * (A.ndim - len(reps)) + reps, lengths, strict=True))
    spread = A.reshape(tuple(n for length in lengths for n in (1, length)))
    return np.broadcast_to(spread, tuple(n for pair in pairs for n in pair))


@expands("pad")
def _pad(array: Array, pad_width: Any, mode: str = "constant", constant_values: Array = 0) -> Array:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise NotImplementedError
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2)).tolist()
    fills = np.broadcast_to(array_of(constant_values).astype(array.dtype), (array.ndim, 2))
    for axis, width in enumerate(widths):
        if any(width) and mode == "constant":
            shapes = [(*array.shape[:axis], n, *array.shape[axis + 1 :]) for n in width]
            before, after = (np.broadcast_to(fills[axis, side], shapes[side]) for side in (0, 1))
            array = np.concatenate([part for part in (before, array, after) if part.size], axis)
        elif any(width):
            array = np.take(array, np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
    return array


@expands("lib.stride_tricks.sliding_window_view")
def _windows(x: Array, window_shape: ArrayLike, axis: Axes = None, **_: object) -> Array:
    for at, width in zip(axes_of(axis, x.ndim), np.atleast_1d(window_shape), strict=True):
        positions = np.arange(x.shape[at] - width + 1)[:, None] + np.arange(width)
        x = np.moveaxis(np.take(x, positions, at), at + 1, -1)
    return x


def _triangle(triangle: Callable[..., Array], m: Array, k: int = 0) -> Array:
    return np.where(triangle(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))


expands("tril")(partial(_triangle, np.tril))
expands("triu")(partial(_triangle, np.triu))
expands("full")(lambda shape, fill_value, *_, **__: np.broadcast_to(array_of(fill_value), shape))


@expands("full_like")
def _full_like(a: Array, fill_value: Array, *_: object, shape: Any = None, **__: object) -> Array:
    return np.broadcast_to(array_of(fill_value), np.shape(a) if shape is None else shape)


@expands("broadcast_arrays")
def _broadcast_arrays(*args: Array, subok: bool = False) -> Array:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return [np.broadcast_to(array_of(array), shape) for array in args]


@expands("meshgrid")
def _meshgrid(*xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Array:
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    lines = [
        array_of(x).reshape(tuple(-1 if at == axis else 1 for at in range(len(xi))))
        for x, axis in zip(xi, axes, strict=True)
    ]
    return lines if sparse else _broadcast_arrays(*lines)


def _index_along(array: Array, indices: Array, axis: int) -> tuple[Any, ...]:
    index: list[Any] = list(np.ix_(*map(np.arange, array.shape)))
    index[axis] = indices
    return tuple(index)


@expands("take_along_axis")
def _take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    return np.take(arr, indices) if axis is None else arr[_index_along(arr, indices, axis)]


@expands("pure.put_along_axis")
def _put_along_axis(arr: Array, indices: Array, values: Array, axis: int | None) -> Array:
    if axis is None:
        arr, axis = arr.reshape((-1,)), 0
    return arr.call("pure.setitem", arr, _index_along(arr, indices, axis), values)


@expands("pure.setflat", "pure.put")
def _set_flat(a: Array, index: Any, values: Array) -> Array:
    if isinstance(index, slice) or index is ...:
        index = np.arange(a.size)[index]
    index, values = array_of(index).reshape((-1,)), array_of(values).reshape((-1,))
    if values.size not in (1, index.size):
        values = np.take(values, np.arange(index.size) % values.size)
    return a.call("pure.setitem", a.reshape((-1,)), index, values)


@expands("pure.putmask")
def _putmask(a: Array, mask: Array, values: Array) -> Array:
    values = array_of(values).astype(a.dtype).reshape((-1,))
    if values.size != 1:
        values = np.take(values, np.arange(a.size).reshape(a.shape) % values.size)
    return np.where(array_of(mask).reshape(a.shape), values, a)


expands("getflat")(lambda a, index: a.reshape((-1,))[index])
expands("pure.subtract.at")(lambda a, index, b: a.call("pure.add.at", a, index, -array_of(b)))


@expands("take")
def _take(
    a: Array, indices: Array, axis: int | None = None, out: None = None, mode: str = "raise"
) -> Array:
    a, indices = array_of(a), array_of(indices)
    if axis is None:
        a, axis = a.reshape((-1,)), 0
    if mode == "wrap":
        indices = indices % a.shape[axis]
    elif mode == "clip":
        indices = np.clip(indices, 0, a.shape[axis] - 1)
    return along(a, axis, indices.astype(np.int64))


@expands("select")
def _select(condlist: Array, choicelist: Array, default: Array = 0) -> Array:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


@expands("choose", "ndarray.choose")
def _choose(a: Array, choices: Array) -> Array:
    return _select([a == at for at in range(len(choices))], list(choices))


@expands("sort")
def _sort(a: Array, axis: int | None = -1, kind: object = None, *, stable: object = None) -> Array:
    return np.take_along_axis(a, np.argsort(a, axis, stable=True), axis)


@expands("diff")
def _diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None
) -> Array:
    edge = tuple(1 if at == axis % a.ndim else length for at, length in enumerate(a.shape))
    parts = [array_of(part) for part in (prepend, a, append) if part is not None]
    if len(parts) > 1 and n:
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@expands("gradient")
def _gradient(f: Array, *spacing: Array, axis: Axes = None) -> Array:
    if any(np.ndim(step) for step in spacing):
        raise NotImplementedError
    f, axes = f.astype(np.float64) if f.dtype.kind in "iu" else f, axes_of(axis, f.ndim)
    steps = spacing if len(spacing) == len(axes) else (spacing or (1.0,)) * len(axes)
    slopes = []
    for at, step in zip(axes, steps, strict=True):
        first = along(f, at, slice(1, 2)) - along(f, at, slice(1))
        inner = along(f, at, slice(2, None)) - along(f, at, slice(-2))
        last = along(f, at, slice(-1, None)) - along(f, at, slice(-2, -1))
        slopes.append(np.concatenate([first / step, inner / (2 * step), last / step], at))
    return slopes
