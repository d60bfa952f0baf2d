"""Sizes and places in words, and the size that a failed allocation asked for."""

import re
from contextlib import suppress
from math import prod

import numpy as np

from jitviz.ir import Frame, Node

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB", "EB")
_BINARY_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_ASKED = re.compile(rf"(?i:tried|unable) to allocate (\d+\.?\d*) ({'|'.join(_BINARY_UNITS)})")
_ASKED_ARRAY = re.compile(r"for an array with shape \(([\d, ]*)\) and data type (\w+)")


def size_text(size: float) -> str:
    """`1.25 GB`, as the views write it."""
    unit = 0
    while size >= 999.5 and unit < len(_UNITS) - 1:
        size, unit = size / 1000, unit + 1
    return f"{size:.3g} {_UNITS[unit]}"


def line_of(node: Node) -> Frame | None:
    """The innermost line outside the array libraries, if there is one."""
    return node.site or (node.stack.frame if node.stack else None)


def place_text(node: Node) -> str:
    frame = line_of(node)
    line = f"{frame.source.title}:{frame.line}" if frame else f"node {node.id}"
    return f"{line} in {node.scope.path}" if node.scope.path else line


def requested_bytes(message: str) -> int | None:
    """What an allocator says that it could not give. CUDA's rounds it."""
    if (asked := _ASKED.search(message)) is None:
        return None
    if array := _ASKED_ARRAY.search(message):
        with suppress(TypeError):
            return prod(map(int, re.findall(r"\d+", array[1]))) * np.dtype(array[2]).itemsize
    return round(float(asked[1]) * 1024 ** _BINARY_UNITS.index(asked[2]))
