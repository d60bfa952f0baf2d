"""Expansions of reductions into `sum`, `mean`, `max`, `min`, `prod` and `cumsum`."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from jitviz.runtime.pure.symbolic import along, array_of, axes_of, expands


def _as_float(a: Any) -> Any:
    a = array_of(a)
    return a if a.dtype.kind in "fc" else a.astype(np.float64)


def _squared(a: Any) -> Any:
    return np.real(a * np.conjugate(a)) if a.dtype.kind == "c" else np.power(a, 2)


def _accumulating(reduce: Any, combine: Any) -> Any:
    def expansion(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if initial is None and where is True:
            return NotImplemented
        if where is not True:
            a = np.where(where, a, a.dtype.type(combine.identity))
        result = reduce(a, axis, dtype, keepdims=keepdims)
        return result if initial is None else combine(result, initial)

    return expansion


def _extreme(reduce: Any, combine: Any) -> Any:
    def expansion(
        a: Any,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if initial is None:
            return NotImplemented
        a = a if where is True else np.where(where, a, initial)
        return combine(reduce(a, axis, keepdims=keepdims), initial)

    return expansion


def _ufunc_reduce(reduce: Any) -> Any:
    def expansion(a: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        return reduce(a if dtype is None else a.astype(dtype), axis, **options)

    return expansion


def _scan(combine: Any, a: Any, axis: Any = 0, dtype: Any = None, out: None = None) -> Any:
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


def _outer(combine: Any, a: Any, b: Any) -> Any:
    a, b = array_of(a), array_of(b)
    return combine(a.reshape(a.shape + (1,) * b.ndim), b)


expands("sum")(_accumulating(np.sum, np.add))
expands("prod")(_accumulating(np.prod, np.multiply))
expands("max")(_extreme(np.max, np.maximum))
expands("min")(_extreme(np.min, np.minimum))
expands("amax")(np.max)
expands("amin")(np.min)
expands("cumprod")(
    lambda a, axis=None, *rest, **options: _scan(np.multiply, a, axis, *rest, **options)
)
expands("add.accumulate")(lambda a, axis=0, dtype=None: np.cumsum(a, axis, dtype))
for _name, _reduce in {
    **{"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min},
    **{"logical_and": np.all, "logical_or": np.any},
}.items():
    expands(f"{_name}.reduce")(_ufunc_reduce(_reduce))
for _name in ("multiply", "maximum", "minimum", "logaddexp", "logical_and", "logical_or"):
    expands(f"{_name}.accumulate")(partial(_scan, getattr(np, _name)))
for _name, _ufunc in vars(np).items():
    if isinstance(_ufunc, np.ufunc) and (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        expands(f"{_name}.outer")(partial(_outer, _ufunc))


@expands("logaddexp.reduce")
def _log_sum_exp(a: Any, axis: Any = 0, dtype: None = None, keepdims: bool = False) -> Any:
    a = _as_float(a)
    largest = _finite_max(a, axis)
    return np.log(np.sum(np.exp(a - largest), axis, keepdims=True)) + largest


def _finite_max(a: Any, axis: Any) -> Any:
    largest = np.max(a, axis, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0)


@expands("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a.astype(bool), axis)


@expands("any")
def _any(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Any:
    return _count_nonzero(a, axis) > 0


@expands("all")
def _all(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Any:
    return _count_nonzero(np.logical_not(a), axis) == 0


@expands("mean")
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    if where is True:
        return NotImplemented
    count = np.sum(np.broadcast_to(where, a.shape), axis)
    return np.sum(_as_float(a), axis, dtype, where=where) / count


@expands("var")
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    mean: Any = None,
    correction: float = 0,
) -> Any:
    a = _as_float(a) if dtype is None else a.astype(dtype)
    squares = _squared(a - (np.mean(a, axis, keepdims=True) if mean is None else mean))
    if not ddof and not correction:
        return np.mean(squares, axis, keepdims=keepdims)
    count = prod(a.shape[at] for at in axes_of(axis, a.ndim))
    return np.sum(squares, axis, keepdims=keepdims) / max(count - ddof - correction, 0)


expands("std")(lambda *args, **options: np.sqrt(_var(*args, **options)))
expands("ptp")(lambda a, axis=None, out=None, keepdims=False: np.max(a, axis) - np.min(a, axis))


@expands("average")
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis)
    weights = array_of(weights)
    if weights.shape != a.shape:
        (at,) = axes_of(axis, a.ndim)
        weights = weights.reshape((-1,) + (1,) * (a.ndim - 1 - at))
    return np.sum(_as_float(a) * weights, axis) / np.sum(np.broadcast_to(weights, a.shape), axis)


def _ignoring_nan(reduce: Any, fill: float, gives_nan: bool = False) -> Any:
    def expansion(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind != "f":
            return reduce(a, axis)
        result = reduce(np.where(np.isnan(a), fill, a), axis)
        return np.where(np.all(np.isnan(a), axis), np.nan, result) if gives_nan else result

    return expansion


expands("nansum")(_ignoring_nan(np.sum, 0))
expands("nanprod")(_ignoring_nan(np.prod, 1))
expands("nanmax")(_ignoring_nan(np.max, -np.inf, gives_nan=True))
expands("nanmin")(_ignoring_nan(np.min, np.inf, gives_nan=True))
expands("nanmean")(lambda a, axis=None, *, keepdims=False: _mean(a, axis, where=~np.isnan(a)))


@expands("nanvar")
def _nanvar(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    present = ~np.isnan(a)
    deviations = np.where(
        present, a - np.expand_dims(np.nanmean(a, axis), axes_of(axis, a.ndim)), 0
    )
    count = np.sum(present, axis) - ddof
    return np.where(count > 0, np.sum(_squared(deviations), axis) / count, np.nan)


expands("nanstd")(lambda *args, **options: np.sqrt(_nanvar(*args, **options)))
expands("cumulative_sum")(lambda x, *, axis=None, dtype=None: np.cumsum(x, axis, dtype))
expands("cumulative_prod")(lambda x, *, axis=None, dtype=None: np.cumprod(x, axis, dtype))


@expands("quantile")
def _quantile(a: Any, q: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if isinstance(axis, tuple):
        raise NotImplementedError
    ordered = np.moveaxis(np.sort(_as_float(a), axis), axis or 0, 0)
    place = np.asarray(q, float) * (len(ordered) - 1)
    below = np.take(ordered, np.floor(place).astype(int), 0)
    above = np.take(ordered, np.ceil(place).astype(int), 0)
    share = np.reshape(place % 1, np.shape(place) + (1,) * (ordered.ndim - 1))
    return np.where(np.any(np.isnan(ordered), 0), np.nan, below + (above - below) * share)


@expands("median")
def _median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if isinstance(axis, tuple):
        raise NotImplementedError
    ordered = np.moveaxis(np.sort(_as_float(a), axis), axis or 0, 0)
    middle = np.mean(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], 0)
    return np.where(np.isnan(ordered[-1]), np.nan, middle)


expands("percentile")(
    lambda a, q, *rest, **options: _quantile(a, np.asarray(q) / 100, *rest, **options)
)


@expands("trace")
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


expands("linalg.trace")(lambda x, *, offset=0: _trace(x, offset, -2, -1))


@expands("linalg.vector_norm")
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = _as_float(x)
    if ord == 2:
        return np.sqrt(np.sum(_squared(x), axis, keepdims=keepdims))
    if ord == 0:
        return np.count_nonzero(x, axis)
    if np.isinf(ord):
        return (np.max if ord > 0 else np.min)(np.abs(x), axis)
    return np.sum(np.abs(x), axis) if ord == 1 else np.sum(np.abs(x) ** ord, axis) ** (1 / ord)


@expands("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _as_float(x)
    axes = axes_of(axis, x.ndim)
    if ord in (None, "fro") or len(axes) == 1:
        return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)
    x = np.moveaxis(x, axes, (-2, -1))
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    sizes = (
        np.linalg.svdvals(x) if abs(ord) == 2 else np.sum(np.abs(x), -2 if abs(ord) == 1 else -1)
    )
    return (np.max if ord > 0 else np.min)(sizes, -1)


expands("linalg.matrix_norm")(lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1)))


@expands("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = array_of(y)
    if x is not None:
        x = array_of(x)
        if x.ndim == 1:
            x = x.reshape((-1,) + (1,) * (y.ndim - 1 - axis % y.ndim))
        dx = np.diff(x, axis=axis % y.ndim - y.ndim)
    return np.sum(dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2, axis)


@expands("scipy.special.logsumexp")
def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _log_sum_exp(_as_float(a), axis)


@expands("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = _as_float(x) - _finite_max(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@expands("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    weights = np.exp(_as_float(x) - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)
