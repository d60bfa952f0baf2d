"""A traced method as lowering sees it: its program, and how calls map onto that program."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from jitviz.dialects import dialect_named, op_info, overlap_groups, plain
from jitviz.errors import RETRACE, LoweringError, ReplayError, refused_at
from jitviz.ir import CONSTANT, PARAMETER, Array, Form, GraphBuilder, Kind, Node, Value
from jitviz.ir.nesting import all_nodes, nodes_inside
from jitviz.ir.passes import live_ids, needed_nodes
from jitviz.lite import checks, sizes
from jitviz.lite.calling import OTHER_SHAPES, OTHER_SIZES
from jitviz.lite.manifest import Check, SizeLimits
from jitviz.lowering.core import obstacles
from jitviz.lowering.core.program import Program, as_numpy, in_library
from jitviz.runtime.calling import BoundCall, CallingConvention
from jitviz.runtime.inputs import check_array
from jitviz.runtime.interpreter import Arrays, Hooks, Interpreter, check_guard, refusal
from jitviz.runtime.onnx_calling import OnnxConvention

# Whether they are recorded as a view or a copy depends on strides.
_LAYOUT_OPS = ("input", "clone", "reshape", "ravel", "asarray", "ascontiguousarray")


class LoweredConvention(CallingConvention):
    """A back end gets dense copies, so most programs take arrays with any strides.

    `live` are the nodes that run at each call.
    """

    def __init__(self, traced: CallingConvention, live: list[Node]) -> None:
        graph = traced.graph
        addressed = {n.operands[0].buffer for n in live if op_info(n.op).gives_offset(n)}
        super().__init__(graph, traced.state, traced.fallback, frozen=True, addressed=addressed)
        # Only a write, or an op that addresses memory, can tell a view from a copy.
        makers = [graph.nodes[value.buffer.node].op for node in live for value in node.writes]
        may_be_view = any(part in _LAYOUT_OPS for op in makers for part in op.split("."))
        self._strides_matter = may_be_view or any(n.after or "as_strided" in n.op for n in live)
        self._without_layouts = replace(graph, layouts={})

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> BoundCall:
        try:
            call = super().bind(args, kwargs)
        except ReplayError as error:
            is_of_shape = str(error).startswith("the shape of argument")
            error.args = (
                str(error).replace(RETRACE, OTHER_SIZES if is_of_shape else OTHER_SHAPES),
            )
            raise
        if self.written and not self.graph.layouts:  # so nothing has checked their aliasing
            for group in overlap_groups([call.arrays[value] for value in self.inputs]):
                shared = [self.inputs[index] for index, _ in group]
                if shared[1:] and (written := set(shared).intersection(self.written)):
                    label = self.graph.nodes[written.pop().node].label
                    raise ReplayError(
                        f"argument {label} is written, and overlaps another. Pass a copy."
                    )
        return call

    def _check(self, node: Node, array: Array) -> None:
        if not self._strides_matter:
            check_array(self._without_layouts, node, array)
            return
        super()._check(node, array)
        # NumPy's `reshape` and `ravel` give a view for some strides, and a copy for others.
        traced, data = self.graph.layouts.get(node.id), plain(array)
        if traced and isinstance(data, np.ndarray) and data.size:
            axes = zip(traced.strides, data.strides, data.shape, strict=True)
            if any(was != now and length > 1 for was, now, length in axes):
                raise ReplayError(
                    f"argument {node.label} had the strides {traced.strides} when traced, and has "
                    f"{data.strides} now, which matters to a program that writes. {RETRACE}"
                )


class FrozenMethod:
    """Freezes the weights as they are now. Node `n` of `graph` has the handle `first + n`.

    `traced` is how its replay is called. `state` holds the names of the weights that any method of
    the module reads. With any `reasons`, it cannot be lowered. A graph with dynamic axes has
    `limits`, with node ids for handles.
    """

    def __init__(
        self,
        traced: CallingConvention,
        first: int,
        state: Collection[str],
        limits: SizeLimits | None = None,
    ) -> None:
        graph = self.graph = traced.graph
        self.first = first
        needed = needed_nodes(graph, graph.returned)
        live = live_ids(needed, obstacles.unfolded(graph, needed))
        running = [node for node in needed if node.id in live]
        self.is_onnx = isinstance(traced, OnnxConvention)
        self._convention = (
            OnnxConvention(graph, frozen=True)
            if self.is_onnx
            else LoweredConvention(traced, running)
        )
        self._nodes = all_nodes(graph)
        self._handles = {node: handle for handle, node in enumerate(self._nodes, first)}
        self.reasons = obstacles.find(graph, needed, live, state)
        folded = [n for node in needed if node.id not in live for n in (node, *nodes_inside(node))]
        folded += [n for node in running for n in nodes_inside(node) if n.kind is Kind.CONSTANT]
        self.folded = {self._handles[node] for node in folded}
        self.weights: Arrays = {
            node.outputs[0]: graph.arrays[node.id]
            for node in graph.parameters
            if node.id in graph.arrays
        } | traced.state.revisit().arrays()
        self.written = [value for value in self._convention.written if value.base is None]
        outputs = [*graph.returned, *self.written]
        self.program = self._build(needed, live, outputs)
        if limits:
            own = [structs.replace(item, handle=first + item.handle) for item in limits.conditions]
            self.program.limits = structs.replace(limits, conditions=own)
            self._convention.is_exported = limits.is_exported  # `dynamic=` looks at every size
        self._inputs = [(node.label, node.outputs[0].type.shape) for node in graph.inputs]
        positions = {value: index for index, value in enumerate(self.program.graph.outputs)}
        self.positions = {value: positions[self.values[value]] for value in outputs}

    def node_of(self, handle: int) -> Node:
        return self._nodes[handle - self.first]

    def _build(self, needed: list[Node], live: set[int], results: list[Value]) -> Program:
        """Past an obstacle the program cannot run, but shows a back end what else it lacks."""
        builder = GraphBuilder(self.graph)
        self.values = builder.values  # from those of `graph` to the program's
        blocked = {node.id for node, _ in self.reasons}
        running = [node for node in needed if node.id in live and node.kind is not Kind.INPUT]
        operands = [*(value for node in running for value in node.operands), *results]
        boundary = list(dict.fromkeys(value for value in operands if value.node not in live))
        constants = {} if blocked else self._fold(needed, live, boundary)
        for value in self._convention.inputs:
            builder.as_input(value)
        for value in boundary:
            if value in constants:
                builder.as_constant(value, constants[value])
            elif value.type.form is not Form.GENERATOR:
                builder.as_input(value)
        guards = []
        for node in running:
            if node.id in blocked:
                for value in node.outputs:
                    builder.as_input(value)
            elif node.kind is not Kind.GUARD:
                builder.copy(node, op_info(node.op).initialised)
            elif not obstacles.always_holds(self.graph, node):
                guards.append((node, [_snapshot(builder, value, node) for value in node.args]))
        read = [value for _, values in guards for value in values]
        graph = builder.finish([*(builder.values[value] for value in results), *read])
        outputs = graph.outputs
        if not outputs and not blocked:
            raise LoweringError(f"{graph.name} returns and writes no array: nothing is left to run")
        found = [self._check(node, list(map(outputs.index, values))) for node, values in guards]
        inner = [self._handles[node] for node in all_nodes(graph)[len(graph) :]]
        return Program(graph, [*(self.first + origin for origin in builder.origins), *inner], found)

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
                    mend = "Load it with weights=True to lower it." if self.is_onnx else mend
                    raise refusal(node, f"the weight {node.label} is not at hand", mend)
                check_array(self.graph, node, self.weights[value])
                arrays[value] = dialect_named(value.type.library).alias(self.weights[value])
        Interpreter(self.graph, wanted, nodes).run(arrays, Hooks(after=_zero_if_uninitialised))
        for value in wanted:
            if self.graph.nodes[value.buffer.node].op in (PARAMETER, CONSTANT):
                arrays[value] = dialect_named(value.type.library).copy(arrays[value])
        return arrays

    def bind(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[np.ndarray], Callable[[Sequence[np.ndarray]], object]]:
        """Check a call. Returns a back end's inputs, and what makes the result of its outputs."""
        call, inputs = self._convention.bind(args, kwargs), self._convention.inputs

        def finish(outputs: Sequence[np.ndarray]) -> object:
            self.check_guards(outputs)  # before any argument is changed
            made = [v for v in self.positions if v in self.written or v not in call.arrays]
            return call.finish_with({v: in_library(v, outputs[self.positions[v]]) for v in made})

        if self.is_onnx:
            return [as_numpy(value, call.arrays[value]) for value in inputs], finish
        arrays = [dialect_named(v.type.library).escape(call.arrays[v]) for v in inputs]
        if self.program.limits:
            self.check_sizes(self.sizes_of(arrays))
        return arrays, finish

    def sizes_of(self, inputs: Sequence[np.ndarray]) -> sizes.Sizes:
        return sizes.of_inputs(self._inputs, inputs)

    def check_sizes(self, found: sizes.Sizes) -> None:
        if broken := self.program.limits and sizes.first_broken(self.program.limits, found):
            node = self.node_of(broken.handle)
            raise refused_at(node.id, sizes.refusal(broken, found, str(node.stack or "")))

    def check_guards(self, outputs: Sequence[np.ndarray]) -> None:
        for check, found in checks.failures(self.program.checks, outputs):
            answer = tuple(found) if check.reading == "shape" else found
            check_guard(self.node_of(check.handle), answer)


def _snapshot(builder: GraphBuilder, value: Value, guard: Node) -> Value:
    """A copy of `value` as `guard` saw it, made by an op that stands in for `guard`."""
    builder.move_to(guard)
    op = dialect_named(value.type.library).copy_op
    copy = builder.add(op, (builder.values[value],), types=[value.type._replace(form=Form.ARRAY)])
    return copy.outputs[0]


def _zero_if_uninitialised(node: Node, arrays: Arrays) -> None:
    """Uninitialised memory would count as error, and as overflow."""
    if op_info(node.op).is_uninitialised:
        with suppress(RuntimeError):  # PyTorch fills none whose elements overlap
            arrays[node.outputs[0]][...] = 0
