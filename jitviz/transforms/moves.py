"""Ops that only move elements need no rule each: run on labels, they show what went where."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitviz.ir import Array, map_leaves
from jitviz.transforms.functional import Args, Kwargs

# By op: the positions and names of the parameters whose elements it moves. The rest steer it.
_DATA: dict[str, dict[int, str]] = {
    **{f"numpy.{name}": {0: "a"} for name in ("diagonal", "repeat", "resize", "roll")},
    **{f"numpy.{name}": {0: "m"} for name in ("fliplr", "flipud", "rot90")},
    **{f"numpy.{name}": {0: "v"} for name in ("diag", "diagflat")},
    **{f"numpy.fft.{name}": {0: "x"} for name in ("fftshift", "ifftshift")},
    **{f"numpy.{name}": {0: ""} for name in ("getitem", "linalg.diagonal", "ndarray.compress")},
    "numpy.block": {0: "arrays"},
    "numpy.compress": {1: "a"},
    "numpy.delete": {0: "arr"},
    "numpy.dsplit": {0: "ary"},
    "numpy.extract": {1: "arr"},
    "numpy.insert": {0: "arr", 2: "values"},
    "pure.fill_diagonal": {0: "a", 1: "val"},
    "pure.place": {0: "arr", 2: "vals"},
    "pure.setitem": {0: "", 2: ""},
}
MOVING = frozenset(_DATA)


def with_labels(
    op: str, args: Args, kwargs: Kwargs, shape_of: Callable[[Array], Any]
) -> tuple[Args, Kwargs, list[Array]]:
    """The call with labels in place of the data, and that data in order.

    Labels count the elements from 1, which leaves 0 for a zero that the op adds.
    """
    moved: list[Array] = []
    count = 1

    def label(item: Array) -> np.ndarray:
        nonlocal count
        moved.append(item)
        shape = shape_of(item)
        start, count = count, count + int(np.prod(shape))
        return np.arange(start, count).reshape(shape)

    data = _DATA[op]
    args = tuple(map_leaves(item, label) if at in data else item for at, item in enumerate(args))
    named = {name: map_leaves(kwargs[name], label) for name in kwargs if name in data.values()}
    return args, kwargs | named, moved
