"""Splitting a graph at its forks into tasks, and finding what each step must wait for.

A fork node opens a scope, and owns the nodes that follow it there. They stay in the graph's one
list, in the order they ran, so whatever ignores the two marker ops still computes the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from jitviz.dialects import draws, op_info
from jitviz.ir import Graph, Kind, Scope, Value
from jitviz.runtime.interpreter import Step

# Both have no outputs, and carry the fork's number as the keyword `task`.
FORK = "python.fork"
WAIT = "python.wait"

_HIDDEN_STATE = "hidden state"  # global generators and `.grad` attributes


@dataclass(slots=True, eq=False)
class ScheduledStep:
    """A step, with the earlier steps of other tasks that have to be over before it starts."""

    step: Step
    needs: list[ScheduledStep | Task] = field(default_factory=list)
    starts: Task | None = None
    releases: list[Value] = field(default_factory=list)  # this task's last use of them
    awaited: bool = False


@dataclass(slots=True, eq=False)
class Task:
    """The subgraph of one fork, or the rest of the graph."""

    scope: Scope
    steps: list[ScheduledStep] = field(default_factory=list)


class Schedule:
    """Tasks whose every interleaving gives what a run in the recorded order gives.

    A step needs only steps that were recorded before it, so no two tasks wait for each other.
    """

    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self.tasks = [Task(graph.root)]
        self._task_of: dict[ScheduledStep, Task] = {}
        self._split(steps)
        self._order(graph)
        self.users = self._count_users(steps)

    def _split(self, steps: list[Step]) -> None:
        running = self.tasks[:]
        numbered: dict[object, Task] = {}
        for step in steps:
            node, scheduled = step.node, ScheduledStep(step)
            while len(running) > 1 and running[-1].scope not in node.scope.lineage():
                running.pop()
            running[-1].steps.append(scheduled)
            self._task_of[scheduled] = running[-1]
            if node.op == FORK:
                scheduled.starts = numbered[node.kwargs.get("task")] = Task(node.scope)
                self.tasks.append(scheduled.starts)
                running.append(scheduled.starts)
            elif node.op == WAIT:
                task = numbered.get(node.kwargs.get("task"))
                if task and task not in running:
                    scheduled.needs.append(task)

    def _order(self, graph: Graph) -> None:
        outside = {node.outputs[0].buffer for node in [*graph.inputs, *graph.parameters]}
        makers: dict[int, ScheduledStep] = {}
        aliases: dict[Value, Value] = {}
        writer: dict[Hashable, ScheduledStep] = {}
        readers: dict[Hashable, dict[Task, ScheduledStep]] = {}
        checks: dict[Task, ScheduledStep] = {}
        for scheduled, task in self._task_of.items():
            node = scheduled.step.node
            if node.op in (FORK, WAIT):
                continue
            read = [aliases.get(value.buffer, value.buffer) for value in node.operands]
            written: list[Hashable] = [aliases.get(v.buffer, v.buffer) for v in node.writes]
            if op_info(node.op).has_hidden_state or draws(graph, node):
                written.append(_HIDDEN_STATE)
            earlier = [makers.get(value.node) for value in node.operands]
            earlier += [writer.get(place) for place in (*read, *written)]
            for place in written:
                earlier += readers.pop(place, {}).values()
                writer[place] = scheduled
                if place in outside or place is _HIDDEN_STATE:
                    earlier += checks.values()  # a refused call leaves the caller's data alone
            for other in dict.fromkeys(earlier):
                if other and self._task_of[other] is not task:
                    other.awaited = True
                    scheduled.needs.append(other)
            for place in read:
                readers.setdefault(place, {})[task] = scheduled
            makers[node.id] = scheduled
            if node.kind in (Kind.GUARD, Kind.ESCAPE):
                checks[task] = scheduled
            if read and op_info(node.op).may_alias:
                aliases.update({value.buffer: read[0] for value in node.outputs})

    def _count_users(self, steps: list[Step]) -> Counter[Value]:
        """For each value that need not outlive the run, the number of tasks that use it."""
        freed = {value for step in steps for value in step.frees}
        users: Counter[Value] = Counter()
        for task in self.tasks:
            last = {
                value: scheduled
                for scheduled in task.steps
                if (node := scheduled.step.node).op not in (FORK, WAIT)  # those are not evaluated
                for value in (*node.operands, *node.outputs)
            }
            for value in last.keys() & freed:
                last[value].releases.append(value)
                users[value] += 1
        return users
