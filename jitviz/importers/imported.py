"""The trace of another tool's program, which holds no run until it is given one."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name

from jitviz.analysis.bodies.course import Course
from jitviz.capture.sample import as_call
from jitviz.dialects import dialect_named
from jitviz.errors import ReplayError
from jitviz.ir import Array, Kind, Node, Stats, Value
from jitviz.ir.nesting import has_bodies
from jitviz.runtime.interpreter import Arrays, Hooks
from jitviz.runtime.value_store import copy_all
from jitviz.traces.data import RunData
from jitviz.traces.trace import Trace

_Kwargs = Mapping[str, object]
_Stats = dict[Value, Stats]


class ProgramRunner:
    """Gives an imported graph its run: the sample it was loaded with, or else its latest call."""

    def trace(self, data: RunData, random_nodes: Iterable[int], sample: object) -> Trace:
        graph, value_store = data.graph, data.value_store
        data.on_call = self._run
        value_store.awaits_inputs = True
        value_store.random_states.update(dict.fromkeys(random_nodes, ("numpy", "cpu", None)))
        for node in graph.parameters:
            if node.id in graph.arrays:
                self._hold_weight(data, node.outputs[0], graph.arrays[node.id])
        if sample is not None:
            call = as_call(sample)
            stats: _Stats = {}
            self._run(data, call.args, call.kwargs, stats)
            data.stats = stats
            data.forget_findings()
        return Trace(data)

    def assume(self, data: RunData, args: Sequence[object], kwargs: _Kwargs) -> None:
        """Take the example that the program came with for its run, without running it."""
        data.course = None
        data.forget_findings()
        with suppress(ReplayError):
            _keep(data, self._copies(data, data.replay().convention.bind(args, kwargs).arrays))

    def _hold_weight(self, data: RunData, value: Value, array: Array) -> None:
        data.value_store.remember(value, array)

    def _run(
        self, data: RunData, args: Sequence[object], kwargs: _Kwargs, stats: _Stats | None = None
    ) -> object:
        replay = data.replay()
        call = replay.convention.bind(args, kwargs)
        arrays, is_the_run = call.arrays, data.stats is None
        before = self._copies(data, arrays) if is_the_run else {}
        value_store, drawn = data.value_store, {}
        if stats is not None:
            self._measure(list(arrays), arrays, stats)

        def observe(node: Node, arrays: Arrays) -> None:
            if stats is not None:
                self._measure(node.outputs, arrays, stats)
            if is_the_run and node.id in value_store.random_states:
                drawn.update(copy_all({value: arrays[value] for value in node.outputs}))

        hooks, course = [Hooks(after=observe)], None
        if is_the_run and has_bodies(data.graph):
            course = Course(None if stats is None else {})
            hooks.append(course.hooks(self._measure))
        result = replay.run(call, *hooks)
        if is_the_run:
            data.course = course
            data.forget_findings()
            data.result = result
            _keep(data, before)
            value_store.kept.update(drawn)
        return result

    def _measure(self, values: Sequence[Value], arrays: Arrays, stats: _Stats) -> None:
        for value in values:
            found = dialect_named(value.type.library).stats(arrays[value])
            if found is not None:
                stats[value] = found() if callable(found) else found

    def _copies(self, data: RunData, arrays: Arrays) -> Arrays:
        """Of the inputs, which are the caller's to change, and of the weights that a run writes."""
        nodes, written = data.graph.nodes, data.replay().interpreter.written
        held = (v for v in arrays if nodes[v.node].kind is Kind.INPUT or v.buffer in written)
        return copy_all({value: arrays[value] for value in held})


def from_graph(source: tuple[str, object], sample: object = None) -> Trace:
    """`source` is the name of what makes a graph of a library's program, and that program."""
    converter, program = source
    return ProgramRunner().trace(RunData(resolve_name(converter)(program)), (), sample)


def _keep(data: RunData, copies: Arrays) -> None:
    data.value_store.originals.update(copies)
    for value in copies:
        data.value_store.fingerprints.pop(value, None)
