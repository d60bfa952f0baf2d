"""A traced method as lowering sees it: its program, and how calls map onto that program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named, plain
from jitviz.errors import LoweringError, ReplayError
from jitviz.ir import CONSTANT, PARAMETER, Form, Graph, Kind, Node, Value
from jitviz.ir.tree import tree_values
from jitviz.lite import checks
from jitviz.lite.calling import OTHER_SHAPES
from jitviz.lite.manifest import Check
from jitviz.lowering import obstacles
from jitviz.lowering.copier import Copier
from jitviz.lowering.folding import live_ids, needed_nodes
from jitviz.lowering.program import Program, escaped, in_library
from jitviz.runtime.inputs import bind_arguments, check_aliasing, check_array
from jitviz.runtime.interpreter import Arrays, Interpreter, check_guard, refusal
from jitviz.runtime.replay import check_replayable
from jitviz.runtime.surroundings import Surroundings
from jitviz.runtime.trees import RETRACE, Binding

# Whether they are recorded as a view or a copy depends on strides.
_LAYOUT_OPS = ("input", "clone", "reshape", "ravel", "asarray", "ascontiguousarray")
# Uninitialised memory would count as error, and as overflow.
_EMPTY = ("numpy.empty", "aten.empty", "aten.new_empty")
_ZEROED = {
    "numpy.empty_like": "numpy.zeros_like",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}


class Source:
    """Freezes the weights as they are now. Node `n` of `graph` has the handle `first + n`.

    `fallback` gives an input that a call may leave out. `state` holds the names of the weights
    that any method of the module reads. With any `reasons`, it cannot be lowered.
    """

    def __init__(
        self,
        graph: Graph,
        first: int = 0,
        surroundings: Surroundings | None = None,
        fallback: Callable[[Node], Any] | None = None,
        state: Collection[str] = (),
    ) -> None:
        check_replayable(graph)
        self.graph = graph
        self.first = first
        self._fallback = fallback
        self._inputs = graph.inputs
        trees = [graph.result, *graph.updates]
        results = list(dict.fromkeys(value for tree in trees for _, value in tree_values(tree)))
        needed = needed_nodes(graph, results)
        live = live_ids(needed)
        self.reasons = obstacles.find_obstacles(graph, needed, live, results)
        self.reasons += obstacles.rebound_state(graph, state)
        self.folded = {first + node.id for node in needed if node.id not in live}
        outside = surroundings.revisit().arrays() if surroundings else {}
        self.weights: Arrays = {
            node.outputs[0]: graph.arrays[node.id]
            for node in graph.parameters
            if node.id in graph.arrays
        } | outside
        written = {value.buffer for node in needed for value in node.writes}
        self.written = [node.outputs[0] for node in self._inputs if node.outputs[0] in written]
        self._addressed = {
            node.operands[0].buffer
            for node in needed
            if node.op.startswith("aten.as_strided.") and node.args[3:] not in ((), (None,))
        }
        self._strides_matter = _strides_matter(graph, [n for n in needed if n.id in live])
        self._loose = replace(graph, layouts={})
        copier = Copier(graph)
        self.program = self._build(copier, needed, live, [*results, *self.written])
        self.values = copier.values
        positions = {value: index for index, value in enumerate(self.program.graph.outputs)}
        self.positions = {
            value: positions[self.values[value]] for value in [*results, *self.written]
        }

    def node_of(self, handle: int) -> Node:
        return self.graph.nodes[handle - self.first]

    def _build(
        self, copier: Copier, needed: list[Node], live: set[int], results: list[Value]
    ) -> Program:
        """Past an obstacle the program cannot run, but shows a back end what else it lacks."""
        blocked = {node.id for node, _ in self.reasons}
        running = [node for node in needed if node.id in live and node.kind is not Kind.INPUT]
        operands = [*(value for node in running for value in node.operands), *results]
        boundary = list(dict.fromkeys(value for value in operands if value.node not in live))
        constants = {} if blocked else self._fold(needed, live, boundary)
        for node in self._inputs:
            copier.input(node.outputs[0])
        for value in boundary:
            if value in constants:
                copier.constant(value, constants[value])
            elif value.type.form is not Form.GENERATOR:
                copier.input(value)
        guards = []
        for node in running:
            if node.id in blocked:
                for value in node.outputs:
                    copier.input(value)
            elif node.kind is not Kind.GUARD:
                copier.op(replace(node, op=_ZEROED[node.op]) if node.op in _ZEROED else node)
            elif not obstacles.always_holds(self.graph, node):
                guards.append((node, [copier.snapshot(value, node) for value in node.args]))
        read = [value for _, values in guards for value in values]
        graph = copier.finish([*(copier.values[value] for value in results), *read])
        outputs = graph.outputs
        if not outputs and not blocked:
            raise LoweringError(f"{graph.name} returns and writes no array: nothing is left to run")
        found = [self._check(node, list(map(outputs.index, values))) for node, values in guards]
        return Program(graph, [self.first + origin for origin in copier.origins], found)

    def _check(self, guard: Node, positions: list[int]) -> Check:
        expected: Any = list(guard.expected) if type(guard.expected) is tuple else guard.expected
        reading: Any = obstacles.reading_of(guard)
        return Check(self.first + guard.id, reading, positions, expected)

    def _fold(self, needed: list[Node], live: set[int], wanted: list[Value]) -> Arrays:
        nodes = [node for node in needed if node.id not in live]
        arrays = {}
        for node in nodes:
            if node.op == PARAMETER:
                value = node.outputs[0]
                if value not in self.weights:
                    mend = "Save the trace with weights=True to lower it."
                    raise refusal(node, f"the weight {node.label} is not at hand", mend)
                check_array(self.graph, node, self.weights[value])
                arrays[value] = dialect_named(value.type.library).alias(self.weights[value])
        interpreter = Interpreter(self.graph, wanted, nodes)
        with interpreter.settings():
            for node in interpreter.iterate(arrays):
                if node.op.startswith(_EMPTY):
                    with suppress(RuntimeError):  # PyTorch fills none whose elements overlap
                        arrays[node.outputs[0]][...] = 0
        for value in wanted:
            if self.graph.nodes[value.buffer.node].op in (PARAMETER, CONSTANT):
                arrays[value] = dialect_named(value.type.library).copy(arrays[value])
        return arrays

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Check a call against what was traced."""
        graph = self.graph
        try:
            binding = bind_arguments(graph, args, kwargs, partial=self._fallback is not None)
            for value in binding.arrays.keys() & self.weights.keys():
                if binding.arrays[value] is not self.weights[value]:
                    label = graph.nodes[value.node].label
                    raise ReplayError(f"an argument was also {label} when traced. {RETRACE}")
            arrays: Arrays = {}
            for node in self._inputs:
                arrays[node.outputs[0]] = array = self._array_for(node, binding, arrays)
                strict = graph if self._strides_matter else self._loose
                check_array(strict, node, array, offsets_matter=node.outputs[0] in self._addressed)
                if self._strides_matter:
                    _check_order(graph, node, array)
            if len(arrays) > 1:
                check_aliasing(graph, arrays, writes=bool(self.written))
        except ReplayError as error:
            error.args = (str(error).replace(RETRACE, OTHER_SHAPES),)
            raise
        return Call(self, binding, arrays)

    def _array_for(self, node: Node, binding: Binding, earlier: Arrays) -> Any:
        value, layout = node.outputs[0], self.graph.layouts.get(node.id)
        if value in binding.arrays:
            return binding.arrays[value]
        if layout and layout.repeats is not None:
            return earlier[self.graph.nodes[layout.repeats].outputs[0]]
        if self._fallback:
            return self._fallback(node)
        raise ReplayError(f"the input {node.label} is missing")

    def check_guards(self, outputs: Sequence[np.ndarray]) -> None:
        for check in self.program.checks:
            found = checks.read(check, outputs)
            if not checks.holds(check, found):
                answer = tuple(found) if check.reading == "shape" else found
                check_guard(self.node_of(check.handle), answer)


def _strides_matter(graph: Graph, live: Sequence[Node]) -> bool:
    """Only a write, or an op that addresses memory, can tell a view from a copy."""
    makers = [graph.nodes[value.buffer.node].op for node in live for value in node.writes]
    return any(node.after or "as_strided" in node.op for node in live) or any(
        part in _LAYOUT_OPS for op in makers for part in op.split(".")
    )


def _check_order(graph: Graph, node: Node, array: Any) -> None:
    """NumPy's `reshape` and `ravel` give a view for some strides, and a copy for others."""
    traced, data = graph.layouts.get(node.id), plain(array)
    if traced and isinstance(data, np.ndarray) and data.size:
        axes = zip(traced.strides, data.strides, data.shape, strict=True)
        if any(was != now and length > 1 for was, now, length in axes):
            raise ReplayError(
                f"argument {node.label} had the strides {traced.strides} when traced, and has "
                f"{data.strides} now, which matters to a program that writes. {RETRACE}"
            )


class Call:
    """One checked call: `numpy_inputs` go to a back end, and `finish` takes what comes back."""

    def __init__(self, source: Source, binding: Binding, arrays: Arrays) -> None:
        self._source = source
        self._binding = binding
        self._arrays = arrays

    def numpy_inputs(self) -> list[np.ndarray]:
        return [escaped(value, array) for value, array in self._arrays.items()]

    def finish(self, outputs: Sequence[np.ndarray]) -> Any:
        """Check the guards, and only then change the arguments and build the result."""
        source, binding = self._source, self._binding
        source.check_guards(outputs)
        arrays = {value: in_library(value, outputs[at]) for value, at in source.positions.items()}
        for value in source.written:
            dialect_named(value.type.library).assign(self._arrays[value], arrays[value])
        arrays |= self._arrays
        for branch in source.graph.updates:
            if branch.index in binding.containers:
                binding.update(branch, arrays)
        result = source.graph.result
        return None if result is None else binding.build(result, arrays)
