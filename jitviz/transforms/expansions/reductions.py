"""Expansions of reductions into `sum`, `mean`, `max`, `min`, `prod` and `cumsum`."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.expansions.symbolic import (
    Axes,
    Expansion,
    along,
    array_of,
    as_float,
    axes_of,
    expands,
)


def _squared(a: Array) -> Array:
    return np.real(a * np.conjugate(a)) if a.dtype.kind == "c" else np.power(a, 2)


def _with_options(
    name: str,
    a: Array,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    """The reduction by the ufunc `name`, which is basic without `initial` and `where`."""
    if initial is None and where is True:
        return NotImplemented
    combine = getattr(np, name)
    if where is not True:
        neutral = initial if combine.identity is None else a.dtype.type(combine.identity)
        a = np.where(where, a, neutral)
    options = {} if dtype is None else {"dtype": dtype}
    result = _REDUCERS[name](a, axis, keepdims=keepdims, **options)
    return result if initial is None else combine(result, initial)


def _extreme(name: str, a: Array, axis: Axes = None, *args: Any, **options: Any) -> Array:
    return _with_options(name, a, axis, None, *args, **options)  # these take no dtype


def _reduce(reduce: Expansion, a: Array, axis: Axes = 0, dtype: Any = None, **rest: Any) -> Array:
    return reduce(a if dtype is None else a.astype(dtype), axis, **rest)


def _scan(combine: np.ufunc, a: Array, axis: Any = 0, dtype: Any = None, out: None = None) -> Array:
    """Each round combines with what lies twice as far back."""
    if axis is None:
        a, axis = a.reshape((-1,)), 0
    if dtype is not None or (combine is np.multiply and a.dtype.kind in "biu"):
        a = a.astype(dtype or (np.uint64 if a.dtype.kind == "u" else np.int64))
    distance = 1
    while distance < a.shape[axis]:
        combined = combine(along(a, axis, slice(distance, None)), along(a, axis, slice(-distance)))
        a = np.concatenate([along(a, axis, slice(distance)), combined], axis)
        distance *= 2
    return a


def _outer(combine: np.ufunc, a: Array, b: Array) -> Array:
    a, b = array_of(a), array_of(b)
    return combine(a.reshape(a.shape + (1,) * b.ndim), b)


@expands("scipy.special.logsumexp")
def _log_sum_exp(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    a = as_float(a)
    largest = _finite_max(a, axis)
    return np.log(np.sum(np.exp(a - largest), axis, keepdims=True)) + largest


def _finite_max(a: Array, axis: Axes) -> Array:
    largest = np.max(a, axis, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0)


expands("sum")(partial(_with_options, "add"))
expands("prod")(partial(_with_options, "multiply"))
expands("max")(partial(_extreme, "maximum"))
expands("min")(partial(_extreme, "minimum"))
expands("count_nonzero")(lambda a, axis=None, *, keepdims=False: np.sum(a.astype(bool), axis))
expands("any")(lambda a, axis=None, out=None, keepdims=False: np.sum(a.astype(bool), axis) > 0)
expands("all")(lambda a, axis=None, out=None, keepdims=False: np.sum(np.logical_not(a), axis) == 0)
expands("amax")(np.max)
expands("amin")(np.min)
expands("cumprod")(lambda a, axis=None, dtype=None, out=None: _scan(np.multiply, a, axis, dtype))
expands("add.accumulate")(lambda a, axis=0, dtype=None: np.cumsum(a, axis, dtype))
_REDUCERS: dict[str, Expansion] = {
    **{"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min},
    **{"logical_and": np.all, "logical_or": np.any, "logaddexp": _log_sum_exp},
}
for _name, _reducer in _REDUCERS.items():
    expands(f"{_name}.reduce")(partial(_reduce, _reducer))
for _name in ("multiply", "maximum", "minimum", "logaddexp", "logical_and", "logical_or"):
    expands(f"{_name}.accumulate")(partial(_scan, getattr(np, _name)))
for _name, _ufunc in vars(np).items():
    if isinstance(_ufunc, np.ufunc) and (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        expands(f"{_name}.outer")(partial(_outer, _ufunc))


@expands("mean")
def _mean(
    a: Array, axis: Axes = None, dtype: Any = None, *_: object, where: Array = True, **__: object
) -> Array:
    if where is True:
        return NotImplemented
    count = np.sum(np.broadcast_to(where, a.shape), axis)
    return np.sum(as_float(a), axis, dtype, where=where) / count


@expands("var")
def _var(
    a: Array,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    mean: Array = None,
    correction: float = 0,
) -> Array:
    a = as_float(a) if dtype is None else a.astype(dtype)
    squares = _squared(a - (np.mean(a, axis, keepdims=True) if mean is None else mean))
    if not ddof and not correction:
        return np.mean(squares, axis, keepdims=keepdims)
    count = prod(a.shape[at] for at in axes_of(axis, a.ndim))
    return np.sum(squares, axis, keepdims=keepdims) / max(count - ddof - correction, 0)


@expands("average")
def _average(
    a: Array, axis: Axes = None, weights: Array = None, *, keepdims: bool = False
) -> Array:
    if weights is None:
        return np.mean(a, axis)
    weights = array_of(weights)
    if weights.shape != a.shape:
        (at,) = axes_of(axis, a.ndim)
        weights = weights.reshape((-1,) + (1,) * (a.ndim - 1 - at))
    return np.sum(as_float(a) * weights, axis) / np.sum(np.broadcast_to(weights, a.shape), axis)


def _skip_nan(
    reduce: Expansion, fill: float, a: Array, axis: Axes = None, *, keepdims: bool = False
) -> Array:
    if a.dtype.kind != "f":
        return reduce(a, axis)
    result = reduce(np.where(np.isnan(a), fill, a), axis)
    return np.where(np.all(np.isnan(a), axis), np.nan, result) if np.isinf(fill) else result


expands("nansum")(partial(_skip_nan, np.sum, 0))
expands("nanprod")(partial(_skip_nan, np.prod, 1))
expands("nanmax")(partial(_skip_nan, np.max, -np.inf))
expands("nanmin")(partial(_skip_nan, np.min, np.inf))
expands("nanmean")(lambda a, axis=None, *, keepdims=False: _mean(a, axis, where=~np.isnan(a)))


@expands("nanvar")
def _nanvar(a: Array, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    present = ~np.isnan(a)
    deviations = np.where(present, a - np.nanmean(a, axis, keepdims=True), 0)
    count = np.sum(present, axis) - ddof
    return np.where(count > 0, np.sum(_squared(deviations), axis) / count, np.nan)


def _ordered(a: Array, axis: int | None) -> Array:
    """Sorted along `axis`, which comes first."""
    if isinstance(axis, tuple):
        raise NotImplementedError
    return np.moveaxis(np.sort(as_float(a), axis), axis or 0, 0)


@expands("quantile")
def _quantile(a: Array, q: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    ordered = _ordered(a, axis)
    place = np.asarray(q, float) * (len(ordered) - 1)
    below = np.take(ordered, np.floor(place).astype(int), 0)
    above = np.take(ordered, np.ceil(place).astype(int), 0)
    share = np.reshape(place % 1, np.shape(place) + (1,) * (ordered.ndim - 1))
    return np.where(np.any(np.isnan(ordered), 0), np.nan, below + (above - below) * share)


@expands("median")
def _median(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    ordered = _ordered(a, axis)
    middle = np.mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], 0)
    return np.where(np.isnan(ordered[-1]), np.nan, middle)


@expands("trace")
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@expands("linalg.vector_norm")
def _vector_norm(x: Array, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = as_float(x)
    if ord == 2:
        return np.sqrt(np.sum(_squared(x), axis, keepdims=keepdims))
    if ord == 0:
        return np.count_nonzero(x, axis)
    if np.isinf(ord):
        return (np.max if ord > 0 else np.min)(np.abs(x), axis)
    return np.sum(np.abs(x), axis) if ord == 1 else np.sum(np.abs(x) ** ord, axis) ** (1 / ord)


@expands("linalg.norm")
def _norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    x = as_float(x)
    axes = axes_of(axis, x.ndim)
    if ord in (None, "fro") or len(axes) == 1:
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    x = np.moveaxis(x, axes, (-2, -1))
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    summed = -2 if abs(ord) == 1 else -1
    sizes = np.linalg.svdvals(x) if abs(ord) == 2 else np.sum(np.abs(x), summed)
    return (np.max if ord > 0 else np.min)(sizes, -1)


@expands("trapezoid")
def _trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    y = array_of(y)
    if x is not None:
        x = array_of(x)
        if x.ndim == 1:
            x = x.reshape((-1,) + (1,) * (y.ndim - 1 - axis % y.ndim))
        dx = np.diff(x, axis=axis % y.ndim - y.ndim)
    return np.sum(dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2, axis)


@expands("scipy.special.log_softmax")
def _log_softmax(x: Array, axis: Axes = None) -> Array:
    shifted = as_float(x) - _finite_max(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@expands("scipy.special.softmax")
def _softmax(x: Array, axis: Axes = None) -> Array:
    weights = np.exp(as_float(x) - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


# Short forms of the functions above, and of the basic ones.
expands("std")(lambda *args, **options: np.sqrt(_var(*args, **options)))
expands("ptp")(lambda a, axis=None, out=None, keepdims=False: np.max(a, axis) - np.min(a, axis))
expands("nanstd")(lambda *args, **options: np.sqrt(_nanvar(*args, **options)))
expands("cumulative_sum")(lambda x, *, axis=None, dtype=None: np.cumsum(x, axis, dtype))
expands("cumulative_prod")(lambda x, *, axis=None, dtype=None: np.cumprod(x, axis, dtype))
expands("percentile")(lambda a, q, *args, **rest: _quantile(a, np.asarray(q) / 100, *args, **rest))
expands("linalg.trace")(lambda x, *, offset=0: _trace(x, offset, -2, -1))
expands("linalg.matrix_norm")(lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1)))
