"""The value of any handle in one call, in the lowered module and in the source."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from jitviz.dialects import dialect_named, op_info, plain
from jitviz.errors import UsageError
from jitviz.ir import Array, Kind, Node, Value
from jitviz.lowering.core.accuracy import distance, to_half
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.program import copied, in_library, is_native
from jitviz.lowering.debug.comparison import Values, source_run
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Interpreter, Step


@dataclass(eq=False)
class CallValues:
    """`lowered` and `source` are keyed by the program's values."""

    method: FrozenMethod
    inputs: Inputs
    lowered: dict[Value, np.ndarray] = field(default_factory=dict)

    @cached_property
    def source(self) -> Values:
        return source_run(self.method.program, self.inputs, self.method.check_guards)[0]

    def made(self, handle: int) -> list[bool]:
        """For each output, whether a kernel has given it. Any other has to be worked out."""
        outputs = self.method.node_of(handle).outputs
        return [self.method.values.get(value, value) in self.lowered for value in outputs]

    def of(self, handle: int, *, lowered: bool) -> object:
        node = self.method.node_of(handle)
        if node.kind is Kind.GUARD:
            return node.expected
        if not node.outputs:
            raise UsageError(f"handle {handle} ({node.op}) has no value")
        made, inner = self.lowered if lowered else self.source, self.method.program.inner
        if handle - self.method.first < len(self.method.graph):
            arrays = self._arrays(node, {v: array for v, array in made.items() if v not in inner})
        elif not (arrays := {v: _shown(v, made[v]) for v in node.outputs if v in made}):
            raise UsageError(
                f"handle {handle} lies in a subgraph, and has no value in this call: its body did "
                "not run, or no kernel gives it"
            )
        given = [value for value in node.outputs if value in arrays]
        found = [plain(dialect_named(v.type.library).copy(arrays[v])) for v in given]
        return found[0] if len(found) == 1 else tuple(found)

    def _arrays(self, target: Node, made: Values) -> Arrays:
        """A value that was fused, folded or removed is worked out from those around it."""
        method, graph, program = self.method, self.method.graph, self.method.program
        given = {program.graph.nodes[at].outputs[0]: a for at, a in program.graph.arrays.items()}
        given |= program.enter(self.inputs)
        known = method.weights | {v: given[new] for v, new in method.values.items() if new in given}
        seen = {v: made[new] for v, new in method.values.items() if new in made}
        reached = max(map(program.handle_of, made), default=-1)  # how far the call has come
        exact = {v: _shown(v, copied(seen[v])) for v in target.outputs if v in seen}
        # Memory that is written is followed from its making, so that its views are views again.
        writers: dict[Value, list[Node]] = {}
        for node in graph.nodes[: target.id + 1]:
            for value in node.writes:
                writers.setdefault(value.buffer, []).append(node)
        written = set(writers)
        arrays: Arrays = {}
        nodes: dict[int, Node] = {}
        pending = [value for value in target.outputs if value not in exact]
        while pending:
            value = pending.pop()
            node = graph.nodes[value.node]
            for writer in writers.pop(value.buffer, ()):
                nodes[writer.id] = writer
                pending += writer.operands
            if value in seen and not (value.base and value.buffer in written):
                arrays[value] = in_library(value, copied(seen[value]))
            elif value in known:
                arrays[value] = dialect_named(value.type.library).copy(known[value])
            elif value in method.values and node is not target and method.first + node.id > reached:
                raise UsageError(f"handle {method.first + target.id} has not run yet")
            elif node.id not in nodes:
                nodes[node.id] = node
                pending += node.operands
        in_order = [nodes[node_id] for node_id in sorted(nodes)]
        hooks = Hooks(around=partial(_with_any_strides, written))
        return Interpreter(graph, target.outputs, in_order).run(arrays, hooks) | exact


def _shown(value: Value, data: np.ndarray) -> Array:
    """What a file declares in fp16 may have been computed in fp32, and be too large for fp16."""
    is_half = value.type.dtype == "float16" and is_native(value)
    return data if is_half and distance(to_half(data), data).nonfinite else in_library(value, data)


def _with_any_strides(written: set[Value], step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
    """A back end's values do not have the traced strides, so a view may have to be a copy."""
    if op_info(step.node.op).copying and step.node.outputs[0].buffer not in written:
        step = replace(step, function=lambda array, shape: array.reshape(shape))
    evaluate(step, arrays)
