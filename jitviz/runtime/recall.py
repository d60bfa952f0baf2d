"""Giving back any value of a traced run, by running again just the nodes that led to it."""

from dataclasses import dataclass, field
from typing import Any

from jitviz.dialects import dialect_named, overlap_groups
from jitviz.errors import ReplayError, UsageError
from jitviz.ir import CONSTANT, Graph, Kind, Node, Value
from jitviz.runtime.interpreter import Arrays, Interpreter, Step, refusal


def copy_all(arrays: Arrays) -> Arrays:
    """Copies that overlap just as the originals do."""
    values, originals = list(arrays), list(arrays.values())
    copies: Arrays = {}
    for group in overlap_groups(originals):
        members = [values[index] for index, _ in group]
        for library in {value.type.library for value in members}:
            own = [value for value in members if value.type.library == library]
            made = dialect_named(library).copy_together([arrays[value] for value in own])
            copies.update(zip(own, made, strict=True))
    return copies


@dataclass(eq=False)
class Recall:
    """What a trace keeps so that its values can be had again."""

    graph: Graph
    # Inputs and parameters, by reference; or as copies, where the trace overwrote them.
    originals: Arrays = field(default_factory=dict)
    # For those held by reference, what shows that they have changed.
    fingerprints: dict[Value, object] = field(default_factory=dict)
    # Copies of outputs: those that `keep=` asked for, and small random draws.
    kept: Arrays = field(default_factory=dict)
    # By node id: the library, device and state of the global generator that the op drew from.
    random_states: dict[int, tuple[str, str, Any]] = field(default_factory=dict)

    def remember(self, value: Value, array: Any) -> None:
        self.originals[value] = array
        self.fingerprints[value] = self._fingerprint(value)

    def _fingerprint(self, value: Value) -> object:
        dialect, array = dialect_named(value.type.library), self.originals[value]
        if self.graph.nodes[value.node].kind is Kind.INPUT and value.type.device == "cpu":
            return dialect.digest(array)
        return dialect.fingerprint(array)

    def is_intact(self, value: Value) -> bool:
        """Whether an input or parameter is still here as it was when traced."""
        if value not in self.fingerprints:
            return value in self.originals
        return self._fingerprint(value) == self.fingerprints[value]

    def value(self, node: Node) -> Any:
        """The node's output, or a tuple if it has several. It shares memory with nothing."""
        if node.kind is Kind.GUARD:
            return node.expected
        if node.error:
            raise UsageError(f"node {node.id} ({node.op}) raised, so it has no value")
        if node.kind is Kind.ESCAPE:
            return self.values([node.args[0]], at=node)[0]
        arrays = self.values(list(node.outputs), at=node)
        return arrays[0] if len(arrays) == 1 else tuple(arrays)

    def values(self, wanted: list[Value], at: Node) -> list[Any]:
        """Copies of `wanted`, which are operands or outputs of `at`, as they were just after it."""
        if all(value in self.kept and value.node == at.id for value in wanted):
            arrays = self.kept
        else:
            arrays = self._recompute(wanted, at)
        return [dialect_named(value.type.library).copy(arrays[value]) for value in wanted]

    def _recompute(self, wanted: list[Value], at: Node) -> Arrays:
        nodes, known = self._plan([*(value.node for value in wanted), *at.after], at)
        interpreter = Interpreter(self.graph, wanted, nodes)
        overwritten = {
            value: known[value] for value in known if value.buffer in interpreter.written
        }
        arrays = {
            value: dialect_named(value.type.library).alias(array) for value, array in known.items()
        } | copy_all(overwritten)
        with interpreter.settings():
            for step in interpreter.steps:
                self._evaluate(step, arrays)
                for value in step.frees:
                    del arrays[value]
        return arrays

    def _plan(self, pending: list[int], target: Node) -> tuple[list[Node], Arrays]:
        """The nodes to run, in order, and the arrays to start from."""
        written = {
            value.buffer for node in self.graph.nodes[: target.id + 1] for value in node.writes
        }
        needed: dict[int, Node] = {}
        known: Arrays = {}
        while pending:
            node = self.graph.nodes[pending.pop()]
            if node.id in needed or (node.outputs and node.outputs[0] in known):
                continue
            # A copy cannot stand for a view that later writes must show through.
            if node.outputs and all(
                value in self.kept and (value.base is None or value.base not in written)
                for value in node.outputs
            ):
                known.update({value: self.kept[value] for value in node.outputs})
            elif node.kind in (Kind.INPUT, Kind.CONSTANT) and node.op != CONSTANT:
                known[node.outputs[0]] = self.original(node, target)
            else:
                needed[node.id] = node
                pending += node.inputs
        return [needed[node_id] for node_id in sorted(needed)], known

    def original(self, node: Node, target: Node) -> Any:
        value = node.outputs[0]
        if not self.is_intact(value):
            fate = "has changed since it was traced" if value in self.originals else "was not kept"
            raise self._lost(target, f"{node.label or f'node {node.id}'} {fate}")
        return self.originals[value]

    def _evaluate(self, step: Step, arrays: Arrays) -> None:
        if step.node.id not in self.random_states:
            step.evaluate(arrays)
            return
        library, device, state = self.random_states[step.node.id]
        if state is None:
            raise self._lost(step.node, "the random numbers that it drew were not kept")
        dialect = dialect_named(library)
        users_state = dialect.random_state(device)
        try:
            dialect.set_random_state(device, state)
            step.evaluate(arrays)
        finally:
            dialect.set_random_state(device, users_state)

    def _lost(self, node: Node, cause: str) -> ReplayError:
        mend = f"Trace again with keep=[{node.scope.path or '*'!r}] to hold on to it."
        return refusal(node, f"the value of node {node.id} can no longer be had: {cause}", mend)
