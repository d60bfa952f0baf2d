"""A traced graph made ready for a back end: frozen, folded, and with its guards set apart."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named
from jitviz.ir import Form, Graph, Node, Value
from jitviz.lite.manifest import Check
from jitviz.runtime.interpreter import Arrays

# Reshapes that refuse other strides than they were traced with.
VIEWS = ("aten.view.default", "aten._unsafe_view.default")
_PORTABLE_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)")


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

    def handle_of(self, node: Node | Value) -> int:
        return self.handles[node.id if isinstance(node, Node) else node.node]

    def enter(self, inputs: Sequence[np.ndarray]) -> Arrays:
        """Copies of `inputs` for the interpreter, laid out as they were when traced."""
        arrays = {}
        for node, data in zip(self.graph.inputs, inputs, strict=True):
            value, layout = node.outputs[0], self.graph.layouts.get(node.id)
            array = in_library(value, np.array(data, order="C"))
            if value.type.library == "torch" and layout and layout.strides != array.stride():
                array = _with_strides(array, layout.strides)
            arrays[value] = array
        return arrays


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    for axis, stride in enumerate(strides):  # a broadcast axis can be written only once
        if stride == 0 and tensor.shape[axis] > 1:
            once = _with_strides(tensor.narrow(axis, 0, 1), strides)
            return once.expand(tensor.shape) if (once == tensor).all() else tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def is_portable(value: Value) -> bool:
    """Whether it is an array of real numbers, which any back end can take and give."""
    regular = value.type.form in (Form.ARRAY, Form.SCALAR)
    return regular and _PORTABLE_DTYPE.fullmatch(value.type.dtype) is not None


def numpy_dtype(value: Value) -> str:
    """The dtype under which a value crosses into and out of a back end."""
    return "float32" if value.type.dtype == "bfloat16" else value.type.dtype


def as_numpy(value: Value, array: Any) -> np.ndarray:
    return dialect_named(value.type.library).to_numpy(array)


def escaped(value: Value, array: Any) -> np.ndarray:
    """Like `as_numpy`, but a running trace sees the data leave."""
    if value.type.library != "torch":
        return np.asarray(array)
    return (array.float() if value.type.dtype == "bfloat16" else array).numpy(force=True)


def in_library(value: Value, data: np.ndarray) -> Any:
    """`data` as the kind of array that `value` was. It may share memory."""
    kind = value.type
    if kind.library == "torch":
        import torch

        return torch.from_numpy(np.require(data, requirements="W")).to(
            kind.device, getattr(torch, kind.dtype)
        )
    if is_portable(value):  # an imported graph may not know a dtype
        data = data.astype(kind.dtype, copy=False)
    return data[()] if kind.form is Form.SCALAR else data
