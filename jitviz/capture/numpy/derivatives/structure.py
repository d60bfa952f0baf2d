"""Rules for the ops that arrange, pick and reduce elements."""

from functools import partial
from typing import Any

import numpy as np

from jitviz.capture.numpy.derivatives.table import Part, Shares, conjugate, rule
from jitviz.runtime.pure.symbolic import along, axes_of


@rule("reshape", linear=True)
def _reshape(g: Any, y: Any, a: Any, shape: Any, order: str = "C", *, copy: Any = None) -> Shares:
    if order != "C":
        raise NotImplementedError(f"order={order!r} depends on the layout")
    yield a, lambda: np.reshape(g, a.shape)


@rule("transpose", linear=True)
def _transpose(g: Any, y: Any, a: Any, axes: Any = None) -> Shares:
    inverse = None if axes is None else np.argsort(axes_of(axes, a.ndim)).tolist()
    yield a, lambda: np.transpose(g, inverse)


@rule("broadcast_to", linear=True)
def _broadcast_to(g: Any, y: Any, array: Any, shape: Any, subok: bool = False) -> Shares:
    yield array, lambda: g


@rule("concatenate", linear=True)
def _concatenate(g: Any, y: Any, arrays: Any, axis: int = 0, *_: Any, **__: Any) -> Shares:
    start = 0
    for array in arrays:
        end = start + array.shape[axis]
        yield array, partial(along, g, axis, slice(start, end))
        start = end


@rule("getitem", linear=True)
def _getitem(g: Any, y: Any, a: Any, index: Any) -> Shares:
    yield a, lambda: Part(index, g)


@rule("pure.add.at", linear=True)
def _add_at(g: Any, y: Any, a: Any, index: Any, b: Any) -> Shares:
    return (a, lambda: g), (b, lambda: g[index])


@rule("bincount", linear=True)
def _bincount(g: Any, y: Any, x: Any, weights: Any = None, minlength: int = 0) -> Shares:
    yield weights, lambda: np.take(g, x)


@rule("partition")
def _partition(g: Any, y: Any, a: Any, kth: Any, axis: int = -1) -> Shares:
    """The order on each side is NumPy's secret, so elements are found again by their ranks."""
    by_rank = np.take_along_axis(g, np.argsort(y, axis), axis)
    ranks = np.argsort(np.argsort(a, axis), axis)
    yield a, lambda: np.reshape(np.take_along_axis(by_rank, ranks, axis), a.shape)


def _kept(reduced: Any, a: Any, axis: Any) -> Any:
    """A reduction's result or cotangent, with the reduced axes back at length 1."""
    axes = axes_of(axis, a.ndim)
    shape = tuple(1 if at in axes else length for at, length in enumerate(a.shape))
    return reduced if reduced.shape in (shape, ()) else np.reshape(reduced, shape)


@rule("sum", linear=True)
def _sum(g: Any, y: Any, a: Any, axis: Any = None, *_: Any, **__: Any) -> Shares:
    yield a, lambda: np.broadcast_to(_kept(g, a, axis), a.shape)


@rule("mean", linear=True)
def _mean(g: Any, y: Any, a: Any, axis: Any = None, *_: Any, **__: Any) -> Shares:
    yield a, lambda: np.broadcast_to(_kept(g, a, axis) * (y.size / max(a.size, 1)), a.shape)


@rule("max", "min")
def _extreme(g: Any, y: Any, a: Any, axis: Any = None, *_: Any, **__: Any) -> Shares:
    def share() -> Any:
        chosen = a == _kept(y, a, axis)
        ties = np.sum(chosen, axis, g.dtype, keepdims=True)
        return np.where(chosen, _kept(g, a, axis) / ties, 0)

    yield a, share


@rule("prod")
def _prod(g: Any, y: Any, a: Any, axis: Any = None, *_: Any, **__: Any) -> Shares:
    def share() -> Any:
        """The product of the others, without dividing by zero."""
        zero = a == 0
        safe = np.where(zero, 1, a)
        other_zeros = np.sum(zero, axis, keepdims=True) - zero
        others = np.where(other_zeros > 0, 0, np.prod(safe, axis, keepdims=True) / safe)
        return _kept(g, a, axis) * conjugate(others)

    yield a, share


@rule("cumsum", linear=True)
def _cumsum(g: Any, y: Any, a: Any, axis: Any = None, *_: Any, **__: Any) -> Shares:
    yield a, lambda: np.reshape(np.flip(np.cumsum(np.flip(g, axis), axis), axis), a.shape)
