"""Rules for reductions, scans and sorting."""

from functools import partial
from typing import Any

import numpy as np

from jitviz.lowering.numpy_onnx.emitter import (
    BOOL,
    INT64,
    Emitter,
    Tensor,
    carrier,
    integers,
    known,
    rule,
)
from jitviz.lowering.numpy_onnx.integers import flip_top_bit, in_signed_order
from jitviz.runtime.pure.symbolic import axes_of

# These rules hold for any lengths.
REDUCTIONS = frozenset(f"numpy.{name}" for name in ("sum", "prod", "mean", "max", "min"))


def _reduce(emitter: Emitter, op: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = axes_of(axis, x.ndim)
    if not axes:
        return x
    shape = tuple(
        1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
    )
    wide = emitter.cast(x, carrier(op, x.dtype))
    # Counted from the end, as the fusion of a layer norm expects.
    axes_from_end = integers(sorted(at - x.ndim for at in axes))
    return emitter.node(op, [wide, axes_from_end], shape, keepdims=int(keepdims))


def _fold_integers(emitter: Emitter, op: str, x: Tensor, axis: int, keepdims: bool) -> Tensor:
    """A sum or product with every bit: all elements are scattered into one place."""
    zeros = emitter.apply("Mul", INT64, x, 0)
    start = _reduce(emitter, "ReduceSum", zeros, axis, True)
    if op == "ReduceProd":
        start = emitter.apply("Add", INT64, start, 1)
    how = "mul" if op == "ReduceProd" else "add"
    total = emitter.node(
        "ScatterElements", [start, zeros, x], start.shape, axis=axis, reduction=how
    )
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return total if keepdims else emitter.node("Squeeze", [total, integers([axis])], shape)


def _accumulate(
    op: str,
    emitter: Emitter,
    result: Tensor,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Tensor:
    # The kernels add integers as float64, which holds any sum of small ones.
    is_small = op == "ReduceSum" and a.dtype.kind != "f" and a.dtype.itemsize <= 2
    a = emitter.cast(a, result.dtype)
    if 0 in a.shape and None not in a.shape:
        return known(np.full(result.shape, {"ReduceSum": 0, "ReduceProd": 1}.get(op, np.nan)))
    if a.dtype.kind != "f":
        a = emitter.cast(a, INT64)  # a narrower sum would saturate, where NumPy's wraps around
        if op != "ReduceMean" and not is_small:
            for at in sorted(axes_of(axis, a.ndim), reverse=True):
                a = _fold_integers(emitter, op, a, at, keepdims)
            return a
    if op != "ReduceMean" or None not in a.shape:
        return _reduce(emitter, op, a, axis, keepdims)
    shape = emitter.node("Shape", [a], (a.ndim,), INT64)
    axes = integers(axes_of(axis, a.ndim))
    count = _reduce(
        emitter, "ReduceProd", emitter.node("Gather", [shape, axes], axes.shape), 0, False
    )
    return emitter.apply("Div", a.dtype, _reduce(emitter, "ReduceSum", a, axis, keepdims), count)


def _extreme(
    op: str,
    emitter: Emitter,
    result: Tensor,
    a: Tensor,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Tensor:
    extreme = _reduce(emitter, op, in_signed_order(emitter, a), axis, keepdims)
    if a.dtype.kind != "f":
        return flip_top_bit(emitter, extreme) if a.dtype == np.uint64 else extreme
    # ONNX Runtime passes over NaN.
    nan = emitter.cast(emitter.apply("IsNaN", a.dtype, a, gives=BOOL), np.uint8)
    return emitter.where(
        _reduce(emitter, "ReduceMax", nan, axis, keepdims), np.nan, extreme, a.dtype
    )


def _flat_without(emitter: Emitter, a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    if axis is None or not a.ndim:
        return emitter.reshape(a, (a.size,)), 0
    return a, int(axis) % a.ndim


def _position(
    op: str,
    emitter: Emitter,
    result: Tensor,
    a: Tensor,
    axis: int | None = None,
    out: None = None,
    keepdims: bool = False,
) -> Tensor:
    a, axis = _flat_without(emitter, in_signed_order(emitter, a), axis)
    shape = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    found = emitter.node(op, [emitter.cast(a, carrier(op, a.dtype))], shape, INT64, axis=axis)
    if a.dtype.kind == "f":  # NumPy points to the first NaN
        nan = emitter.cast(emitter.apply("IsNaN", a.dtype, a, gives=BOOL), np.uint8)
        first = emitter.node("ArgMax", [nan], shape, INT64, axis=axis)
        found = emitter.where(_reduce(emitter, "ReduceMax", nan, axis, True), first, found, INT64)
    return emitter.reshape(found, result.shape)


for _name in ("sum", "prod", "mean"):
    rule(_name)(partial(_accumulate, f"Reduce{_name.title()}"))
for _name in ("max", "min"):
    rule(_name)(partial(_extreme, f"Reduce{_name.title()}"))
    rule(f"arg{_name}")(partial(_position, f"Arg{_name.title()}"))


@rule("cumsum")
def _cumsum(
    emitter: Emitter,
    result: Tensor,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
) -> Tensor:
    a, axis = _flat_without(emitter, emitter.cast(a, result.dtype), axis)
    wide = emitter.cast(a, carrier("CumSum", a.dtype))
    return emitter.node("CumSum", [wide, integers(axis)], a.shape)


@rule("argsort")
def _argsort(
    emitter: Emitter,
    result: Tensor,
    a: Tensor,
    axis: Any = -1,
    kind: Any = None,
    stable: Any = None,
) -> Tensor:
    """Equal elements keep their order, and NaN comes last."""
    a, axis = _flat_without(emitter, in_signed_order(emitter, a), axis)
    if a.dtype.kind != "f":
        return _order(emitter, a, axis)
    # `TopK` cannot place NaN. Sort it as infinity, and then move it behind the real infinities.
    nan = emitter.apply("IsNaN", a.dtype, a, gives=BOOL)
    order = _order(emitter, emitter.where(nan, np.inf, a, a.dtype), axis)
    nan = emitter.node("GatherElements", [nan, order], a.shape, axis=axis)
    return emitter.node("GatherElements", [order, _order(emitter, nan, axis)], a.shape, axis=axis)


def _order(emitter: Emitter, a: Tensor, axis: int) -> Tensor:
    a = emitter.cast(a, carrier("TopK", a.dtype))
    types = [(a.dtype, a.shape), (INT64, a.shape)]
    return emitter.outputs("TopK", [a, integers([a.shape[axis]])], types, axis=axis, largest=0)[1]
