"""NumPy graphs without writes, and the builder that passes make them with."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from jitviz.dialects.numpy.ops import function_named
from jitviz.dialects.numpy.result_types import result_types
from jitviz.ir import ArrayType, Form, Graph, GraphBuilder, Node, Value, map_leaves, map_values
from jitviz.runtime.interpreter import RUNTIME_OPS
from jitviz.runtime.state.trees import resolve_symbol

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# `pure.setitem` is `numpy.setitem` done to a copy of its first argument, which it returns.
COPYING = (
    *("setitem", "setflat", "put", "place", "putmask", "put_along_axis", "fill_diagonal"),
    *("add.at", "subtract.at", "multiply.at", "maximum.at", "minimum.at"),
)


def _on_copy(write: Callable[..., object], a: np.ndarray, /, *args: Any, **kwargs: Any) -> object:
    copy = np.copy(a)
    write(copy, *args, **kwargs)
    return copy


def full_name(name: str) -> str:
    """The op of a name in a table of rules, where `numpy.` goes without saying."""
    return name if name.startswith(("pure.", "scipy.")) else f"numpy.{name}"


def function_of(op: str) -> Callable[..., Any]:
    if op.startswith("pure."):
        return partial(_on_copy, function_of(op.replace("pure", "numpy", 1)))
    if (function := function_named(op)) is None:
        raise NotImplementedError(f"{op} is not an op of NumPy")
    return function


RUNTIME_OPS.update({f"pure.{name}": lambda node: function_of(node.op) for name in COPYING})


@dataclass(eq=False)
class FunctionalGraph:
    """A graph in which no array changes, though a random generator still does.

    The keys of `values` and `final` are the recorded graph's. `values` gives each as it was made,
    and `final` each output as the run left it.
    """

    graph: Graph
    origins: list[int]  # the recorded node, by node id
    values: dict[Value, Value] = field(default_factory=dict)
    final: dict[Value, Value] = field(default_factory=dict)
    # A recorded node that wrote through a view, and the whole array after that.
    effects: list[tuple[int, Value]] = field(default_factory=list)
    # Recorded nodes whose effect is missing here, with the reason.
    problems: list[tuple[int, str]] = field(default_factory=list)


def shape_of(value: Value) -> tuple[int, ...]:
    return value.type.shape  # type: ignore[return-value]


def dtype_of(value: Value) -> np.dtype:
    return np.dtype(value.type.dtype)


class FunctionalBuilder(GraphBuilder):
    """Works out the types of the results. No value is a view, since nothing is written."""

    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self.functional = FunctionalGraph(self.graph, self.origins)
        self._inferred: dict[str, list[ArrayType]] = {}

    def call(
        self, op: str, args: Args, kwargs: Kwargs, types: Sequence[ArrayType] | None = None
    ) -> tuple[Value, ...]:
        types = self.infer(op, args, kwargs) if types is None else types
        return self.add(op, args, kwargs, types).outputs

    def repeat(self, node: Node, read: Callable[[Value], Value]) -> tuple[Value, ...]:
        """Add a node of `source` that writes to no array, on what `read` gives for its operands."""
        args, kwargs = arguments_of(node, read)
        types = [value.type for value in node.outputs]
        writes = tuple(read(value) for value in node.writes if value.type.form is Form.GENERATOR)
        fields: Kwargs = {"kind": node.kind, "label": node.label, "expected": node.expected}
        new = self.add(node.op, args, kwargs, types, writes=writes, **fields)
        if node.id in self.source.arrays:
            self.graph.arrays[new.id] = self.source.arrays[node.id]
        return new.outputs

    def infer(self, op: str, args: Args, kwargs: Kwargs) -> list[ArrayType]:
        key = repr((op, map_values((args, kwargs), lambda value: value.type[1:3])))
        if key not in self._inferred:
            with warnings.catch_warnings(action="ignore"):
                self._inferred[key] = result_types(op, function_of(op), args, kwargs).types
        return self._inferred[key]


def arguments_of(node: Node, read: Callable[[Value], object]) -> tuple[Args, Kwargs]:
    def convert(leaf: object) -> object:
        return read(leaf) if type(leaf) is Value else resolve_symbol(leaf)

    return map_leaves((node.args, dict(node.kwargs)), convert)
