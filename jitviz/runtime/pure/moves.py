"""Ops that only move elements need no rule each: run on labels, they show what went where."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitviz.ir import map_leaves

# By op: the positions and names of the parameters whose elements it moves. The rest steer it.
_DATA: dict[str, dict[int, str]] = {
    **{f"numpy.{name}": {0: "a"} for name in ("diagonal", "resize", "linalg.diagonal")},
    **{f"numpy.{name}": {0: "m"} for name in ("fliplr", "flipud", "rot90")},
    **{f"numpy.{name}": {0: "v"} for name in ("diag", "diagflat")},
    **{f"numpy.fft.{name}": {0: "x"} for name in ("fftshift", "ifftshift")},
    "numpy.getitem": {0: ""},
    "numpy.block": {0: "arrays"},
    "numpy.compress": {1: "a"},
    "numpy.delete": {0: "arr"},
    "numpy.dsplit": {0: "ary"},
    "numpy.extract": {1: "arr"},
    "numpy.insert": {0: "arr", 2: "values"},
    "numpy.ndarray.compress": {0: ""},
    "numpy.repeat": {0: "a"},
    "numpy.roll": {0: "a"},
    "pure.fill_diagonal": {0: "a", 1: "val"},
    "pure.place": {0: "arr", 2: "vals"},
    "pure.setitem": {0: "", 2: ""},
}
MOVING = frozenset(_DATA)


def with_labels(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any], shape_of: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
    """The call with labels in place of the data, and that data in order.

    Labels count the elements from 1, which leaves 0 for a zero that the op adds.
    """
    moved: list[Any] = []
    count = 1

    def label(item: Any) -> Any:
        nonlocal count
        moved.append(item)
        shape = shape_of(item)
        start, count = count, count + int(np.prod(shape))
        return np.arange(start, count).reshape(shape)

    data = _DATA[op]
    args = tuple(map_leaves(item, label) if at in data else item for at, item in enumerate(args))
    kwargs = {
        name: map_leaves(item, label) if name in data.values() else item
        for name, item in kwargs.items()
    }
    return args, kwargs, moved
