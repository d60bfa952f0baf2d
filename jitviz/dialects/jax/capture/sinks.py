"""Where the nodes of a jaxpr go: into a graph that is being recorded, or a new one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jitviz.dialects.jax.arrays import array_type
from jitviz.dialects.jax.capture.calls import Call, Calls, Place
from jitviz.ir import CONSTANT, INPUT, Array, ArrayType, Graph, GraphBuilder, Obstacle, Value
from jitviz.ir.tree import Branch, BranchKind


class Sink(ABC):
    calls: Calls

    @abstractmethod
    def add(
        self,
        call: tuple[str, tuple[Any, ...], Mapping[str, Any]],
        types: Sequence[ArrayType],
        place: Place,
        subgraphs: tuple[Graph, ...] = (),
    ) -> tuple[int, tuple[Value, ...]]:
        """A new op's id and outputs."""

    @abstractmethod
    def constant(self, array: Array, place: Place) -> Value: ...

    @abstractmethod
    def outside(self, array: Array, place: Place, *, is_baked: bool) -> Value:
        """The value of an array that no equation makes. One that `is_baked` lies in a jaxpr."""

    @abstractmethod
    def obstruct(self, reason: str) -> None: ...

    def label_of(self, item: Array | Value) -> str | None:
        """The name of an input or a weight."""
        return None


class GraphSink(Sink):
    def __init__(self, name: str, outer: Call | None = None, depth: int = 0) -> None:
        self.builder = GraphBuilder(name)
        self.graph = self.builder.graph
        self.calls = Calls(self.graph, outer, depth)
        self._outside: dict[int, tuple[Value, Array]] = {}

    def add(
        self,
        call: tuple[str, tuple[Any, ...], Mapping[str, Any]],
        types: Sequence[ArrayType],
        place: Place,
        subgraphs: tuple[Graph, ...] = (),
    ) -> tuple[int, tuple[Value, ...]]:
        self.builder.scope, self.builder.stack = place.call.scope, place.stack
        fields = {"stage": place.stage, "forward": place.forward, "subgraphs": subgraphs}
        node = self.builder.add(*call, types, **fields)  # type: ignore[arg-type]
        return node.id, node.outputs

    def input(self, aval: Any, label: str | None) -> Value:
        self.builder.scope, self.builder.stack = self.graph.root, None
        return self.builder.leaf(INPUT, array_type(aval), label)

    def constant(self, array: Array, place: Place) -> Value:
        self.builder.scope, self.builder.stack = place.call.scope, place.stack
        return self.builder.leaf(CONSTANT, array_type(jax.typeof(array)), array=array)

    def outside(self, array: Array, place: Place, *, is_baked: bool) -> Value:
        if id(array) not in self._outside:
            self._outside[id(array)] = self._first_read(array, place), array
        return self._outside[id(array)][0]

    def _first_read(self, array: Array, place: Place) -> Value:
        return self.constant(array, place)

    def obstruct(self, reason: str) -> None:
        if (obstacle := Obstacle(reason)) not in self.graph.obstacles:
            self.graph.obstacles.append(obstacle)

    def label_of(self, item: Array | Value) -> str | None:
        return self.graph.nodes[item.node].label if type(item) is Value else None

    def finish(self, results: Sequence[Value]) -> Graph:
        self.graph.result = Branch(0, BranchKind.TUPLE, tuple, dict(enumerate(results)))
        return self.builder.finish()


class BodySink(GraphSink):
    """An array that is baked into a body becomes a further input. `closed` has what each is."""

    def __init__(self, name: str, outer: Sink, place: Place) -> None:
        super().__init__(name, place.call, outer.calls.depth + 1)
        self.closed: list[Value] = []
        self._outer, self._place = outer, place

    def _first_read(self, array: Array, place: Place) -> Value:
        self.closed.append(self._outer.outside(array, self._place, is_baked=True))
        return self.input(jax.typeof(array), None)

    def obstruct(self, reason: str) -> None:
        self._outer.obstruct(reason)

    def label_of(self, item: Array | Value) -> str | None:
        return None if type(item) is Value else self._outer.label_of(item)
