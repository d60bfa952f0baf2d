"""Expansions of the ops that arrange elements.

What is left is `reshape`, `transpose`, `broadcast_to`, `concatenate`, `getitem` and `where`.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from jitviz.runtime.pure.symbolic import Symbolic, along, array_of, axes_of, expands


@expands("squeeze", "expand_dims", "copy", "ndarray.copy", "positive", "astype")
@expands("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
def _same_elements(a: Any, *_: Any, **__: Any) -> Any:
    return array_of(a)


@expands("atleast_1d", "atleast_2d", "atleast_3d")
def _each(*arrays: Any) -> Any:
    return [array_of(array) for array in arrays]


@expands("ravel", "ndarray.flatten")
def _ravel(a: Any, order: str = "C") -> Any:
    if order not in "CF" and a.ndim > 1:
        raise NotImplementedError
    return np.transpose(a) if order == "F" else a


@expands("ndarray.reshape")
def _reshape_method(a: Any, *shape: Any, order: str = "C", copy: Any = None) -> Any:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order) if order != "C" else a


@expands("reshape")
def _reshape(a: Any, shape: Any, order: str = "C", *, copy: Any = None) -> Any:
    if order != "F":
        return NotImplemented
    return np.transpose(np.transpose(a).reshape(np.atleast_1d(shape).tolist()[::-1]))


def _transposing(function: Any) -> Any:
    def expansion(a: Any, *args: Any, **kwargs: Any) -> Any:
        # An array whose every length is its axis's number shows where each axis goes.
        order = function(np.empty(range(a.ndim)), *args, **kwargs).shape
        return np.transpose(a, order)

    return expansion


for _name in ("swapaxes", "moveaxis", "rollaxis", "matrix_transpose"):
    expands(_name)(_transposing(getattr(np, _name)))
expands("linalg.matrix_transpose")(_transposing(np.matrix_transpose))


@expands("stack")
def _stack(arrays: Any, axis: int = 0, out: None = None, **_: Any) -> Any:
    return np.concatenate([np.expand_dims(array_of(array), axis) for array in arrays], axis)


@expands("hstack")
def _hstack(tup: Any, **_: Any) -> Any:
    arrays = [np.atleast_1d(array_of(array)) for array in tup]
    return np.concatenate(arrays, min(arrays[0].ndim - 1, 1))


@expands("vstack")
def _vstack(tup: Any, **_: Any) -> Any:
    return np.concatenate([np.atleast_2d(array_of(array)) for array in tup], 0)


@expands("dstack")
def _dstack(tup: Any) -> Any:
    return np.concatenate([np.atleast_3d(array_of(array)) for array in tup], 2)


@expands("column_stack")
def _column_stack(tup: Any) -> Any:
    arrays = [array_of(array) for array in tup]
    return np.concatenate([a.reshape((-1, 1)) if a.ndim < 2 else a for a in arrays], 1)


@expands("append")
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate([array_of(arr), array_of(values)], axis)


@expands("concatenate")
def _concatenate(arrays: Any, axis: int | None = 0, out: None = None, **_: Any) -> Any:
    if axis is None:
        return np.concatenate([array_of(array).reshape((-1,)) for array in arrays], 0)
    if not isinstance(arrays, Symbolic) and all(isinstance(a, Symbolic) for a in arrays):
        return NotImplemented
    return np.concatenate([array_of(array) for array in arrays], axis)


@expands("split", "array_split")
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    parts = np.array_split(np.arange(ary.shape[axis]), indices_or_sections)
    return [along(ary, axis, slice(p[0], p[-1] + 1) if p.size else slice(0)) for p in parts]


expands("hsplit")(lambda ary, sections: _split(ary, sections, min(ary.ndim - 1, 1)))
expands("vsplit")(lambda ary, sections: _split(ary, sections, 0))
expands("unstack")(lambda x, axis=0: [along(x, axis, at) for at in range(x.shape[axis])])


@expands("flip")
def _flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if at in axes else None) for at in range(m.ndim))]


@expands("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        a, axis = a.reshape((-1,)), 0
    for distance, at in np.broadcast(shift, axis):
        if cut := -int(distance) % max(a.shape[at], 1):
            parts = [along(a, at, slice(cut, None)), along(a, at, slice(cut))]
            a = np.concatenate(parts, int(at))
    return a


@expands("repeat")
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    length = a.size if axis is None else a.shape[axis]
    return np.take(a, np.repeat(np.arange(length), np.asarray(repeats)), axis)


@expands("tile")
def _tile(A: Any, reps: Any) -> Any:
    reps = np.atleast_1d(np.asarray(reps)).tolist()
    lengths = [1] * (len(reps) - A.ndim) + list(A.shape)
    pairs = list(zip([1] * (A.ndim - len(reps)) + reps, lengths, strict=True))
    spread = A.reshape(tuple(n for length in lengths for n in (1, length)))
    return np.broadcast_to(spread, tuple(n for pair in pairs for n in pair))


@expands("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise NotImplementedError
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2)).tolist()
    fills = np.broadcast_to(array_of(constant_values).astype(array.dtype), (array.ndim, 2))
    for axis, width in enumerate(widths):
        if any(width) and mode == "constant":
            before, after = (
                np.broadcast_to(
                    fills[axis, side], (*array.shape[:axis], n, *array.shape[axis + 1 :])
                )
                for side, n in enumerate(width)
            )
            array = np.concatenate([part for part in (before, array, after) if part.size], axis)
        elif any(width):
            array = np.take(array, np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
    return array


@expands("lib.stride_tricks.sliding_window_view")
def _windows(x: Any, window_shape: Any, axis: Any = None, **_: Any) -> Any:
    for at, width in zip(axes_of(axis, x.ndim), np.atleast_1d(window_shape), strict=True):
        positions = np.arange(x.shape[at] - width + 1)[:, None] + np.arange(width)
        x = np.moveaxis(np.take(x, positions, at), at + 1, -1)
    return x


def _triangle(triangle: Any, m: Any, k: int) -> Any:
    return np.where(triangle(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))


expands("tril")(lambda m, k=0: _triangle(np.tril, m, k))
expands("triu")(lambda m, k=0: _triangle(np.triu, m, k))


@expands("full")
def _full(shape: Any, fill_value: Any, *_: Any, **__: Any) -> Any:
    return np.broadcast_to(array_of(fill_value), shape)


@expands("full_like")
def _full_like(a: Any, fill_value: Any, *_: Any, shape: Any = None, **__: Any) -> Any:
    return _full(np.shape(a) if shape is None else shape, fill_value)


@expands("broadcast_arrays")
def _broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return [np.broadcast_to(array_of(array), shape) for array in args]


@expands("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    lines = [
        array_of(x).reshape(tuple(-1 if at == axis else 1 for at in range(len(xi))))
        for x, axis in zip(xi, axes, strict=True)
    ]
    return lines if sparse else _broadcast_arrays(*lines)


def _index_along(array: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    index: list[Any] = list(np.ix_(*map(np.arange, array.shape)))
    index[axis] = indices
    return tuple(index)


@expands("take_along_axis")
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    return np.take(arr, indices) if axis is None else arr[_index_along(arr, indices, axis)]


@expands("pure.put_along_axis")
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> Any:
    if axis is None:
        arr, axis = arr.reshape((-1,)), 0
    return arr.call("pure.setitem", arr, _index_along(arr, indices, axis), values)


@expands("pure.setflat", "pure.put")
def _set_flat(a: Any, index: Any, values: Any) -> Any:
    if isinstance(index, slice) or index is ...:
        index = np.arange(a.size)[index]
    index, values = array_of(index).reshape((-1,)), array_of(values).reshape((-1,))
    if values.size not in (1, index.size):
        values = np.take(values, np.arange(index.size) % values.size)
    return a.call("pure.setitem", a.reshape((-1,)), index, values)


@expands("pure.putmask")
def _putmask(a: Any, mask: Any, values: Any) -> Any:
    values = array_of(values).astype(a.dtype).reshape((-1,))
    if values.size != 1:
        values = np.take(values, np.arange(a.size).reshape(a.shape) % values.size)
    return np.where(array_of(mask).reshape(a.shape), values, a)


expands("getflat")(lambda a, index: a.reshape((-1,))[index])
expands("pure.subtract.at")(lambda a, index, b: a.call("pure.add.at", a, index, -array_of(b)))


@expands("take")
def _take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Any:
    a, indices = array_of(a), array_of(indices)
    if axis is None:
        a, axis = a.reshape((-1,)), 0
    if mode == "wrap":
        indices = indices % a.shape[axis]
    elif mode == "clip":
        indices = np.clip(indices, 0, a.shape[axis] - 1)
    return along(a, axis, indices.astype(np.int64))


@expands("select")
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


@expands("choose", "ndarray.choose")
def _choose(a: Any, choices: Any) -> Any:
    return _select([a == at for at in range(len(choices))], list(choices))


@expands("sort")
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if axis is None:
        a, axis = a.reshape((-1,)), 0
    return np.take_along_axis(a, np.argsort(a, axis, stable=True), axis)


@expands("diff")
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    edge = tuple(1 if at == axis % a.ndim else length for at, length in enumerate(a.shape))
    parts = [array_of(part) for part in (prepend, a, append) if part is not None]
    if len(parts) > 1 and n:
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(-1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@expands("gradient")
def _gradient(f: Any, *spacing: Any, axis: Any = None) -> Any:
    if any(np.ndim(step) for step in spacing):
        raise NotImplementedError
    f, axes = f.astype(np.float64) if f.dtype.kind in "iu" else f, axes_of(axis, f.ndim)
    steps = spacing if len(spacing) == len(axes) else (spacing or (1.0,)) * len(axes)
    slopes = []
    for at, step in zip(axes, steps, strict=True):
        cuts = [slice(1), slice(1, 2), slice(-2), slice(2, None), slice(-2, -1), slice(-1, None)]
        rises = [along(f, at, b) - along(f, at, a) for a, b in list(pairwise(cuts))[::2]]
        slopes.append(np.concatenate([rises[0] / step, rises[1] / (2 * step), rises[2] / step], at))
    return slopes
