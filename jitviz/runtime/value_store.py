"""Giving back any value of a traced run, by running again just the nodes that led to it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jitviz.dialects import dialect_named, overlap_groups
from jitviz.errors import ReplayError, UsageError
from jitviz.ir import CONSTANT, Array, Graph, Kind, Node, Value
from jitviz.ir.devices import device_of, ran_on
from jitviz.ir.packing import Packed, pack_dict
from jitviz.ir.passes import last_writers
from jitviz.runtime.interpreter import (
    Arrays,
    Evaluate,
    Execution,
    Hooks,
    Interpreter,
    Step,
    refusal,
)
from jitviz.runtime.patches import PatchSet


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
class ValueStore:
    """What a trace keeps so that its values can be had again."""

    graph: Graph
    # Copies of outputs: those that `keep=` asked for, and small random draws.
    kept: Arrays = field(default_factory=dict)
    # By node id: the library, device and state of the global generator that the op drew from.
    random_states: dict[int, tuple[str, str, Any]] = field(default_factory=dict)
    # Of a trace from a file: whether it was saved without values; why some nodes, by id, must not
    # run; and what reports a random state that its library rejects as damage to the file.
    is_weightless: bool = False
    barred: dict[int | None, str] = field(default_factory=dict)
    checking: Callable[[], AbstractContextManager[None]] = nullcontext
    # Of another tool's program, which has no inputs until it is called.
    awaits_inputs: bool = False
    # Of a patched trace. Its patched inputs and weights are among `originals`.
    patches: PatchSet = field(default_factory=PatchSet)
    # Of an unrolled graph: what evaluates each node.
    functions: Callable[[Node], Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        self._packed: dict[str, Packed] = {}

    @cached_property
    def originals(self) -> Arrays:
        """Inputs and parameters, by reference; or as copies, where the trace overwrote them."""
        return dict(self._packed.get("originals", tuple)())

    @cached_property
    def fingerprints(self) -> dict[Value, object]:
        """For those held by reference, what shows that they have changed."""
        return dict(self._packed.get("fingerprints", tuple)())

    def pack(self) -> None:
        """Keep those two in less room until they are next read."""
        for name in ("originals", "fingerprints"):
            self._packed[name] = pack_dict(getattr(self, name))
            delattr(self, name)

    def remember(self, value: Value, array: Array) -> None:
        self.originals[value] = array
        self.fingerprints[value] = self._fingerprint(value)

    def _fingerprint(self, value: Value) -> object:
        dialect, array = dialect_named(value.type.library), self.originals[value]
        if self.graph.peek(value.node).kind is Kind.INPUT and value.type.device == "cpu":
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

    def values(self, wanted: list[Value], at: Node) -> list[Array]:
        """Copies of `wanted`, which `at` reads, writes or makes, as they were just after it."""
        if all(value in self.kept and value.node == at.id for value in wanted):
            arrays = self.kept
        else:
            writers = [at.id] if at.writes else at.after
            arrays = self.start(wanted, at=at, writers=writers).finish()
        return [dialect_named(value.type.library).copy(arrays[value]) for value in wanted]

    def start(
        self,
        wanted: Sequence[Value],
        *hooks: Hooks,
        at: Node | None = None,
        writers: Iterable[int] = (),
    ) -> Execution:
        """A new run of the nodes that `wanted` need, with the traced inputs and random draws.

        It gives the values as they were just after `at`, by default the last node. `writers` are
        the ids of further nodes to run, which write to their memory.
        """
        target = at or self.graph.nodes[-1]
        nodes, known = self._plan([*(value.node for value in wanted), *writers], target)
        rewritten = self.patches.rewritten
        interpreter = Interpreter(
            self.graph, [*wanted, *rewritten], nodes, functions=self.functions
        )
        written = interpreter.written | rewritten
        overwritten = {value: known[value] for value in known if value.buffer in written}
        arrays = {
            value: dialect_named(value.type.library).alias(array) for value, array in known.items()
        } | copy_all(overwritten)
        own_hooks = [*self.patches.hooks(), Hooks(around=self._with_traced_draws)]
        return interpreter.start(arrays, *hooks, *own_hooks)

    def require_values(self, target: Node) -> None:
        if self.is_weightless:
            reason = f"the value of node {target.id} is not in the file"
            raise refusal(target, reason, "Save the trace with weights=True to keep its values.")

    def _plan(self, pending: list[int], target: Node) -> tuple[list[Node], Arrays]:
        """The nodes to run, in order, and the arrays to start from."""
        self.require_values(target)
        written = last_writers(self.graph.nodes[: target.id + 1])
        needed: dict[int, Node] = {}
        known: Arrays = {}
        companions = self.patches.companions(target.id)
        while pending:
            node = self.graph.nodes[pending.pop()]
            if node.id in needed or (node.outputs and node.outputs[0] in known):
                continue
            pending += companions.pop(node.id, ())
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
        for node_id in sorted(needed.keys() & self.barred.keys()):
            raise refusal(needed[node_id], self.barred[node_id])
        return [needed[node_id] for node_id in sorted(needed)], known

    def original(self, node: Node, target: Node) -> Array:
        value = node.outputs[0]
        if self.awaits_inputs and node.kind is Kind.INPUT and value not in self.originals:
            raise ReplayError(
                f"node {target.id} has no value yet, since the file holds no inputs. "
                "Call the trace first, or open it with jv.load(path, sample=...)."
            )
        if not self.is_intact(value):
            fate = "has changed since it was traced" if value in self.originals else "was not kept"
            raise self._lost(target, f"{node.label or f'node {node.id}'} {fate}")
        return self.originals[value]

    def _with_traced_draws(self, step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        if step.node.id not in self.random_states:
            evaluate(step, arrays)
            return
        library, device, state = self.random_states[step.node.id]
        if state is None:
            self._restore_draw(step.node, arrays)
            return
        dialect = dialect_named(library)
        with self.checking():
            users_state = dialect.random_state(device)
        try:
            with self.checking():
                dialect.set_random_state(device, state)
            evaluate(step, arrays)
        finally:
            dialect.set_random_state(device, users_state)

    def _restore_draw(self, node: Node, arrays: Arrays) -> None:
        """An op that drew in place has to run, though only its kept outputs can stand for it."""
        if not node.writes or any(value not in self.kept for value in node.outputs):
            cause = "the random numbers that it drew were not kept"
            if (source := ran_on(node)) != device_of(node):
                cause += f", and only {source} could draw them again"
            raise self._lost(node, cause)
        targets = {value.buffer: arrays[value] for value in node.writes}
        for value in node.outputs:
            dialect = dialect_named(value.type.library)
            if value.buffer in targets:
                dialect.assign(targets[value.buffer], self.kept[value])
            arrays[value] = (
                targets[value.buffer] if value.buffer in targets else dialect.copy(self.kept[value])
            )

    def _lost(self, node: Node, cause: str) -> ReplayError:
        mend = f"Trace again with keep=[{node.scope.path or '*'!r}] to hold on to it."
        return refusal(node, f"the value of node {node.id} can no longer be had: {cause}", mend)
