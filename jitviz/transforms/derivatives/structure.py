"""Rules for the ops that arrange, pick and reduce elements."""

from functools import partial
from typing import Any

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.derivatives.table import IndexedShare, Shares, rule, unary_rule
from jitviz.transforms.expansions.symbolic import Axes, along, axes_of, conjugate


@unary_rule("reshape", linear=True)
def _reshape(g: Array, y: Array, a: Array, shape: object, order: str = "C", **_: object) -> Array:
    if order != "C":
        raise NotImplementedError(f"order={order!r} depends on the layout")
    return np.reshape(g, a.shape)


@unary_rule("transpose", linear=True)
def _transpose(g: Array, y: Array, a: Array, axes: Axes = None) -> Array:
    inverse = None if axes is None else np.argsort(axes_of(axes, a.ndim)).tolist()
    return np.transpose(g, inverse)


@rule("broadcast_to", "ndarray.astype", "real", linear=True)
def _unchanged(g: Array, y: Array, array: Array, *_: object, **__: object) -> Shares:
    """`Cotangents` undoes broadcasting and casting."""
    yield array, lambda: g


@rule("concatenate", linear=True)
def _join(g: Array, y: Array, arrays: Array, axis: int = 0, *_: object, **__: object) -> Shares:
    end = 0
    for array in arrays:
        start, end = end, end + array.shape[axis]
        yield array, partial(along, g, axis, slice(start, end))


unary_rule("getitem", linear=True)(lambda g, y, a, index: IndexedShare(index, g))


@rule("pure.add.at", linear=True)
def _add_at(g: Array, y: Array, a: Array, index: Any, b: Array) -> Shares:
    return (a, lambda: g), (b, lambda: g[index])


@rule("bincount", linear=True)
def _bincount(g: Array, y: Array, x: Array, weights: Array = None, minlength: int = 0) -> Shares:
    yield weights, lambda: np.take(g, x)


@unary_rule("partition")
def _partition(g: Array, y: Array, a: Array, kth: object, axis: int = -1) -> Array:
    """The order on each side is NumPy's secret, so elements are found again by their ranks."""
    by_rank = np.take_along_axis(g, np.argsort(y, axis), axis)
    ranks = np.argsort(np.argsort(a, axis), axis)
    return np.reshape(np.take_along_axis(by_rank, ranks, axis), a.shape)


def _kept(reduced: Array, a: Array, axis: Axes) -> Array:
    """A reduction's result or cotangent, with the reduced axes back at length 1."""
    axes = axes_of(axis, a.ndim)
    shape = tuple(1 if at in axes else length for at, length in enumerate(a.shape))
    return reduced if reduced.shape in (shape, ()) else np.reshape(reduced, shape)


@unary_rule("sum", linear=True)
def _sum(g: Array, y: Array, a: Array, axis: Axes = None, *_: object, **__: object) -> Array:
    return np.broadcast_to(_kept(g, a, axis), a.shape)


@unary_rule("mean", linear=True)
def _mean(g: Array, y: Array, a: Array, axis: Axes = None, *_: object, **__: object) -> Array:
    return np.broadcast_to(_kept(g, a, axis) * (y.size / max(a.size, 1)), a.shape)


@unary_rule("max", "min")
def _extreme(g: Array, y: Array, a: Array, axis: Axes = None, *_: object, **__: object) -> Array:
    chosen = a == _kept(y, a, axis)
    ties = np.sum(chosen, axis, g.dtype, keepdims=True)
    return np.where(chosen, _kept(g, a, axis) / ties, 0)


@unary_rule("prod")
def _prod(g: Array, y: Array, a: Array, axis: Axes = None, *_: object, **__: object) -> Array:
    """The product of the others, without dividing by zero."""
    zero = a == 0
    safe = np.where(zero, 1, a)
    other_zeros = np.sum(zero, axis, keepdims=True) - zero
    others = np.where(other_zeros > 0, 0, np.prod(safe, axis, keepdims=True) / safe)
    return _kept(g, a, axis) * conjugate(others)


@unary_rule("cumsum", linear=True)
def _cumsum(g: Array, y: Array, a: Array, axis: Any = None, *_: object, **__: object) -> Array:
    return np.reshape(np.flip(np.cumsum(np.flip(g, axis), axis), axis), a.shape)
