"""Handing part of a step to another back end, as an IR graph.

The back end gets ops with no side effects. Writes, views that outlive the step, and whatever it
refuses stay with NumPy, which goes on from the back end's results.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jitviz.dialects.numpy.dialect import array_type
from jitviz.dialects.numpy.result_types import elementwise_ufunc
from jitviz.errors import JitvizError
from jitviz.ir import INPUT, Array, ArrayType, Form, Graph, GraphBuilder, Value, map_leaves
from jitviz.trie import counters
from jitviz.trie.lazy import rules
from jitviz.trie.lazy.base import LazyOp
from jitviz.trie.lazy.plan import Ops, Plan, compile_plan, needed_ops
from jitviz.trie.op import ScalarInput

# From the arrays of `graph.inputs` to new arrays for `graph.outputs`. It may raise `JitvizError`.
Kernel = Callable[[list[np.ndarray]], list[np.ndarray]]
Backend = Callable[[Graph], Kernel]
Position = tuple[int, int]  # a pending op's position, and the operand's among its own
Given = Sequence[Sequence[Array]]  # the operands of each pending op
Started = tuple[Plan, list[Array]]  # the plan for the rest of a step, and its first slots

_RUNS, _FALLBACKS = counters.tally("BackendRuns"), counters.tally("BackendFallbacks")


class Refused(Exception):
    """A back end cannot run these nodes; or, with none, this graph."""

    def __init__(self, node_ids: Sequence[int] = ()) -> None:
        self.node_ids = node_ids


class _Split(NamedTuple):
    offloaded: list[int]  # positions of ops
    results: list[Value]
    absorbed: set[int]  # writes to temporaries, which the graph has as plain ops


def _split(ops: Ops, held: Sequence[Value], refused: set[int]) -> _Split:
    needed = needed_ops(ops, held)
    pending = {value for position in needed for value in ops[position].outputs}
    inside: dict[Value, LazyOp] = {}
    private: set[Value] = set()  # new arrays that only the graph's ops have read, with no views
    eligible, absorbed = [], set()
    for position in needed:
        op = ops[position]
        fits = position not in refused and pending.intersection(op.sources) <= inside.keys()
        if op.writes:
            if not (fits and op.writes[0] in private and _is_plain_update(op)):
                break
            absorbed.add(position)
        if not fits or not op.fresh:
            private.difference_update(op.sources)
        if fits:
            eligible.append(position)
            inside.update(dict.fromkeys(op.outputs, op))
            private.update(op.outputs if op.fresh else ())
    wanted, results = set(held), []
    for position in reversed(needed):
        op = ops[position]
        if op.fresh and op.outputs and op.outputs[0] in inside:
            results += [value for value in op.outputs if value in wanted]
        elif position not in absorbed and (op.writes or not wanted.isdisjoint(op.outputs)):
            wanted.update(op.sources)
    wanted, offloaded = set(results), []
    for position in reversed(eligible):
        if not wanted.isdisjoint((*ops[position].outputs, *ops[position].writes)):
            wanted.update(ops[position].sources)
            offloaded.append(position)
    return _Split(offloaded[::-1], results, absorbed)


def _is_plain_update(op: LazyOp) -> bool:
    """Whether the op without its `out` gives an array of the very same type."""
    ufunc = elementwise_ufunc(op.op)
    if ufunc is None or list(op.kwargs) != ["out"]:
        return False
    results = rules.infer(op.op, ufunc, op.args, {}, writes=False)
    return results is not None and results.types == [op.writes[0].type]


class _StepGraph:
    """Floats are baked in, so that a back end can fuse around them, but for those in `varying`."""

    def __init__(self, ops: Ops, split: _Split, given: Given, varying: set[Position]) -> None:
        self._builder = GraphBuilder("step")
        self.positions: dict[int, int] = {}  # of each op's node
        self.feeds: list[tuple[Position, str]] = []  # for each input, with its dtype
        self.repeats: list[tuple[Position, Position]] = []  # taken to be one array
        self.baked: dict[Position, str] = {}
        self._varying = varying
        self._values: dict[Value, Value] = {}
        self._first_use: dict[Value, Position] = {}
        for position in split.offloaded:
            self._add(position, ops[position], given[position])
        self.graph = self._builder.finish(self._values[value] for value in split.results)

    def _add(self, position: int, op: LazyOp, given: Sequence[Array]) -> None:
        numbers = iter(range(len(given)))

        def convert(leaf: object) -> object:
            if type(leaf) not in (Value, ScalarInput):
                return leaf
            number = next(numbers)
            if type(leaf) is Value:
                return self._array(leaf, (position, number))
            if (position, number) not in self._varying:
                self.baked[position, number] = repr(given[number])
                return given[number]
            # A Python float takes the precision of the arrays that it meets.
            arrays = [value.type.dtype for value in op.operands if value.type.dtype != "bool"]
            dtype = np.result_type(*arrays, given[number])
            return self._input(array_type(dtype, (), Form.SCALAR), (position, number))

        self._builder.stack = op.stack
        args, kwargs = map_leaves(op.args, convert), {} if op.writes else op.kwargs
        made = op.writes or op.outputs
        node = self._builder.add(op.op, args, kwargs, [value.type for value in made])
        self.positions[node.id] = position
        self._values.update(zip(made, node.outputs, strict=True))

    def _array(self, value: Value, operand: Position) -> Value:
        if value in self._first_use:
            self.repeats.append((self._first_use[value], operand))
        elif value not in self._values:
            self._first_use[value] = operand
            self._values[value] = self._input(value.type, operand)
        return self._values[value]

    def _input(self, kind: ArrayType, operand: Position) -> Value:
        self.feeds.append((operand, kind.dtype))
        return self._builder.leaf(INPUT, kind)


class Offload:
    """One plan's share for a back end, compiled when it first runs."""

    def __init__(self, backend: Backend, ops: Ops, held: Sequence[Value]) -> None:
        self._backend, self._ops, self._held = backend, ops, held
        self._refused: set[int] = set()
        self._varying: set[Position] = set()
        self._compiled: tuple[_StepGraph, Kernel, Plan] | None = None
        self._is_unsupported = False

    def run(self, given: Given) -> Started | None:
        """Returns None to leave all to NumPy."""
        if self._compiled:
            baked = self._compiled[0].baked.items()
            if changed := {(at, n) for (at, n), text in baked if repr(given[at][n]) != text}:
                self._varying |= changed
                self._compiled = None
        while not self._compiled and not self._is_unsupported:
            self._compile(given)
        started = self._compiled and self._call(*self._compiled, given)
        (_RUNS if started else _FALLBACKS)[0] += 1
        return started

    def _compile(self, given: Given) -> None:
        split = _split(self._ops, self._held, self._refused)
        step = _StepGraph(self._ops, split, given, self._varying)
        try:
            if not split.results:
                raise Refused
            kernel = self._backend(step.graph)
        except Refused as refusal:
            named = set(refusal.node_ids)
            # For an input that it cannot take, those that read it.
            readers = [node.id for node in step.graph.nodes if named.intersection(node.inputs)]
            blamed = named.intersection(step.positions) or readers
            self._refused.update(step.positions[node_id] for node_id in blamed)
            self._is_unsupported = not blamed
        else:
            rest = compile_plan(self._ops, self._held, split.results, split.absorbed)
            self._compiled = step, kernel, rest

    def _call(self, step: _StepGraph, kernel: Kernel, rest: Plan, given: Given) -> Started | None:
        if any(given[a][m] is not given[b][n] for (a, m), (b, n) in step.repeats):
            return None  # copies of an array that plain code could change
        arrays = [np.asarray(given[at][n], dtype, order="C") for (at, n), dtype in step.feeds]
        try:
            results = kernel(arrays)
        except JitvizError:
            return None  # NumPy will raise its own error, with the line
        pairs = zip(results, step.graph.side_results.values(), strict=True)
        return rest, [data[()] if value.type.form is Form.SCALAR else data for data, value in pairs]
