"""Gradients of a traced NumPy call, recorded as stage 1.

They are taken of the graph without its writes, so the program's own arrays are never touched.
"""

from typing import Any

import numpy as np

from jitviz.capture.recorder import THREAD, Recorder
from jitviz.dialects import op_info
from jitviz.dialects.numpy import effects
from jitviz.dialects.numpy.capture.calls import apply
from jitviz.dialects.numpy.capture.memory import owner_of
from jitviz.dialects.numpy.capture.traced import wrap
from jitviz.errors import UsageError
from jitviz.ir import CONSTANT, Array, Kind, Node, Value
from jitviz.ir.passes import nodes_behind
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Interpreter, Step
from jitviz.traces.progress import OutputEdge, VariableFlags
from jitviz.transforms import FunctionalGraph, expand, remove_writes
from jitviz.transforms.derivatives import RULES, activity
from jitviz.transforms.derivatives.cotangents import Cotangents, picks_once
from jitviz.transforms.derivatives.leaks import first_leak
from jitviz.transforms.derivatives.table import Shares
from jitviz.transforms.functional import arguments_of, dtype_of, function_of, shape_of
from jitviz.transforms.moves import MOVING, with_labels


def record(
    recorder: Recorder, outputs: list[Array], older: list[object], copies: dict[Value, Value]
) -> dict[str, Array]:
    """Record the gradient of the outputs' sum by each floating-point input and parameter.

    `older` has the settings that were there before the call, and `copies` the snapshots.
    """
    graph = recorder.graph
    leaves = [node for node in graph.nodes if _is_leaf(node)]
    if not leaves:
        raise UsageError(
            "backward=True found nothing to differentiate: "
            "no argument or parameter is a floating-point array"
        )
    results = [recorder.value_of(output) for output in outputs]
    functional = _simplified(recorder, leaves, results, older)
    backward = _Backward(recorder, functional, leaves)
    for outer in THREAD.recorders[: recorder.depth]:
        outer.obstruct("it did not see the NumPy backward pass of a trace inside it")
    state = recorder.state
    state.begin_backward()
    with np.errstate(all="ignore"):
        gradients = backward.run([functional.final[value] for value in results], copies)
    state.var_flags[1][0].extend(VariableFlags(True, False) for _ in outputs)
    state.var_flags[1][1].extend(VariableFlags(True, False) for _ in leaves)
    state.output_edges[1].extend(OutputEdge(node.id) for node in leaves)
    return gradients


def _is_leaf(node: Node) -> bool:
    if node.kind not in (Kind.INPUT, Kind.CONSTANT) or node.op == CONSTANT:
        return False
    return node.outputs[0].type.library == "numpy" and activity.is_inexact(node.outputs[0])


def _active(functional: FunctionalGraph, leaves: list[Node]) -> set[Value]:
    starts = [functional.values[node.outputs[0]] for node in leaves]
    return activity.active_values(functional.graph, starts)


def _simplified(
    recorder: Recorder, leaves: list[Node], results: list[Value], older: list[object]
) -> FunctionalGraph:
    graph = recorder.graph
    functional = remove_writes(graph, recorder.value_store.originals, results)
    for node_id, reason in functional.problems:
        node = graph.nodes[node_id]
        raise _refusal(node, f"at {node.op}, {reason}", "Work on a copy instead.")
    active = _active(functional, leaves)
    if leak := first_leak(functional, active, list(functional.final.values()), older):
        raise _refusal(
            leak[0],
            f"data left the trace through {leak[0].op}, and may be among the fixed numbers that "
            f"reach the result{f' at line {leak[1].user_site.line}' if leak[1].user_site else ''}",
            "Keep it in NumPy arrays and functions, or read it only after the result is computed.",
        )
    # From here on shapes are fixed, so a replay must check those that depend on the data.
    for node in list(graph.nodes):
        for value in node.outputs:
            if value.type.dynamic and functional.values[value] in active:
                with recorder.backward_of(node):
                    recorder.guard("python.shape", (value,), value.type.shape)
    return expand(functional, activity.NEEDED_EXPANSIONS, lambda n: active.isdisjoint(n.outputs))


def _refusal(node: Node, reason: str, mend: str = "") -> UsageError:
    lines = [f"backward=True cannot differentiate this: {reason}.", str(node.stack or ""), mend]
    return UsageError("\n".join(filter(None, lines)))


def _apply(recorder: Recorder, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record an op of a graph without writes, whether or not an argument is traced."""
    if not op.startswith("pure."):
        return apply(op, function_of(op), args, kwargs, recorder=recorder)
    op = op.replace("pure", "numpy", 1)
    args = (_apply(recorder, "numpy.copy", args[:1], {}), *args[1:])
    written = effects.written_by(op, args, kwargs)
    apply(op, function_of(op), args, kwargs, written=written, recorder=recorder)
    return args[0]


def _forward_values(
    recorder: Recorder, functional: FunctionalGraph, wanted: set[Value], copies: dict[Value, Value]
) -> Arrays:
    """A value that the program left intact is read where it is. Any other is computed again."""
    intact = {new: copies[old] for old, new in functional.values.items() if old in copies}
    intact |= {
        new: old
        for old, new in functional.values.items()
        if not recorder.is_stale(old) and old.type[1:3] == new.type[1:3]
    }
    nodes = nodes_behind(functional.graph, wanted, intact.__contains__)
    for node in nodes:
        if node.op != CONSTANT and (node.kind is not Kind.OP or op_info(node.op).is_random):
            reason = f"{node.label or node.op} was overwritten"
            raise _refusal(node, reason, "Write to a copy of it.")
    read = {*wanted, *(value for node in nodes for value in node.operands)}
    found = {value: intact[value] for value in read if value in intact}
    data = recorder.value_store.start(list(found.values())).finish()
    arrays = {value: wrap(recorder, data[old], old) for value, old in found.items()}
    for old in found.values():
        is_computed = recorder.graph.peek(old.buffer.node).kind is Kind.OP
        if is_computed and (owner := owner_of(data[old])) is not None:
            recorder.ledger.add_again(old.buffer, owner, owner.nbytes, len(recorder.graph))

    def recompute(step: Step, arrays: Arrays, _: Evaluate) -> None:
        with recorder.backward_of(recorder.graph.nodes[functional.origins[step.node.id]]):
            arrays.update(zip(step.node.outputs, _recomputed(recorder, step, arrays), strict=True))

    interpreter = Interpreter(functional.graph, wanted, nodes, nested=True)
    return interpreter.run(arrays, Hooks(around=recompute))


def _recomputed(recorder: Recorder, step: Step, arrays: Arrays) -> list[Array]:
    node = step.node
    if node.op == CONSTANT:
        array = np.array(step.args[0])
        return [wrap(recorder, array, recorder.constant(array))]
    result = _apply(recorder, node.op, *arguments_of(node, arrays.__getitem__))
    is_view = node.op == "numpy.getitem" and result._value.base
    if is_view and 4 * result.size < node.args[0].type.size:
        return [np.copy(result)]  # a small view would keep a whole version alive
    return list(result) if isinstance(result, tuple | list) else [result]


class _Backward:
    def __init__(self, recorder: Recorder, functional: FunctionalGraph, leaves: list[Node]) -> None:
        self._recorder, self._functional, self._leaves = recorder, functional, leaves
        self._active = active = _active(functional, leaves)
        self._cotangents = Cotangents()
        self._nodes: list[Node] = []  # last first
        reached = active.intersection(functional.final.values())
        for node in reversed(functional.graph.nodes):
            if node.kind is Kind.OP and not reached.isdisjoint(node.outputs):
                if node.op not in RULES and node.op not in MOVING:
                    raise self._no_rule(node)
                self._nodes.append(node)
                reached.update(active.intersection(node.operands))

    def _source(self, node_id: int) -> Node:
        return self._recorder.graph.nodes[self._functional.origins[node_id]]

    def _no_rule(self, node: Node, detail: object = None) -> UsageError:
        source = self._source(node.id)
        how = f" as it is called here ({detail})" if detail else ""
        reason = f"{source.op} has no derivative{how}"
        return _refusal(source, reason, "Write this step with other NumPy functions.")

    def run(self, results: list[Value], copies: dict[Value, Value]) -> dict[str, Array]:
        recorder, cotangents = self._recorder, self._cotangents
        reads = {node.id: activity.values_read(node) for node in self._nodes}
        arrays = _forward_values(recorder, self._functional, set().union(*reads.values()), copies)
        for value in results:
            if value in self._active:
                with recorder.backward_of(self._source(value.node)):
                    cotangents.add(value, self._filled("numpy.ones", value), owned=True)
        for node in self._nodes:
            if any(value in cotangents for value in node.outputs):
                with recorder.backward_of(self._source(node.id)):
                    self._step(node, {value: arrays[value] for value in reads[node.id]})
            for value in node.outputs:
                arrays.pop(value, None)
        found: dict[Value, Array] = {}
        first_readers = {value: node for node in self._nodes for value in node.operands}
        gradients = {}
        for leaf in self._leaves:
            layout = recorder.graph.layouts[leaf.id]
            first = leaf if layout.repeats is None else recorder.graph.nodes[layout.repeats]
            value = self._functional.values[first.outputs[0]]
            if value not in found:
                reader = first_readers.get(value)
                with recorder.backward_of(self._source(reader.id) if reader else leaf):
                    if value in cotangents:
                        found[value] = cotangents.pop_own(value)
                    else:
                        found[value] = self._filled("numpy.zeros", value)
            gradients[leaf.label or f"node {leaf.id}"] = found[value]
        return gradients

    def _filled(self, op: str, value: Value) -> Array:
        return _apply(self._recorder, op, (shape_of(value), dtype_of(value)), {})

    def _step(self, node: Node, arrays: dict[Value, Array]) -> None:
        for value in (*node.operands, *node.outputs):
            if value not in arrays:
                arrays[value] = np.broadcast_to(np.zeros((), dtype_of(value)), shape_of(value))
        args, kwargs = arguments_of(node, arrays.__getitem__)
        if node.op == "pure.setitem" and picks_once(args[1]) and type(args[2]) not in (list, tuple):
            self._assignment(node, args[1])
            return
        operands = {id(arrays[value]): value for value in node.operands if value in self._active}
        cotangents = [self._cotangents.pop(value) for value in node.outputs]
        results = [arrays[value] for value in node.outputs]
        served = set()
        try:
            if node.op not in RULES:
                shares = self._moved(node, cotangents, args, kwargs)
            elif len(results) == 1:
                shares = RULES[node.op].shares(cotangents[0], results[0], *args, **kwargs)
            else:
                shares = RULES[node.op].shares(cotangents, results, *args, **kwargs)
            for operand, share in shares:
                if id(operand) in operands:
                    served.add(id(operand))
                    self._cotangents.add(operands[id(operand)], share())
        except (NotImplementedError, TypeError, np.linalg.LinAlgError) as error:
            raise self._no_rule(node, error) from error
        if served != operands.keys():
            raise self._no_rule(node, "an array lies in a list, or in an option")

    def _assignment(self, node: Node, index: Any) -> None:
        """The cotangent passes from one version of an array to the one before, with no copy."""
        target, _, values = node.args
        cotangent = self._cotangents.pop_own(node.outputs[0])
        if type(values) is Value and values in self._active:
            self._cotangents.add(values, cotangent[index].copy())
        if target in self._active:
            cotangent[index] = 0
            self._cotangents.add(target, cotangent, owned=True)

    def _moved(
        self, node: Node, cotangents: list[Array], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Shares:
        args, kwargs, moved = with_labels(node.op, args, kwargs, np.shape)
        labels = _apply(self._recorder, node.op, args, kwargs)
        count = 1 + sum(map(np.size, moved))
        total = _apply(self._recorder, "numpy.zeros", (count, dtype_of(node.outputs[0])), {})
        pairs = zip(labels if isinstance(labels, list) else [labels], cotangents, strict=True)
        for label, cotangent in pairs:
            if cotangent is not None:
                np.add.at(total, label, cotangent)
        end = 1
        for item in moved:
            start, end = end, end + np.size(item)
            yield item, lambda: np.reshape(total[start:end], np.shape(item))  # noqa: B023
