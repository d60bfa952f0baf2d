"""The pass that rewrites NumPy's many functions in terms of a few."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitviz.ir import CONSTANT, ArrayType, Kind, Node, Value, map_leaves, map_values
from jitviz.runtime.pure import arithmetic, products, reductions, searching, shapes, solving
from jitviz.runtime.pure.builder import Builder, Pure, arguments_of
from jitviz.runtime.pure.symbolic import EXPANSIONS, NO_VALUE, Expansion, Symbolic, array_of

__all__ = ["arithmetic", "expand", "products", "reductions", "searching", "shapes", "solving"]


def expand(
    pure: Pure,
    keeps: Callable[[str], bool],
    skips: Callable[[Node], bool],
    expansions: Mapping[str, Expansion] = EXPANSIONS,
) -> Pure:
    """Expand every op that has an expansion, unless the caller `keeps` it or `skips` the node.

    Expansions fix the shapes that were traced. An op with an option that its expansion lacks stays.
    """
    expander = _Expander(pure, {op: f for op, f in expansions.items() if not keeps(op)})
    builder = expander.builder
    renamed: dict[Value, Value] = {}
    for node in pure.graph.nodes:
        builder.begin(node, pure.sources[node.id])
        types = [value.type for value in node.outputs]
        made = None
        if node.kind is Kind.OP and node.op in expansions and not skips(node):
            made = expander.expanded(node.op, *arguments_of(node, renamed.__getitem__), types)
        made = made or builder.copy(node, pure.graph, renamed.__getitem__)
        renamed.update(zip(node.outputs, made, strict=True))
    result = builder.pure
    result.values = {old: renamed[new] for old, new in pure.values.items()}
    result.final = {old: renamed[new] for old, new in pure.final.items()}
    result.effects = [(source, renamed[value]) for source, value in pure.effects]
    result.problems = list(pure.problems)
    return builder.finish()


class _Expander:
    def __init__(self, pure: Pure, expansions: Mapping[str, Expansion]) -> None:
        self.builder = Builder(pure.graph)
        self._expansions = expansions

    def expanded(
        self, op: str, args: Any, kwargs: Mapping[str, Any], types: Sequence[ArrayType]
    ) -> Sequence[Value] | None:
        expansion = self._expansions.get(op)
        if expansion is None:
            return None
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
        return None

    def _symbolic(self, value: Value) -> Symbolic:
        return Symbolic(value, self._call)

    def _plain_if_constant(self, value: Value) -> Any:
        graph = self.builder.pure.graph
        if graph.nodes[value.node].op == CONSTANT and value.node in graph.arrays:
            return graph.arrays[value.node]
        return self._symbolic(value)

    def _conformed(self, result: Any, observed: ArrayType) -> Value:
        result = array_of(result).astype(observed.dtype).reshape(observed.shape)
        return self._value(np.asarray(result) if isinstance(result, np.generic) else result)

    def _value(self, leaf: Any) -> Any:
        if isinstance(leaf, Symbolic):
            return leaf.value
        return self.builder.constant(leaf) if type(leaf) is np.ndarray else leaf

    def _call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), self._value)
        types = self.builder.infer(op, args, kwargs)
        made = self.expanded(op, args, kwargs, types) or self.builder.add(op, args, kwargs, types)
        results = [Symbolic(value, self._call) for value in made]
        return results[0] if len(results) == 1 else results
