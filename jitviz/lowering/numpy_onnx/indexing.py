"""Rules for indexing, assignment, and the other ops that arrange elements."""

import operator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jitviz.ir import map_leaves
from jitviz.lowering.numpy_onnx.emitter import (
    BOOL,
    INT64,
    Emitter,
    Shape,
    Tensor,
    broadcast_shape,
    carrier,
    integers,
    known,
    rule,
    tensor_of,
)
from jitviz.lowering.numpy_onnx.integers import flip_top_bit, in_signed_order
from jitviz.runtime.pure.builder import function_of
from jitviz.runtime.pure.moves import with_labels
from jitviz.runtime.pure.symbolic import axes_of

_BEFORE_THE_START = -(2**63)


@dataclass
class _Index:
    """An index taken apart. An integer is a range of length 1, so no axis comes or goes."""

    ranges: list[range]
    arrays: dict[int, Tensor] = field(default_factory=dict)  # by axis
    mask: tuple[int, Tensor] | None = None  # one that depends on the data, and its first axis
    adjacent: bool = True  # else the arrays' axes go to the front


def plain_if_known(item: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return leaf.array if isinstance(leaf, Tensor) and leaf.array is not None else leaf

    return map_leaves(item, convert)


def _index_item(emitter: Emitter, item: Any) -> Any:
    if isinstance(item, slice):
        if any(isinstance(bound, Tensor) for bound in (item.start, item.stop, item.step)):
            raise NotImplementedError("the bounds of a slice depend on the data")
        return item
    if item is None or item is ...:
        return item
    if isinstance(item, list | tuple) and any(isinstance(part, Tensor) for part in item):
        parts = [emitter.cast(part, INT64) for part in item]
        return emitter.concatenate([emitter.reshape(p, (1, *p.shape)) for p in parts], 0)
    tensor = tensor_of(item)
    if tensor.dtype == BOOL and not tensor.shape:
        raise NotImplementedError("a single boolean is used as an index")
    if tensor.array is not None and not tensor.shape:
        return operator.index(tensor.array)
    return tensor if tensor.dtype == BOOL else emitter.cast(tensor, INT64)


def nonzero(emitter: Emitter, x: Tensor) -> list[Tensor]:
    mask = emitter.cast(x, BOOL)
    table = emitter.node("NonZero", [mask], (mask.ndim, None), INT64)
    rows = [emitter.node("Gather", [table, integers(at)], (None,)) for at in range(mask.ndim)]
    return [replace(row, nonzero=(mask, at)) for at, row in enumerate(rows)]


def with_masks(index: Any) -> Any:
    """All the positions that `nonzero` found, in their order, pick what its mask picks."""
    items = list(index) if type(index) is tuple else [index]
    found = [item.nonzero if isinstance(item, Tensor) else None for item in items]
    for start, first in reversed(list(enumerate(found))):
        if first is None:
            continue
        mask, span = first[0], slice(start, start + first[0].ndim)
        if found[span] == [(mask, axis) for axis in range(mask.ndim)]:
            items[span] = [mask]
    return tuple(items) if any(found) else index


def _parse(emitter: Emitter, index: Any, shape: Shape) -> _Index:
    index = plain_if_known(index)
    items = [_index_item(emitter, item) for item in (index if type(index) is tuple else (index,))]
    widths = [
        item.ndim
        if isinstance(item, Tensor) and item.dtype == BOOL
        else int(item not in (None, ...))
        for item in items
    ]
    parsed = _Index([range(length) for length in shape])
    advanced = [at for at, item in enumerate(items) if isinstance(item, Tensor | int)]
    parsed.adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    axis = masks = 0
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, slice):
            parsed.ranges[axis] = parsed.ranges[axis][item]
        elif isinstance(item, int):
            parsed.ranges[axis] = parsed.ranges[axis][item:][:1]
        elif isinstance(item, Tensor) and item.dtype != BOOL:
            parsed.arrays[axis] = item
        elif isinstance(item, Tensor) and item.array is not None:
            parsed.arrays.update(enumerate(map(integers, item.array.nonzero()), axis))
        elif isinstance(item, Tensor) and item.shape != shape[axis : axis + width]:
            raise NotImplementedError("its positions come from a mask of another shape")
        elif isinstance(item, Tensor):
            parsed.mask, masks = (axis, item), masks + 1
        axis += len(shape) - sum(widths) if item is ... else width
    if masks and (masks > 1 or parsed.arrays or not parsed.adjacent):
        raise NotImplementedError("a mask that depends on the data is one of several indices")
    return parsed


def _sliced(emitter: Emitter, x: Tensor, ranges: dict[int, range]) -> Tensor:
    cuts = {axis: part for axis, part in ranges.items() if part != range(x.shape[axis])}
    shape = tuple(len(cuts[axis]) if axis in cuts else n for axis, n in enumerate(x.shape))
    if not cuts:
        return x
    if 0 in shape:
        return known(np.zeros(shape, x.dtype))
    starts = [part.start for part in cuts.values()]
    ends = [part.stop if part.stop >= 0 else _BEFORE_THE_START for part in cuts.values()]
    steps = [part.step for part in cuts.values()]
    return emitter.node("Slice", [x, *map(integers, (starts, ends, list(cuts), steps))], shape)


def _moved(emitter: Emitter, x: Tensor, start: int, count: int, to: int) -> Tensor:
    others = [*range(start), *range(start + count, x.ndim)]
    return emitter.transpose(x, [*others[:to], *range(start, start + count), *others[to:]])


def _picked(emitter: Emitter, x: Tensor, index: _Index) -> Tensor:
    """The elements in NumPy's order, though axes of length 1 may differ."""
    x = _sliced(emitter, x, dict(enumerate(index.ranges)))
    if index.mask:
        axis, mask = index.mask
        before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
        flat = [
            emitter.reshape(x, (*before, mask.size, *after)),
            emitter.reshape(mask, (mask.size,)),
        ]
        return emitter.node("Compress", flat, (*before, None, *after), axis=axis)
    if not index.arrays:
        return x
    axes, arrays = list(index.arrays), list(index.arrays.values())
    shape, to = broadcast_shape(arrays), axes[0] if index.adjacent else 0
    if len(arrays) == 1:
        whole = (*x.shape[: axes[0]], *shape, *x.shape[axes[0] + 1 :])
        picked = emitter.node("Gather", [x, arrays[0]], whole, axis=axes[0])
        return _moved(emitter, picked, axes[0], len(shape), to)
    x = emitter.transpose(x, [*axes, *(at for at in range(x.ndim) if at not in axes)])
    columns = [emitter.reshape(emitter.broadcast(array, shape), (*shape, 1)) for array in arrays]
    operands = [x, emitter.concatenate(columns, len(shape))]
    picked = emitter.node("GatherND", operands, (*shape, *x.shape[len(axes) :]))
    return _moved(emitter, picked, 0, len(shape), to)


def _indexed_shape(shape: Shape, index: Any) -> Shape:
    """What NumPy makes of an index, with None for the length that a mask leaves."""
    shapes = []
    for fill in (0, 1):

        def example(leaf: Any, fill: int = fill) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return np.full(leaf.shape, fill * (leaf.dtype == BOOL), leaf.dtype)

        shapes.append(np.broadcast_to(0, shape)[map_leaves(plain_if_known(index), example)].shape)
    return tuple(few if few == many else None for few, many in zip(*shapes, strict=True))


@rule("getitem")
def _getitem(emitter: Emitter, out: Tensor, x: Tensor, index: Any) -> Tensor:
    parsed = _parse(emitter, index, x.shape)
    shape = _indexed_shape(x.shape, index) if parsed.mask else out.shape
    return emitter.reshape(_picked(emitter, x, parsed), shape)


def _without_extra_axes(emitter: Emitter, values: Tensor, rank: int) -> Tensor:
    return emitter.reshape(values, values.shape[max(values.ndim - rank, 0) :])


@rule("pure.setitem")
def _setitem(emitter: Emitter, out: Tensor, x: Tensor, index: Any, values: Any) -> Tensor:
    parsed, shape = _parse(emitter, index, x.shape), _indexed_shape(x.shape, index)
    values = _without_extra_axes(emitter, emitter.cast(values, x.dtype), len(shape))
    if 0 in shape:
        return x
    whole = all(part == range(n) for part, n in zip(parsed.ranges, x.shape, strict=True))
    if parsed.mask and whole and all(length == 1 for length in values.shape):
        axis, mask = parsed.mask
        mask = emitter.reshape(mask, mask.shape + (1,) * (x.ndim - axis - mask.ndim))
        return emitter.where(mask, emitter.reshape(values, ()), x, x.dtype)
    if parsed.mask or parsed.arrays or any(len(r) > 1 and r.step != 1 for r in parsed.ranges):
        return _scatter(None, emitter, out, x, index, values)
    values = emitter.reshape(emitter.broadcast(values, shape), tuple(map(len, parsed.ranges)))
    # Put back what lies on either side, one axis at a time.
    for axis in reversed(range(x.ndim)):
        part, outer = parsed.ranges[axis], dict(enumerate(parsed.ranges[:axis]))
        before, after = (
            _sliced(emitter, x, outer | {axis: side})
            for side in (range(part[0]), range(part[-1] + 1, x.shape[axis]))
        )
        values = emitter.concatenate([before, values, after], axis)
    return values


def _scatter(
    reduction: str | None, emitter: Emitter, out: Tensor, x: Tensor, index: Any, values: Any
) -> Tensor:
    index, leaves = plain_if_known(index), []  # type: ignore[var-annotated]
    map_leaves(index, leaves.append)
    shape = _indexed_shape(x.shape, index)
    everywhere = np.arange(x.size).reshape(x.shape)
    if any(isinstance(leaf, Tensor) for leaf in leaves):
        positions = _getitem(emitter, Tensor(INT64, shape), integers(everywhere), index)
    else:
        positions = integers(everywhere[index])
    dtype = carrier("CumSum", x.dtype) if reduction else x.dtype
    values = emitter.cast(emitter.cast(values, x.dtype), dtype)
    if None in shape:
        lengths = emitter.node("Shape", [positions], (len(shape),), INT64)
        values = emitter.node("Expand", [values, lengths], shape)
    else:
        values = emitter.broadcast(values, shape)
    count = None if None in shape else positions.size
    operands = [emitter.reshape(emitter.cast(x, dtype), (x.size,))]
    operands += [emitter.reshape(tensor, (count,)) for tensor in (positions, values)]
    scattered = emitter.node("ScatterElements", operands, (x.size,), reduction=reduction or "none")
    return emitter.reshape(scattered, x.shape)


def _scatter_extreme(
    reduction: str, emitter: Emitter, out: Tensor, x: Tensor, index: Any, values: Any
) -> Tensor:
    dtype, values = x.dtype, emitter.cast(values, x.dtype)
    ordered, incoming = (in_signed_order(emitter, item) for item in (x, values))
    result = _scatter(reduction, emitter, out, ordered, index, incoming)
    if dtype.kind != "f":
        return flip_top_bit(emitter, result) if dtype == np.uint64 else result
    # The kernel passes over NaN.
    old, new = (emitter.apply("IsNaN", dtype, item, gives=BOOL) for item in (x, values))
    return emitter.where(_scatter("max", emitter, out, old, index, new), np.nan, result, dtype)


rule("pure.add.at")(partial(_scatter, "add"))
rule("pure.multiply.at")(partial(_scatter, "mul"))
rule("pure.maximum.at")(partial(_scatter_extreme, "max"))
rule("pure.minimum.at")(partial(_scatter_extreme, "min"))


@rule("bincount")
def _bincount(
    emitter: Emitter, out: Tensor, x: Tensor, weights: Any = None, minlength: int = 0
) -> Tensor:
    if out.shape != (minlength,):
        raise NotImplementedError("its length depends on the data: give a minlength that covers it")
    zeros = known(np.zeros(out.shape, out.dtype))
    return _scatter(
        "add", emitter, out, zeros, emitter.cast(x, INT64), 1 if weights is None else weights
    )


@rule("reshape")
def _reshape(
    emitter: Emitter, out: Tensor, a: Tensor, shape: Any, order: str = "C", copy: Any = None
) -> Tensor:
    if order != "C":
        raise NotImplementedError(f"order={order!r} depends on the layout")
    return emitter.reshape(a, out.shape)


@rule("transpose")
def _transpose(emitter: Emitter, out: Tensor, a: Tensor, axes: Any = None) -> Tensor:
    order = range(a.ndim)[::-1] if axes is None else axes_of(plain_if_known(axes), a.ndim)
    return emitter.transpose(a, order)


@rule("broadcast_to")
def _broadcast_to(emitter: Emitter, out: Tensor, array: Tensor, *_: Any, **__: Any) -> Tensor:
    return emitter.broadcast(array, out.shape)


@rule("concatenate")
def _concatenate(
    emitter: Emitter, out: Tensor, arrays: Any, axis: int = 0, *_: Any, **__: Any
) -> Tensor:
    return emitter.concatenate(
        [emitter.cast(array, out.dtype) for array in arrays], axis % out.ndim
    )


def gather_moved(
    emitter: Emitter, op: str, outs: list[Tensor], args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """Any op that only moves elements, to places that are known, is one `Gather`."""
    args, kwargs, moved = with_labels(op, args, kwargs, lambda item: tensor_of(item).shape)
    args, kwargs = plain_if_known((args, kwargs))
    leaves: list[Any] = []
    map_leaves((args, kwargs), leaves.append)
    if any(isinstance(leaf, Tensor) for leaf in leaves):
        raise NotImplementedError("where it puts the elements depends on the data")
    labels = function_of(op)(*args, **kwargs)
    tensors = [emitter.cast(item, outs[0].dtype) for item in ([0], *moved)]
    pool = emitter.concatenate([emitter.reshape(tensor, (tensor.size,)) for tensor in tensors], 0)
    pairs = zip(labels if isinstance(labels, list) else [labels], outs, strict=True)
    return [emitter.node("Gather", [pool, integers(label)], out.shape) for label, out in pairs]
