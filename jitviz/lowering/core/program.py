"""A traced graph made ready for a back end: frozen, folded, and with its guards set apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jitviz.dialects import dialect_named
from jitviz.ir import Array, Form, Graph, Node, Value
from jitviz.lite.manifest import Check, SizeLimits
from jitviz.runtime.interpreter import Arrays

_PORTABLE_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)")
_NUMBERS = {"int": "int64", "float": "float64"}  # Python's own, which formulas of sizes give


@dataclass(eq=False)
class Program:
    """What a back end compiles.

    `graph` holds only inputs, constants and the ops that depend on an input. It keeps their
    writes. Its outputs, read when the run ends, are the results, the written inputs, and what
    the guards read.
    """

    graph: Graph
    handles: list[int]  # by node id
    checks: list[Check]
    # With dynamic axes. A back end adds the conditions under which its translation holds.
    limits: SizeLimits | None = None

    def handle_of(self, node: Node | Value) -> int:
        return self.handles[node.id if isinstance(node, Node) else node.node]

    def enter(self, inputs: Sequence[np.ndarray]) -> Arrays:
        """Copies of `inputs` for the interpreter, laid out as they were when traced."""
        arrays = {}
        for node, data in zip(self.graph.inputs, inputs, strict=True):
            value, layout = node.outputs[0], self.graph.layouts.get(node.id)
            array = in_library(value, np.array(data, order="C"))
            if layout:
                array = dialect_named(value.type.library).with_strides(array, layout.strides)
            arrays[value] = array
        return arrays


def is_portable(value: Value) -> bool:
    """Whether it is an array of real numbers, which any back end can take and give."""
    regular = value.type.form in (Form.ARRAY, Form.SCALAR)
    return regular and _PORTABLE_DTYPE.fullmatch(numpy_dtype(value)) is not None


def numpy_dtype(value: Value) -> str:
    """The dtype under which a value crosses into and out of a back end."""
    dtype = value.type.dtype
    return "float32" if dtype == "bfloat16" else _NUMBERS.get(dtype, dtype)


def as_numpy(value: Value, array: Array) -> np.ndarray:
    return dialect_named(value.type.library).to_numpy(array)


def in_library(value: Value, data: np.ndarray) -> Array:
    """`data` as the kind of array that `value` was. It may share memory."""
    if value.type.dtype in _NUMBERS:
        return data.item()
    return dialect_named(value.type.library).from_numpy(data, value.type)
