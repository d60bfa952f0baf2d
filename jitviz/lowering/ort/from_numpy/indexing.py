"""Rules for indexing, assignment, and the other ops that arrange elements."""

import operator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jitviz.ir import map_leaves
from jitviz.lowering.ort.from_numpy.emitter import (
    BOOL,
    INT64,
    Emitter,
    Operand,
    Shape,
    Tensor,
    broadcast_shape,
    carrier,
    integers,
    known,
    rule,
    tensor_of,
    tensors_in,
)
from jitviz.lowering.ort.from_numpy.integers import flip_top_bit, in_signed_order
from jitviz.transforms.expansions.symbolic import axes_of
from jitviz.transforms.functional import function_of
from jitviz.transforms.moves import with_labels

_BEFORE_THE_START = -(2**63)


@dataclass
class _Index:
    """An index taken apart. An integer is a range of length 1, so no axis comes or goes."""

    ranges: list[range]
    arrays: dict[int, Tensor] = field(default_factory=dict)  # by axis
    mask: tuple[int, Tensor] | None = None  # one that depends on the data, and its first axis
    adjacent: bool = True  # else the arrays' axes go to the front


def _plain_if_known(item: Any) -> Any:
    def convert(leaf: object) -> Any:
        return leaf.array if isinstance(leaf, Tensor) and leaf.array is not None else leaf

    return map_leaves(item, convert)


def _index_item(emitter: Emitter, item: Any) -> Any:
    if isinstance(item, slice) and tensors_in((item.start, item.stop, item.step)):
        raise NotImplementedError("the bounds of a slice depend on the data")
    if item is None or item is ... or isinstance(item, slice):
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


def with_masks(index: object) -> Any:
    """Turn `x[np.nonzero(mask)]` back into `x[mask]`, which has a rule for any count."""
    items = list(index) if type(index) is tuple else [index]
    found = [item.nonzero if isinstance(item, Tensor) else None for item in items]
    for start, first in reversed(list(enumerate(found))):
        if first:
            mask, span = first[0], slice(start, start + first[0].ndim)
            if found[span] == [(mask, axis) for axis in range(mask.ndim)]:
                items[span] = [mask]
    return tuple(items) if any(found) else index


def _parse(emitter: Emitter, index: object, shape: Shape) -> _Index:
    index = _plain_if_known(index)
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


def sliced(emitter: Emitter, x: Tensor, ranges: dict[int, range]) -> Tensor:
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
    x = sliced(emitter, x, dict(enumerate(index.ranges)))
    if index.mask:
        axis, mask = index.mask
        before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
        flat = [emitter.reshape(x, (*before, mask.size, *after)), emitter.flatten(mask)]
        return emitter.node("Compress", flat, (*before, None, *after), axis=axis)
    if not index.arrays:
        return x
    axes, arrays = list(index.arrays), list(index.arrays.values())
    shape, to = broadcast_shape(arrays), axes[0] if index.adjacent else 0
    if len(arrays) == 1:
        picked = emitter.node("Gather", [x, *arrays], x.shape_with(axes[0], *shape), axis=axes[0])
        return _moved(emitter, picked, axes[0], len(shape), to)
    x = emitter.transpose(x, [*axes, *(at for at in range(x.ndim) if at not in axes)])
    columns = [emitter.reshape(emitter.broadcast(array, shape), (*shape, 1)) for array in arrays]
    operands = [x, emitter.concatenate(columns, len(shape))]
    picked = emitter.node("GatherND", operands, (*shape, *x.shape[len(axes) :]))
    return _moved(emitter, picked, 0, len(shape), to)


def _indexed_shape(shape: Shape, index: object) -> Shape:
    """What NumPy makes of an index, with None for the length that a mask leaves."""

    def example(fill: int, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        return np.full(leaf.shape, fill * (leaf.dtype == BOOL), leaf.dtype)

    blank, index = np.broadcast_to(0, shape), _plain_if_known(index)
    shapes = [blank[map_leaves(index, partial(example, fill))].shape for fill in (0, 1)]
    return tuple(few if few == many else None for few, many in zip(*shapes, strict=True))


@rule("getitem")
def _getitem(emitter: Emitter, out: Tensor, x: Tensor, index: object) -> Tensor:
    parsed = _parse(emitter, index, x.shape)
    shape = _indexed_shape(x.shape, index) if parsed.mask else out.shape
    return emitter.reshape(_picked(emitter, x, parsed), shape)


@rule("pure.setitem")
def _setitem(emitter: Emitter, out: Tensor, x: Tensor, index: object, values: Operand) -> Tensor:
    parsed, shape = _parse(emitter, index, x.shape), _indexed_shape(x.shape, index)
    values = emitter.cast(values, x.dtype)
    values = emitter.reshape(values, values.shape[max(values.ndim - len(shape), 0) :])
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
        sides = range(part[0]), range(part[-1] + 1, x.shape[axis])
        before, after = (sliced(emitter, x, outer | {axis: side}) for side in sides)
        values = emitter.concatenate([before, values, after], axis)
    return values


def _scatter(
    reduction: str | None, emitter: Emitter, out: Tensor, x: Tensor, index: object, values: Operand
) -> Tensor:
    index = _plain_if_known(index)
    shape = _indexed_shape(x.shape, index)
    everywhere = np.arange(x.size).reshape(x.shape)
    if tensors_in(index):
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
    operands = [emitter.flatten(emitter.cast(x, dtype))]
    operands += [emitter.reshape(tensor, (count,)) for tensor in (positions, values)]
    scattered = emitter.node("ScatterElements", operands, (x.size,), reduction=reduction or "none")
    return emitter.reshape(scattered, x.shape)


def _scatter_extreme(
    reduction: str, emitter: Emitter, out: Tensor, x: Tensor, index: object, values: Operand
) -> Tensor:
    dtype, values = x.dtype, emitter.cast(values, x.dtype)
    ordered, incoming = (in_signed_order(emitter, item) for item in (x, values))
    result = _scatter(reduction, emitter, out, ordered, index, incoming)
    if dtype.kind != "f":
        return flip_top_bit(emitter, result) if dtype == np.uint64 else result
    # The kernel passes over NaN.
    old, new = (emitter.test("IsNaN", dtype, item) for item in (x, values))
    return emitter.where(_scatter("max", emitter, out, old, index, new), np.nan, result, dtype)


rule("broadcast_to")(lambda emitter, out, array, *_, **__: emitter.broadcast(array, out.shape))
rule("pure.add.at")(partial(_scatter, "add"))
rule("pure.multiply.at")(partial(_scatter, "mul"))
rule("pure.maximum.at")(partial(_scatter_extreme, "max"))
rule("pure.minimum.at")(partial(_scatter_extreme, "min"))


@rule("bincount")
def _bincount(
    emitter: Emitter, out: Tensor, x: Tensor, weights: Operand | None = None, minlength: int = 0
) -> Tensor:
    if out.shape != (minlength,):
        raise NotImplementedError("its length depends on the data: give a minlength that covers it")
    zeros = known(np.zeros(out.shape, out.dtype))
    terms = 1 if weights is None else weights
    return _scatter("add", emitter, out, zeros, emitter.cast(x, INT64), terms)


@rule("reshape")
def _reshape(
    emitter: Emitter, out: Tensor, a: Tensor, shape: object, order: str = "C", copy: object = None
) -> Tensor:
    if order != "C":
        raise NotImplementedError(f"order={order!r} depends on the layout")
    return emitter.reshape(a, out.shape)


@rule("transpose")
def _transpose(emitter: Emitter, out: Tensor, a: Tensor, axes: Any = None) -> Tensor:
    order = range(a.ndim)[::-1] if axes is None else axes_of(_plain_if_known(axes), a.ndim)
    return emitter.transpose(a, order)


@rule("concatenate")
def _concatenate(
    emitter: Emitter, out: Tensor, arrays: list[Operand], axis: int = 0, *_: object, **__: object
) -> Tensor:
    return emitter.concatenate([emitter.cast(item, out.dtype) for item in arrays], axis % out.ndim)


def gather_moved(
    emitter: Emitter, op: str, outs: list[Tensor], args: Any, kwargs: dict[str, Any]
) -> list[Tensor]:
    """Any op that only moves elements, to places that are known, is one `Gather`."""
    args, kwargs, moved = with_labels(op, args, kwargs, lambda item: tensor_of(item).shape)
    args, kwargs = _plain_if_known((args, kwargs))
    if tensors_in((args, kwargs)):
        raise NotImplementedError("where it puts the elements depends on the data")
    labels = function_of(op)(*args, **kwargs)
    tensors = [emitter.cast(item, outs[0].dtype) for item in ([0], *moved)]
    pool = emitter.concatenate([emitter.flatten(tensor) for tensor in tensors], 0)
    pairs = zip(labels if isinstance(labels, list) else [labels], outs, strict=True)
    return [emitter.node("Gather", [pool, integers(label)], out.shape) for label, out in pairs]
