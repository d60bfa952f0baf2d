"""Building a graph whose every node leads back to a node of a recorded one."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jitviz.dialects import arrays_in
from jitviz.dialects.numpy import DIALECT
from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import (
    CONSTANT,
    NO_KWARGS,
    ArrayType,
    Form,
    Graph,
    Kind,
    Node,
    Value,
    map_leaves,
    map_values,
)
from jitviz.runtime.interpreter import RUNTIME_OPS
from jitviz.runtime.trees import resolve_symbol

# `pure.setitem` is `numpy.setitem` done to a copy of its first argument, which it returns.
COPYING = (
    *("setitem", "setflat", "put", "place", "putmask", "put_along_axis", "fill_diagonal"),
    *("add.at", "subtract.at", "multiply.at", "maximum.at", "minimum.at"),
)


def _on_copy(write: Any, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = np.copy(array)
    write(copy, *args, **kwargs)
    return copy


def function_of(op: str) -> Callable[..., Any]:
    if op.startswith("pure."):
        return partial(_on_copy, function_named(op.replace("pure", "numpy", 1)))
    function = function_named(op)
    if function is None:
        raise NotImplementedError(f"{op} is not an op of NumPy")
    return function


RUNTIME_OPS.update({f"pure.{name}": lambda node: function_of(node.op) for name in COPYING})


@dataclass(eq=False)
class Pure:
    """A graph in which no array changes, though a random generator still does.

    The keys of `values` and `final` are the recorded graph's. `values` gives each as it was made,
    and `final` each output as the run left it.
    """

    graph: Graph
    sources: list[int] = field(default_factory=list)  # the recorded node, by node id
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


class Builder:
    def __init__(self, graph: Graph) -> None:
        self.pure = Pure(Graph(graph.name, scopes=graph.scopes))
        self._inferred: dict[str, list[ArrayType]] = {}

    def begin(self, node: Node, source: int) -> None:
        """The next nodes take their scope and line from `node`."""
        self._model, self._source = node, source

    def add(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] = NO_KWARGS,
        types: Sequence[ArrayType] | None = None,
        kind: Kind = Kind.OP,
    ) -> tuple[Value, ...]:
        nodes, model = self.pure.graph.nodes, self._model
        types = self.infer(op, args, kwargs) if types is None else types
        outputs = tuple(Value(len(nodes), index, item) for index, item in enumerate(types))
        nodes.append(Node(len(nodes), kind, op, args, kwargs, outputs, model.scope, model.stack))
        self.pure.sources.append(self._source)
        return outputs

    def copy(self, node: Node, graph: Graph, read: Callable[[Value], Value]) -> tuple[Value, ...]:
        """Add `node` of `graph` as it is, with what `read` gives for its operands."""
        args, kwargs = arguments_of(node, read)
        outputs = self.add(node.op, args, kwargs, [value.type for value in node.outputs], node.kind)
        nodes = self.pure.graph.nodes
        writes = tuple(read(value) for value in node.writes if value.type.form is Form.GENERATOR)
        if node.label or node.kind is not Kind.OP or writes:
            nodes[-1] = replace(nodes[-1], label=node.label, expected=node.expected, writes=writes)
        if node.id in graph.arrays:
            self.pure.graph.arrays[nodes[-1].id] = graph.arrays[node.id]
        return outputs

    def constant(self, array: np.ndarray) -> Value:
        (value,) = self.add(CONSTANT, (), types=[DIALECT.type_of(array)], kind=Kind.CONSTANT)
        self.pure.graph.arrays[value.node] = array
        return value

    def infer(self, op: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[ArrayType]:
        """The types that NumPy gives the results, found by a call on zeros."""
        key = repr((op, map_values((args, dict(kwargs)), lambda value: value.type[1:3])))
        if key not in self._inferred:
            args, kwargs = map_values((args, dict(kwargs)), _zeros)
            if op == "numpy.linalg.inv":
                np.einsum("...ii->...i", args[0])[...] = 1
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                result = function_of(op)(*args, **kwargs)
            self._inferred[key] = [DIALECT.type_of(array) for array in arrays_in(result)]
        return self._inferred[key]

    def finish(self) -> Pure:
        pure = self.pure
        pure.graph.side_results = {repr(old): new for old, new in pure.final.items()}
        return pure


def _zeros(value: Value) -> Any:
    if value.type.dtype in ("int", "float"):  # a Python number, which has no say in the dtype
        return dtype_of(value).type(0).item()
    zeros = np.zeros(shape_of(value), dtype_of(value))
    return zeros[()] if value.type.form is Form.SCALAR else zeros


def arguments_of(
    node: Node, read: Callable[[Value], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def convert(leaf: Any) -> Any:
        return read(leaf) if type(leaf) is Value else resolve_symbol(leaf)

    return map_leaves((node.args, dict(node.kwargs)), convert)
