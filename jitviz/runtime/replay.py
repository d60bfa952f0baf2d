"""Calling a graph as the traced function was called."""

from collections.abc import Callable
from typing import Any

from jitviz.dialects import dialect_named, op_info
from jitviz.errors import ReplayError
from jitviz.ir import Graph, Kind
from jitviz.ir.passes import last_writers
from jitviz.runtime.calling import BoundCall, CallingConvention, Fallback
from jitviz.runtime.interpreter import Arrays, Hooks, Interpreter, refusal
from jitviz.runtime.state.captured import CapturedState


class Replay:
    """A finished graph as a function: `convention` binds a call, and `interpreter` runs it."""

    def __init__(
        self,
        graph: Graph,
        captured_state: CapturedState | None = None,
        fallback: Fallback | None = None,
        convention: type[CallingConvention] = CallingConvention,
    ) -> None:
        for reason, at in graph.obstacles:
            message = f"this trace cannot be replayed: {reason}"
            raise ReplayError(f"{message}.") if at is None else refusal(graph.nodes[at], message)
        self.graph = graph
        self.interpreter = Interpreter(graph)
        addressed = {
            value.buffer
            for node in graph.nodes
            if op_info(node.op).addresses_storage
            for value in node.operands
        }
        self.convention = convention(graph, captured_state, fallback, addressed=addressed)
        checks = [node.id for node in graph.nodes if node.kind in (Kind.GUARD, Kind.ESCAPE)]
        buffers = last_writers(graph.nodes[: max(checks, default=0)])
        # What is written before a check, so that a refusal would leave it half changed.
        self._at_risk = [value for value in self.convention.written if value.buffer in buffers]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.convention.bind(args, kwargs))

    def run(self, call: BoundCall, *hooks: Hooks) -> Any:
        restore = self.backup(call.arrays)
        try:
            self.interpreter.run(call.arrays, *hooks)
        except ReplayError:
            restore()
            raise
        return call.finish()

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
