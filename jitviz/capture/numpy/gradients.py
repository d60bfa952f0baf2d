"""Gradients of a traced NumPy call, recorded as stage 1.

They are taken of the graph without its writes, so the program's own arrays are never touched.
"""

from typing import Any

import numpy as np

from jitviz.capture.numpy.cotangents import Cotangents, picks_once
from jitviz.capture.numpy.derivatives import RULES
from jitviz.capture.numpy.derivatives.elementwise import FLAT
from jitviz.capture.numpy.derivatives.table import Shares
from jitviz.capture.numpy.leaks import first_leak
from jitviz.capture.numpy.primals import call, primals, refusal
from jitviz.capture.recorder import THREAD, Recorder
from jitviz.capture.state import OutputEdge, VariableFlags
from jitviz.dialects import plain
from jitviz.errors import UsageError
from jitviz.ir import CONSTANT, Graph, Kind, Node, Value
from jitviz.runtime.pure import Pure, expand, remove_writes
from jitviz.runtime.pure.builder import arguments_of, dtype_of, shape_of
from jitviz.runtime.pure.moves import MOVING, with_labels

# These have a rule for their simplest calls, and an expansion for the others.
_ALSO_EXPANDED = {
    f"numpy.{name}" for name in ("sum", "mean", "max", "min", "prod", "reshape", "concatenate")
}


def record(recorder: Recorder, outputs: list[Any], older: list[Any]) -> dict[str, Any]:
    """Record the gradient of the outputs' sum by each floating-point input and parameter.

    `older` has the settings that were there before the call.
    """
    graph = recorder.graph
    leaves = [node for node in graph.nodes if _is_leaf(node)]
    if not leaves:
        raise UsageError(
            "backward=True found nothing to differentiate: "
            "no argument or parameter is a floating-point array"
        )
    results = [
        output._value if recorder.numpy.owns(output) else recorder.constant(plain(output))
        for output in outputs
    ]
    pure = _simplified(recorder, leaves, results, older)
    starts = [pure.values[node.outputs[0]] for node in leaves]
    backward = _Backward(recorder, pure, starts, [pure.final[value] for value in results])
    for outer in THREAD.recorders[: recorder.depth]:
        outer.obstruct("it did not see the NumPy backward pass of a trace inside it")
    state = recorder.state
    state._begin_backward()
    with np.errstate(all="ignore"):
        gradients = backward.run(leaves)
    state.var_flags[1][0].extend(VariableFlags(True, False) for _ in outputs)
    state.var_flags[1][1].extend(VariableFlags(True, False) for _ in leaves)
    state.output_edges[1].extend(OutputEdge(node.id) for node in leaves)
    return gradients


def _is_inexact(value: Value) -> bool:
    return value.type.dtype.startswith(("float", "complex"))


def _is_leaf(node: Node) -> bool:
    if node.kind not in (Kind.INPUT, Kind.CONSTANT) or node.op == CONSTANT:
        return False
    return node.outputs[0].type.library == "numpy" and _is_inexact(node.outputs[0])


def _active(graph: Graph, starts: list[Value]) -> set[Value]:
    """The values that vary smoothly with a leaf."""
    active = set(starts)
    for node in graph.nodes:
        if node.op not in FLAT and not active.isdisjoint(node.operands):
            active.update(filter(_is_inexact, node.outputs))
    return active


def _simplified(
    recorder: Recorder, leaves: list[Node], results: list[Value], older: list[Any]
) -> Pure:
    graph = recorder.graph
    wanted = Graph(
        nodes=graph.nodes,
        scopes=graph.scopes,
        arrays=graph.arrays,
        layouts=graph.layouts,
        side_results={repr(value): value for value in results},
    )
    pure = remove_writes(wanted, recorder.recall.originals)
    for node_id, reason in pure.problems:
        node = graph.nodes[node_id]
        raise refusal(node, f"at {node.op}, {reason}", "Work on a copy instead.")
    active = _active(pure.graph, [pure.values[node.outputs[0]] for node in leaves])
    if leak := first_leak(pure, active, list(pure.final.values()), older):
        raise refusal(
            leak[0],
            f"data left the trace through {leak[0].op}, and may be among the fixed numbers that "
            f"reach the result{f' at line {leak[1].user_site.line}' if leak[1].user_site else ''}",
            "Keep it in NumPy arrays and functions, or read it only after the result is computed.",
        )
    # From here on shapes are fixed, so a replay must check those that depend on the data.
    for node in list(graph.nodes):
        for value in node.outputs:
            if value.type.dynamic and pure.values[value] in active:
                with recorder.backward_of(node):
                    recorder.guard("python.shape", (value,), value.type.shape)
    return expand(
        pure,
        keeps=lambda op: (
            op in FLAT or op == "numpy.searchsorted" or (op in RULES and op not in _ALSO_EXPANDED)
        ),
        skips=lambda node: active.isdisjoint(node.outputs),
    )


class _Backward:
    def __init__(
        self, recorder: Recorder, pure: Pure, starts: list[Value], results: list[Value]
    ) -> None:
        self._recorder, self._pure, self._results = recorder, pure, results
        self._active = active = _active(pure.graph, starts)
        self._cotangents = Cotangents()
        self._nodes: list[Node] = []  # last first
        reached = active.intersection(results)
        for node in reversed(pure.graph.nodes):
            if node.kind is Kind.OP and not reached.isdisjoint(node.outputs):
                if node.op not in RULES and node.op not in MOVING:
                    raise self._no_rule(node)
                self._nodes.append(node)
                reached.update(active.intersection(node.operands))

    def _source(self, node_id: int) -> Node:
        return self._recorder.graph.nodes[self._pure.sources[node_id]]

    def _no_rule(self, node: Node, detail: object = None) -> UsageError:
        source = self._source(node.id)
        reason = f"{source.op} has no derivative" + (
            f" as it is called here ({detail})" * bool(detail)
        )
        return refusal(source, reason, "Write this step with other NumPy functions.")

    def run(self, leaves: list[Node]) -> dict[str, Any]:
        recorder, cotangents = self._recorder, self._cotangents
        reads = {node.id: _reads(node) for node in self._nodes}
        arrays = primals(recorder, self._pure, (v for read in reads.values() for v in read))
        for value in self._results:
            if value in self._active:
                with recorder.backward_of(self._source(value.node)):
                    cotangents.add(value, self._filled("numpy.ones", value), owned=True)
        for node in self._nodes:
            if any(value in cotangents for value in node.outputs):
                with recorder.backward_of(self._source(node.id)):
                    self._step(node, {value: arrays[value] for value in reads[node.id]})
            for value in node.outputs:
                arrays.pop(value, None)
        found: dict[Value, Any] = {}
        first_readers = {value: node for node in self._nodes for value in node.operands}
        gradients = {}
        for leaf in leaves:
            layout = recorder.graph.layouts[leaf.id]
            first = leaf if layout.repeats is None else recorder.graph.nodes[layout.repeats]
            value = self._pure.values[first.outputs[0]]
            if value not in found:
                reader = first_readers.get(value)
                with recorder.backward_of(self._source(reader.id) if reader else leaf):
                    found[value] = self._gradient(value)
            gradients[leaf.label or f"node {leaf.id}"] = found[value]
        return gradients

    def _gradient(self, value: Value) -> Any:
        if value in self._cotangents:
            return self._cotangents.pop_own(value)
        return self._filled("numpy.zeros", value)

    def _filled(self, op: str, value: Value) -> Any:
        return call(self._recorder, op, (shape_of(value), dtype_of(value)), {})

    def _step(self, node: Node, arrays: dict[Value, Any]) -> None:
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
        self, node: Node, cotangents: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Shares:
        args, kwargs, moved = with_labels(node.op, args, kwargs, np.shape)
        labels = call(self._recorder, node.op, args, kwargs)
        count = 1 + sum(map(np.size, moved))
        total = call(self._recorder, "numpy.zeros", (count, dtype_of(node.outputs[0])), {})
        pairs = zip(labels if isinstance(labels, list) else [labels], cotangents, strict=True)
        for label, cotangent in pairs:
            if cotangent is not None:
                np.add.at(total, label, cotangent)
        end = 1
        for item in moved:
            start, end = end, end + np.size(item)
            yield item, lambda: np.reshape(total[start:end], np.shape(item))  # noqa: B023


def _reads(node: Node) -> list[Value]:
    """The values whose elements the node's rule needs."""
    if node.op in RULES and not RULES[node.op].linear:
        return [*node.operands, *node.outputs]
    steering = node.op in ("numpy.where", "numpy.compress", "numpy.extract")
    return [
        value
        for at, value in enumerate(node.operands)
        if not _is_inexact(value) or (steering and at == 0)
    ]
