"""The array libraries: how their arrays are described, and their ops named and evaluated."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from jitviz.dialects.base import Dialect, Wrapper, per_class, plain
from jitviz.errors import require

__all__ = [
    "Dialect",
    "Wrapper",
    "arrays_in",
    "dialect_named",
    "dialect_of",
    "library_of_op",
    "overlap_groups",
    "per_class",
    "plain",
]

# Any other prefix is a namespace of `torch.ops`.
_LIBRARY_BY_PREFIX = {"numpy": "numpy", "scipy": "numpy", "python": "numpy", "onnx": "onnx"}
_EXTRAS = {"torch": ("torch", "torch"), "onnx": ("onnxruntime", "onnx")}


@cache
def dialect_named(library: str) -> Dialect:
    if library in _EXTRAS:
        require(*_EXTRAS[library])
    return import_module(f"jitviz.dialects.{library}").DIALECT


def library_of_op(op: str) -> str:
    return _LIBRARY_BY_PREFIX.get(op.partition(".")[0], "torch")


def dialect_of(obj: Any) -> Dialect | None:
    """The dialect of an array that jitviz can trace, or None for anything else."""
    dialect = _dialect_of_class(type(obj))
    return dialect if dialect is not None and dialect.accepts(obj) else None


@per_class
def _dialect_of_class(cls: type) -> Dialect | None:
    torch = sys.modules.get("torch")
    if torch and issubclass(cls, (torch.Tensor, torch.Generator)):
        return dialect_named("torch")
    if issubclass(cls, Wrapper) or str(cls.__module__).startswith("numpy"):
        return dialect_named("numpy")
    return None


def arrays_in(result: Any) -> list[Any]:
    """The arrays that an op returned, in order."""
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays_in(item)]
    return [result] if dialect_of(result) else []


def overlap_groups(arrays: Sequence[Any]) -> list[list[tuple[int, int]]]:
    """Group arrays whose memory may overlap. A group lists `(index, address)` by index."""
    groups: list[list[tuple[int, int]]] = []
    extents = []
    for index, array in enumerate(arrays):
        dialect = dialect_of(array)
        if extent := dialect and dialect.extent(array):
            extents.append((*extent, index))
        else:
            groups.append([(index, 0)])
    reach = 0
    for start, end, index in sorted(extents):
        if start >= reach:
            groups.append([])
        groups[-1].append((index, start))
        reach = max(reach, end)
    return [sorted(group) for group in groups]
