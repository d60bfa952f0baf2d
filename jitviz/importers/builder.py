"""What every importer needs to build its graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jitviz.importers.provenance import ScopeLevel, Stacks
from jitviz.ir import CONSTANT, PARAMETER, Array, ArrayType, Graph, GraphBuilder, Scope, Value
from jitviz.ir.tree import Branch, BranchKind


@dataclass(eq=False)
class Weight:
    """It gets its node at its first reader, whose scope and line it takes."""

    label: str | None  # a constant has none
    array: Array
    type: ArrayType


class ImportBuilder(GraphBuilder):
    """The builders of one program's methods and subgraphs share their `stacks`."""

    def __init__(self, name: str, stacks: Stacks | None = None) -> None:
        super().__init__(name)
        self.stacks = stacks or Stacks()
        self._open: list[tuple[ScopeLevel, Scope]] = []
        self._weights: dict[tuple[str | None, int], Value] = {}

    def enter(self, levels: Sequence[ScopeLevel]) -> None:
        """Set `scope`. A path that is left and entered again is a new call."""
        self.scope = self.graph.root
        for depth, level in enumerate(levels):
            if depth >= len(self._open) or self._open[depth][0] != level:
                inner = self.graph.add_scope(self.scope, level.name, level.kind, level.type_name)
                self._open[depth:] = [(level, inner)]
            self.scope = self._open[depth][1]
        del self._open[len(levels) :]

    def resolve(self, item: object) -> Any:
        """The value of a `Weight`. Anything else stays as it is."""
        if not isinstance(item, Weight):
            return item
        key = item.label, id(item.array)
        if key not in self._weights:
            op = PARAMETER if item.label else CONSTANT
            self._weights[key] = self.leaf(op, item.type, item.label, item.array)
        return self._weights[key]

    def finish_as_tuple(self, results: Iterable[Value]) -> Graph:
        self.graph.result = Branch(0, BranchKind.TUPLE, tuple, dict(enumerate(results)))
        return self.finish()
