"""The pass that rewrites NumPy's many functions in terms of a few."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named
from jitviz.ir import CONSTANT, Array, ArrayType, Graph, Kind, Node, Value, map_leaves, map_values
from jitviz.transforms.expansions.symbolic import NO_VALUE, Expansion, Symbolic, array_of
from jitviz.transforms.functional import Args, FunctionalBuilder, FunctionalGraph, arguments_of


def expand(
    functional: FunctionalGraph, expansions: Mapping[str, Expansion], skips: Callable[[Node], bool]
) -> FunctionalGraph:
    """Expand every op that has one of `expansions`, unless the caller `skips` the node.

    Expansions fix the shapes that were traced. An op with an option that its expansion lacks stays.
    """
    expander = _Expander(functional.graph, expansions)
    renamed: dict[Value, Value] = {}
    for node in functional.graph.nodes:
        expander.move_to(node, functional.origins[node.id])
        types = [value.type for value in node.outputs]
        made: Sequence[Value] = []
        if node.kind is Kind.OP and node.op in expansions and not skips(node):
            made = expander.expanded(node.op, *arguments_of(node, renamed.__getitem__), types)
        made = made or expander.repeat(node, renamed.__getitem__)
        renamed.update(zip(node.outputs, made, strict=True))
    result = expander.functional
    result.values = {old: renamed[new] for old, new in functional.values.items()}
    result.final = {old: renamed[new] for old, new in functional.final.items()}
    result.effects = [(source, renamed[value]) for source, value in functional.effects]
    result.problems = list(functional.problems)
    expander.finish(result.final.values())
    return result


class _Expander(FunctionalBuilder):
    def __init__(self, source: Graph, expansions: Mapping[str, Expansion]) -> None:
        super().__init__(source)
        self._expansions = expansions

    def expanded(
        self, op: str, args: Args, kwargs: Mapping[str, object], types: list[ArrayType]
    ) -> list[Value]:
        """The call's results, or none if it stays as it is."""
        if (expansion := self._expansions.get(op)) is None:
            return []
        kwargs = {name: item for name, item in kwargs.items() if item is not NO_VALUE}
        # Widths, counts and the like must be known, which they are if they are constants.
        for read in (self._symbolic, self._plain_if_constant):
            rest, options = map_values((args[1:], kwargs), read)
            try:
                result = expansion(*map_values(args[:1], self._symbolic), *rest, **options)
            except (NotImplementedError, TypeError):
                continue
            if result is NotImplemented:
                break
            results = result if isinstance(result, list | tuple) else [result]
            return [self._conformed(*pair) for pair in zip(results, types, strict=True)]
        return []

    def _symbolic(self, value: Value) -> Symbolic:
        return Symbolic(value, self._call)

    def _plain_if_constant(self, value: Value) -> Array:
        if self.graph.nodes[value.node].op == CONSTANT and value.node in self.graph.arrays:
            return self.graph.arrays[value.node]
        return self._symbolic(value)

    def _conformed(self, result: Array, observed: ArrayType) -> Value:
        result = array_of(result).astype(observed.dtype).reshape(observed.shape)
        return self._value(np.asarray(result) if isinstance(result, np.generic) else result)

    def _value(self, leaf: Any) -> Any:
        if isinstance(leaf, Symbolic):
            return leaf.value
        if type(leaf) is np.ndarray:
            return self.leaf(CONSTANT, dialect_named("numpy").type_of(leaf), array=leaf)
        return leaf

    def _call(self, op: str, /, *args: Any, **kwargs: Any) -> Array:
        args, kwargs = map_leaves((args, kwargs), self._value)
        types = self.infer(op, args, kwargs)
        made = self.expanded(op, args, kwargs, types) or self.call(op, args, kwargs, types)
        results = [self._symbolic(value) for value in made]
        return results[0] if len(results) == 1 else results
