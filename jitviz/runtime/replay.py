"""Calling a graph as the traced function was called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitviz.dialects import dialect_named
from jitviz.errors import ReplayError
from jitviz.ir import Graph, Kind, Node, Value
from jitviz.runtime.inputs import bind_arguments, check_aliasing, check_array
from jitviz.runtime.interpreter import Arrays, Interpreter, refusal
from jitviz.runtime.objects import is_module
from jitviz.runtime.surroundings import Surroundings, Visit
from jitviz.runtime.trees import RETRACE, Binding

# They address a storage directly, so where an input starts in its own matters.
_ADDRESSING_OPS = ("aten.as_strided", "torch.set_storage")


def check_replayable(graph: Graph) -> None:
    """Raise `ReplayError` if the graph replays on no input."""
    for reason, node in graph.obstacles:
        message = f"this trace cannot be replayed: {reason}"
        raise ReplayError(f"{message}.") if node is None else refusal(graph.nodes[node], message)


class Replay:
    """A finished graph as a function. `prepare`, a run of `interpreter` and `finish` make a call.

    `fallback` gives the array of an input that the caller may leave out.
    """

    def __init__(
        self,
        graph: Graph,
        surroundings: Surroundings | None = None,
        fallback: Callable[[Node], Any] | None = None,
    ) -> None:
        check_replayable(graph)
        self.graph = graph
        self.interpreter = Interpreter(graph)
        self._surroundings = surroundings or Surroundings()
        self._modules = {id(item.obj) for item in self._surroundings.holders if is_module(item.obj)}
        self._fallback = fallback
        self._externals = [*graph.inputs, *graph.parameters]
        values = [node.outputs[0] for node in self._externals]
        self._written = [value for value in values if value.buffer in self.interpreter.written]
        self._addressed = {
            value.buffer
            for node in graph.nodes
            if node.op.startswith(_ADDRESSING_OPS)
            for value in node.operands
        }
        self._at_risk = self._written_before_a_check()

    def _written_before_a_check(self) -> list[Value]:
        """What a refusal would leave half changed, were it not put back."""
        checks = [node.id for node in self.graph.nodes if node.kind in (Kind.GUARD, Kind.ESCAPE)]
        early = self.graph.nodes[: max(checks, default=0)]
        buffers = {value.buffer for node in early for value in node.writes}
        return [value for value in self._written if value.buffer in buffers]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays, binding, visit = self.prepare(args, kwargs)
        restore = self.backup(arrays)
        try:
            self.interpreter.run(arrays)
        except ReplayError:
            restore()
            raise
        return self.finish(arrays, binding, visit)

    def backup(self, arrays: Arrays) -> Callable[[], None]:
        """Copy what a refusal would leave half changed. Returns what puts it back."""
        backups = [
            (dialect, arrays[value], dialect.copy(arrays[value]))
            for value in self._at_risk
            for dialect in [dialect_named(value.type.library)]
        ]

        def restore() -> None:
            for dialect, array, backup in backups:
                dialect.assign(array, backup)

        return restore

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Arrays, Binding, Visit]:
        """Check a call, and gather the arrays of its inputs and parameters."""
        graph = self.graph
        partial = self._fallback is not None
        binding = bind_arguments(graph, args, kwargs, partial=partial, modules=self._modules)
        visit = self._surroundings.revisit(binding.substitutes)
        arrays = visit.arrays()
        for value, array in binding.arrays.items():
            if arrays.setdefault(value, array) is not array:
                raise ReplayError(
                    f"argument {graph.nodes[value.node].label} was, when traced, also "
                    f"{self._surroundings.slots[value].label}, and is not now. {RETRACE}"
                )
        for node in self._externals:
            value = node.outputs[0]
            if value not in arrays:
                arrays[value] = self._own_array(node, arrays)
            check_array(graph, node, arrays[value], offsets_matter=value.buffer in self._addressed)
        if len(binding.arrays) > 1 or self._written:
            check_aliasing(graph, arrays, writes=bool(self._written))
        return arrays, binding, visit

    def _own_array(self, node: Node, arrays: Arrays) -> Any:
        layout = self.graph.layouts.get(node.id)
        if layout and layout.repeats is not None:
            return arrays[self.graph.nodes[layout.repeats].outputs[0]]
        if node.kind is Kind.INPUT and self._fallback:
            return self._fallback(node)
        if node.id not in self.graph.arrays:
            raise refusal(
                node,
                f"the weight {node.label or node.id} is not at hand",
                "Save the trace with weights=True to replay it.",
            )
        return self.graph.arrays[node.id]

    def finish(self, arrays: Arrays, binding: Binding, visit: Visit) -> Any:
        """Apply the call's effects on Python objects, and build its result."""
        for branch in self.graph.updates:
            if branch.index in binding.containers:
                binding.update(branch, arrays)
        result = None if self.graph.result is None else binding.build(self.graph.result, arrays)
        visit.store(binding, arrays)
        return result
