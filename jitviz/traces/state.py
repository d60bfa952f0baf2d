"""`TracingState`: the public face of a recording's `Progress`."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Generic, TypeVar

from jitviz.errors import UsageError
from jitviz.ir import Array, Graph, Node
from jitviz.traces.progress import OutputEdge, Progress, VariableFlags

T = TypeVar("T")


@dataclass(slots=True)
class FunctionTracingState:
    """What a trace knows of one autograd function: the op that made it, and whether it has run."""

    forward: Node | None = None
    in_eval_subgraph: bool = False


class _ProgressField(Generic[T]):
    """An attribute that stands for the one of the same name on the state's `Progress`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, state: TracingState | None, owner: type) -> T:
        return getattr(state._progress, self._name) if state else self  # type: ignore[return-value]

    def __set__(self, state: TracingState, value: T) -> None:
        setattr(state._progress, self._name, value)


class TracingState:
    """Stage 0 is the forward pass, and stage 1 the backward.

    `var_flags` holds each stage's input flags and output flags, and `output_edges` the leaves
    that its gradients feed. `eval_count` counts the recorded backward passes that the graph
    holds. `inputs` holds the arguments' arrays while the trace is `active`.

    >>> jv.trace(np.sin, np.ones(2), backward=True).state.num_stages
    2
    """

    graph = _ProgressField[Graph | None]()
    active = _ProgressField[bool]()
    stage = _ProgressField[int]()
    num_stages = _ProgressField[int]()
    eval_count = _ProgressField[int]()
    inputs = _ProgressField[list[Array]]()
    var_flags = _ProgressField[list[tuple[list[VariableFlags], list[VariableFlags]]]]()
    output_edges = _ProgressField[list[list[OutputEdge]]]()

    def __init__(self, num_stages: int = 1) -> None:
        if num_stages < 1:
            raise UsageError(f"a trace has at least one stage, not {num_stages}")
        self._progress = Progress(Graph())
        self._progress.expect_stages(num_stages)

    def lock(self) -> threading.Lock:
        """The lock under which nodes are added. It is not reentrant."""
        return self._progress.lock

    def is_expired(self) -> bool:
        return self.graph is None

    def is_complete(self) -> bool:
        return not self.is_expired() and self.stage == self.num_stages - 1

    @property
    def current_scope(self) -> str:
        """The names of the open scopes, joined by `/`."""
        lineage = self._progress.innermost_scope().lineage()
        return "/".join(reversed([scope.name for scope in lineage if scope.parent]))

    def push_scope(self, name: str) -> None:
        self._progress.push_scope(name)

    def pop_scope(self) -> None:
        if not self._progress.named_scopes:
            raise UsageError("the root scope cannot be popped: each pop needs an earlier push")
        self._progress.named_scopes.pop()

    def __repr__(self) -> str:
        status = "expired" if self.is_expired() else "active" if self.active else "inactive"
        return f"<TracingState {status}, at stage {self.stage} of {self.num_stages}>"


def state_of(progress: Progress) -> TracingState:
    state = TracingState.__new__(TracingState)
    state._progress = progress
    return state
