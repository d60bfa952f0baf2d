"""The state of one trace: its graph, its stage, and the scopes opened by name."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitviz.errors import UsageError
from jitviz.ir import Graph, Node, Scope, ScopeKind


class VariableFlags(NamedTuple):
    defined: bool
    requires_grad: bool

    @classmethod
    def of(cls, array: Any) -> VariableFlags:
        return cls(array is not None, getattr(array, "requires_grad", False) is True)


class OutputEdge(NamedTuple):
    """Where a gradient leaves a backward stage: at the input or parameter with this node id."""

    node: int
    input_nr: int = 0


@dataclass(slots=True)
class FunctionTracingState:
    """What a trace knows of one autograd function: the op that made it, and whether it has run."""

    forward: Node | None = None
    in_eval_subgraph: bool = False


class TracingState:
    """Stage 0 is the forward pass, and stage 1 the backward.

    `var_flags` holds each stage's input flags and output flags, and `output_edges` the leaves
    that its gradients feed. `eval_count` counts the recorded backward passes that the graph
    holds. `inputs` holds the arguments' arrays while the trace is `active`.
    """

    def __init__(self, num_stages: int = 1) -> None:
        if num_stages < 1:
            raise UsageError(f"a trace has at least one stage, not {num_stages}")
        self.graph: Graph | None = Graph()
        self.active = False
        self.stage = 0
        self.num_stages = 0
        self.eval_count = 0
        self.inputs: list[Any] = []
        self.var_flags: list[tuple[list[VariableFlags], list[VariableFlags]]] = []
        self.output_edges: list[list[OutputEdge]] = []
        self._lock = threading.Lock()
        self._named: list[Scope] = []
        self._locator: Any = None  # while recording, it knows the scope of the running code
        self._expect_stages(num_stages)

    def lock(self) -> threading.Lock:
        """The lock under which nodes are added. It is not reentrant."""
        return self._lock

    def is_expired(self) -> bool:
        return self.graph is None

    def is_complete(self) -> bool:
        return not self.is_expired() and self.stage == self.num_stages - 1

    @property
    def current_scope(self) -> str:
        """The names of the open scopes, joined by `/`."""
        names = [scope.name for scope in self._innermost().lineage() if scope.parent]
        return "/".join(reversed(names))

    def push_scope(self, name: str) -> None:
        parent = self._innermost()
        assert self.graph is not None
        self._named.append(self.graph.add_scope(parent, name, ScopeKind.NAMED))

    def pop_scope(self) -> None:
        if not self._named:
            raise UsageError("the root scope cannot be popped: each pop needs an earlier push")
        self._named.pop()

    def _innermost(self) -> Scope:
        if self.graph is None:
            raise UsageError("this state has expired: its trace was closed or dropped")
        if self._locator is not None:
            return self._locator.locate()[0]
        return self._named[-1] if self._named else self.graph.root

    def _expect_stages(self, count: int) -> None:
        while self.num_stages < count:
            self.num_stages += 1
            self.var_flags.append(([], []))
            self.output_edges.append([])

    def _begin_backward(self) -> None:
        self._expect_stages(2)
        self.stage = 1
        self.eval_count += 1

    def _expire(self) -> None:
        self.graph = None
        self.eval_count = 0
        self._named.clear()

    def __repr__(self) -> str:
        status = "expired" if self.is_expired() else "active" if self.active else "inactive"
        return f"<TracingState {status}, at stage {self.stage} of {self.num_stages}>"
