"""Splitting a graph at its forks into tasks, and finding what each step must wait for.

A fork node opens a scope, and owns the nodes that follow it there. They stay in the graph's one
list, in the order they ran, so whatever ignores the two marker ops still computes the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from importlib import import_module

from jitviz.dialects import library_of_op
from jitviz.ir import Graph, Kind, Node, Scope, Value
from jitviz.runtime.interpreter import RUNTIME_OPS, Interpreter, Step

# Both have no outputs, and carry the fork's number as the keyword `task`.
FORK = "python.fork"
WAIT = "python.wait"

# The strides of its operand decide whether such an op gives a view, so a replay may get one
# where the trace got a copy.
_MAY_ALIAS = frozenset(
    {"reshape", "ravel", "array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"}
    | {"astype", "from_numpy", "as_tensor"}
)
_HIDDEN_STATE = "hidden state"  # global generators and `.grad` attributes


@dataclass(slots=True, eq=False)
class Move:
    """A step, with the earlier moves of other tasks that have to be over before it starts."""

    step: Step
    needs: list[Move | Task] = field(default_factory=list)
    starts: Task | None = None
    releases: list[Value] = field(default_factory=list)  # this task's last use of them
    awaited: bool = False


@dataclass(slots=True, eq=False)
class Task:
    """The subgraph of one fork, or the rest of the graph."""

    scope: Scope
    moves: list[Move] = field(default_factory=list)


class Plan:
    """Tasks whose every interleaving gives what a run in the recorded order gives.

    A move needs only moves that were recorded before it, so no two tasks wait for each other.
    """

    def __init__(self, graph: Graph, interpreter: Interpreter) -> None:
        self.tasks = [Task(graph.root)]
        self._task_of: dict[Move, Task] = {}
        self._split(interpreter.steps)
        self._order(graph)
        self.users = self._count_users(interpreter.steps)

    def _split(self, steps: list[Step]) -> None:
        running = self.tasks[:]
        numbered: dict[object, Task] = {}
        for step in steps:
            node, move = step.node, Move(step)
            while len(running) > 1 and running[-1].scope not in node.scope.lineage():
                running.pop()
            running[-1].moves.append(move)
            self._task_of[move] = running[-1]
            if node.op == FORK:
                move.starts = numbered[node.kwargs.get("task")] = Task(node.scope)
                self.tasks.append(move.starts)
                running.append(move.starts)
            elif node.op == WAIT:
                task = numbered.get(node.kwargs.get("task"))
                if task and task not in running:
                    move.needs.append(task)

    def _order(self, graph: Graph) -> None:
        outside = {node.outputs[0].buffer for node in [*graph.inputs, *graph.parameters]}
        makers: dict[int, Move] = {}
        aliases: dict[Value, Value] = {}
        writer: dict[Hashable, Move] = {}
        readers: dict[Hashable, dict[Task, Move]] = {}
        checks: dict[Task, Move] = {}
        for move, task in self._task_of.items():
            node = move.step.node
            if node.op in (FORK, WAIT):
                continue
            read = [aliases.get(value.buffer, value.buffer) for value in node.operands]
            written: list[Hashable] = [aliases.get(v.buffer, v.buffer) for v in node.writes]
            if _touches_hidden_state(node):
                written.append(_HIDDEN_STATE)
            earlier = [makers.get(value.node) for value in node.operands]
            earlier += [writer.get(place) for place in (*read, *written)]
            for place in written:
                earlier += readers.pop(place, {}).values()
                writer[place] = move
                if place in outside or place is _HIDDEN_STATE:
                    earlier += checks.values()  # a refused call leaves the caller's data alone
            self._require(move, earlier)
            for place in read:
                readers.setdefault(place, {})[task] = move
            makers[node.id] = move
            if node.kind in (Kind.GUARD, Kind.ESCAPE):
                checks[task] = move
            if read and node.op.rpartition(".")[2] in _MAY_ALIAS:
                aliases.update({value.buffer: read[0] for value in node.outputs})

    def _require(self, move: Move, earlier: list[Move | None]) -> None:
        for other in dict.fromkeys(earlier):
            if other and self._task_of[other] is not self._task_of[move]:
                other.awaited = True
                move.needs.append(other)

    def _count_users(self, steps: list[Step]) -> Counter[Value]:
        """For each value that need not outlive the run, the number of tasks that use it."""
        freed = {value for step in steps for value in step.frees}
        users: Counter[Value] = Counter()
        for task in self.tasks:
            last = {value: move for move in task.moves for value in _values_of(move.step.node)}
            for value in last.keys() & freed:
                last[value].releases.append(value)
                users[value] += 1
        return users


def _values_of(node: Node) -> Iterator[Value]:
    if node.op not in (FORK, WAIT):  # tasks do not evaluate these
        yield from node.operands
        yield from node.outputs


def _touches_hidden_state(node: Node) -> bool:
    if node.op.startswith(("numpy.random.", "torch.")) or node.op.endswith("random_state"):
        return True
    if node.kind is not Kind.OP or node.op in RUNTIME_OPS or library_of_op(node.op) != "torch":
        return False
    ops = import_module("jitviz.dialects.torch.ops")
    return ops.facts_of(ops.overload_named(node.op)).draws(node.args)
