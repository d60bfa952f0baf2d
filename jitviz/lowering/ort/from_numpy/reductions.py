"""Rules for reductions, scans and sorting."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from jitviz.lowering.ort.from_numpy.emitter import INT64, Emitter, Tensor, integers, known, rule
from jitviz.lowering.ort.from_numpy.integers import flip_top_bit, in_signed_order
from jitviz.transforms.expansions.symbolic import axes_of

Axes = int | Sequence[int] | None

# These rules hold for any lengths.
REDUCTIONS = frozenset(f"numpy.{name}" for name in ("sum", "prod", "mean", "max", "min"))
# The traced result has the dtype already. Every sort here is stable, and of plain numbers.
_IGNORED = ("dtype", "out", "kind", "order", "stable")


def _reduce(emitter: Emitter, op: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = axes_of(axis, x.ndim)
    if not axes:
        return x
    kept = [at for at in range(x.ndim) if keepdims or at not in axes]
    shape = tuple(1 if at in axes else x.shape[at] for at in kept)
    wide = emitter.carried(op, x, x.dtype)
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
    operands, shape = [start, zeros, x], x.shape_with(axis)
    total = emitter.node("ScatterElements", operands, start.shape, axis=axis, reduction=how)
    return total if keepdims else emitter.node("Squeeze", [total, integers([axis])], shape)


def _accumulate(
    op: str, emitter: Emitter, result: Tensor, a: Tensor, axis: Axes, keepdims: bool = False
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
    lengths = emitter.node("Gather", [shape, axes], axes.shape)
    count = _reduce(emitter, "ReduceProd", lengths, 0, False)
    return emitter.apply("Div", a.dtype, _reduce(emitter, "ReduceSum", a, axis, keepdims), count)


def _nan_flags(emitter: Emitter, a: Tensor) -> Tensor:
    return emitter.cast(emitter.test("IsNaN", a.dtype, a), np.uint8)


def _extreme(
    op: str, emitter: Emitter, result: Tensor, a: Tensor, axis: Axes, keepdims: bool = False
) -> Tensor:
    extreme = _reduce(emitter, op, in_signed_order(emitter, a), axis, keepdims)
    if a.dtype.kind != "f":
        return flip_top_bit(emitter, extreme) if a.dtype == np.uint64 else extreme
    # ONNX Runtime passes over NaN.
    has_nan = _reduce(emitter, "ReduceMax", _nan_flags(emitter, a), axis, keepdims)
    return emitter.where(has_nan, np.nan, extreme, a.dtype)


def _flat_without(emitter: Emitter, a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    if axis is None or not a.ndim:
        return emitter.flatten(a), 0
    return a, int(axis) % a.ndim


def _position(
    op: str, emitter: Emitter, result: Tensor, a: Tensor, axis: int | None, keepdims: bool = False
) -> Tensor:
    a, axis = _flat_without(emitter, in_signed_order(emitter, a), axis)
    shape = a.shape_with(axis, 1)
    found = emitter.node(op, [emitter.carried(op, a, a.dtype)], shape, INT64, axis=axis)
    if a.dtype.kind == "f":  # NumPy points to the first NaN
        nan = _nan_flags(emitter, a)
        first = emitter.node("ArgMax", [nan], shape, INT64, axis=axis)
        found = emitter.where(_reduce(emitter, "ReduceMax", nan, axis, True), first, found, INT64)
    return emitter.reshape(found, result.shape)


def _cumsum(emitter: Emitter, result: Tensor, a: Tensor, axis: int | None) -> Tensor:
    a, axis = _flat_without(emitter, emitter.cast(a, result.dtype), axis)
    return emitter.node("CumSum", [emitter.carried("CumSum", a, a.dtype), integers(axis)], a.shape)


def _argsort(emitter: Emitter, result: Tensor, a: Tensor, axis: int | None) -> Tensor:
    """Equal elements keep their order, and NaN comes last."""
    a, axis = _flat_without(emitter, in_signed_order(emitter, a), axis)
    if a.dtype.kind != "f":
        return _order(emitter, a, axis)
    # `TopK` cannot place NaN. Sort it as infinity, and then move it behind the real infinities.
    nan = emitter.test("IsNaN", a.dtype, a)
    order = _order(emitter, emitter.where(nan, np.inf, a, a.dtype), axis)
    nan = emitter.node("GatherElements", [nan, order], a.shape, axis=axis)
    return emitter.node("GatherElements", [order, _order(emitter, nan, axis)], a.shape, axis=axis)


def _order(emitter: Emitter, a: Tensor, axis: int) -> Tensor:
    a = emitter.carried("TopK", a, a.dtype)
    types = [(a.dtype, a.shape), (INT64, a.shape)]
    return emitter.outputs("TopK", [a, integers([a.shape[axis]])], types, axis=axis, largest=0)[1]


def _register(name: str, function: Callable[..., Tensor]) -> None:
    """Bind the arguments as NumPy does. One that `function` lacks raises `TypeError`."""
    numpy_signature = signature(getattr(np, name))
    default_axis = numpy_signature.parameters["axis"].default

    @rule(name)
    def bound(emitter: Emitter, result: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = {"axis": default_axis} | numpy_signature.bind(*args, **kwargs).arguments
        return function(emitter, result, **{k: v for k, v in given.items() if k not in _IGNORED})


for _name in ("sum", "prod", "mean"):
    _register(_name, partial(_accumulate, f"Reduce{_name.title()}"))
for _name in ("max", "min"):
    _register(_name, partial(_extreme, f"Reduce{_name.title()}"))
    _register(f"arg{_name}", partial(_position, f"Arg{_name.title()}"))
_register("cumsum", _cumsum)
_register("argsort", _argsort)
