"""The course of a run: the branches it took, the rounds of its loops, and what it met there."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial

from jitviz.analysis.statistics import stats_of
from jitviz.dialects import flow_of, op_info, type_inside
from jitviz.dialects.flow import Branches, Loop
from jitviz.ir import Array, Graph, Kind, Node, Stats, Value
from jitviz.ir.nesting import Nesting, Rounds
from jitviz.runtime.interpreter import Arrays, BodyRun, Hooks
from jitviz.runtime.value_store import ValueStore, copy_all

# Adds the statistics of these values to the dict.
Measure = Callable[[Sequence[Value], Arrays, dict[Value, Stats]], None]


def _measure(values: Sequence[Value], arrays: Arrays, stats: dict[Value, Stats]) -> None:
    stats.update({value: found for value in values if (found := stats_of(value, arrays[value]))})


@dataclass(eq=False)
class Course:
    """Run a graph with its `hooks` to fill it in."""

    # Of the values inside bodies, over all rounds. None if they are not to be measured.
    stats: dict[Value, Stats] | None = None
    # For each time that a node ran its bodies: the index of its branch, or how many rounds it ran.
    taken: dict[tuple[Node, Rounds], int] = field(default_factory=dict)
    # The outputs of random ops inside bodies, which would not come out the same again.
    drawn: dict[tuple[Node, Rounds], list[Array]] = field(default_factory=dict)

    def hooks(self, measure: Measure = _measure) -> Hooks:
        """`measure` sees what the ops inside make, but for the results of a body."""
        return Hooks(before=partial(self._start, ()), inside=partial(self._enter, measure))

    def runs(self, nesting: Nesting) -> dict[Graph, int]:
        """How often each body ran, where that is known."""
        runs: dict[Graph, int] = {}
        for node in nesting.nodes:
            if node.subgraphs and flow_of(node).is_interpreted:
                holder = nesting.holder.get(node)
                if holder.body in runs if holder else (node, ()) in self.taken:
                    runs.update(dict.fromkeys(node.subgraphs, 0))
        flows = {node: flow_of(node) for node in {node for node, _ in self.taken}}
        for (node, _), taken in self.taken.items():
            counts = {node.subgraphs[taken]: 1} if not isinstance(flows[node], Loop) else {}
            # The test of a loop runs once more than its body.
            counts = counts or {node.subgraphs[0]: taken + 1, node.subgraphs[-1]: taken}
            for body in counts.keys() & runs.keys():
                runs[body] += counts[body]
        return runs

    def _start(self, rounds: Rounds, node: Node, _: Arrays) -> None:
        if node.subgraphs and flow_of(node).is_interpreted:
            self.taken[node, rounds] = 0

    def _enter(self, measure: Measure, run: BodyRun) -> Hooks:
        if isinstance(run.flow, Branches):
            self.taken[run.node, run.rounds] = run.index
        elif isinstance(run.flow, Loop) and run.body is run.node.subgraphs[-1]:
            self.taken[run.node, run.rounds[:-1]] += 1
        if self.stats is not None:
            self._measure_given(run, self.stats)
        return Hooks(
            before=partial(self._start, run.rounds),
            after=partial(self._see, measure, run, set(run.results)),
            inside=partial(self._enter, measure),
        )

    def _measure_given(self, run: BodyRun, stats: dict[Value, Stats]) -> None:
        ports = dict(zip(run.inputs, run.flow.ports[run.index], strict=True))
        for value, array in run.arrays.items():
            is_new = not ports[value].is_plain if value in ports else value not in stats
            seen = Value(value.node, value.index, type_inside(run.node, value.type))
            if is_new and (found := stats_of(seen, array)):
                stats[value] = found.merged(stats.get(value))

    def _see(
        self, measure: Measure, run: BodyRun, results: set[Value], node: Node, arrays: Arrays
    ) -> None:
        info = op_info(node.op)
        if info.is_random and node.outputs and not node.writes:
            copies = copy_all({value: arrays[value] for value in node.outputs})
            self.drawn[node, run.rounds] = [copies[value] for value in node.outputs]
        if self.stats is None or info.is_uninitialised:
            return
        found: dict[Value, Stats] = {}
        measure([value for value in node.outputs if value not in results], arrays, found)
        _measure([value for value in node.outputs if value in results], arrays, found)
        for value, stats in found.items():
            earlier = None if node.kind is Kind.CONSTANT else self.stats.get(value)
            self.stats[value] = stats.merged(earlier)


def survey(store: ValueStore, with_stats: bool) -> Course:
    """The course of a run that did not note it, from running its control flow again.

    A node that drew random numbers is left out, since it might go another way now.
    """
    course = Course({} if with_stats else None)
    closed = store.random_states.keys() | store.barred.keys()
    ids = {node.id for node in store.graph.nodes if node.subgraphs} - closed
    rerun = copy(store)
    rerun.kept = {value: array for value, array in store.kept.items() if value.node not in ids}
    rerun.start([], course.hooks(), writers=ids).finish()
    for node in store.graph.nodes:
        if node.id in closed:
            course.taken.pop((node, ()), None)
    return course
