"""What a `CompiledFunction` holds, and how it measures. The view works on this."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter, perf_counter_ns
from typing import Any

import torch

from jitviz.analysis.sequences import align_sequences
from jitviz.capture.sample import Args
from jitviz.dialects import dialect_of
from jitviz.dialects.torch.compiled import Place
from jitviz.errors import warn_caller
from jitviz.ir import Array, Form, Frame, Kind, Node, Origin
from jitviz.ir.files import source_file
from jitviz.lowering.core.handles import Compiled, GraphBreak, HandleTable, numbered
from jitviz.lowering.torch_compile.blaming import error_between
from jitviz.lowering.torch_compile.comparing import ROUNDING, Comparison
from jitviz.lowering.torch_compile.failures import message_of
from jitviz.lowering.torch_compile.matching import computes, is_logged, places_of
from jitviz.lowering.torch_compile.running import Run
from jitviz.lowering.torch_compile.subject import EagerRun, Observation, Outcome, Subject
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Step
from jitviz.traces.trace import data_of

METHOD = "forward"
SAMPLE = "sample"  # the key of the only one that it keeps
# A profile takes the least time of the most runs that fit in these seconds, within these counts.
PROFILE_SECONDS, FEWEST_RUNS, MOST_RUNS = 1.0, 3, 15
_MOST_LINES = 4
_EAGER_NOTICE = "Code under torch.compile ran eagerly"


class Inspection:
    def __init__(
        self, fn: Callable[..., Any], call: Args, backward: bool, options: Mapping[str, Any]
    ) -> None:
        subject = self.subject = Subject(fn, backward, options)
        self.sample = call  # the latest, which a view's buttons run
        self.cautions: list[str] = []  # about the latest measurement
        eager, run = subject.run_eagerly(call, undoes_failure=False), Run()
        eager.rewind()
        subject.run_compiled(eager, run, is_trial=False)
        self.trace, graph = eager.trace, eager.trace.graph
        self._callers = eager.callers
        notices = data_of(self.trace).notices
        notices[:] = [notice for notice in notices if not notice.startswith(_EAGER_NOTICE)]
        observation = Observation(eager, run)
        placement = observation.placement
        built = [graph_call.graph for graph_call in run.graph_calls]
        self._built = {item.identity for item in built}
        self.backend = ", ".join(dict.fromkeys(item.backend for item in built))
        self.graph_count = len(set(built))
        facts = placement.code, placement.fates(), observation.links.matches
        self.shares = placement.shares()
        ops = (node for node in graph.nodes if is_logged(node) and computes(node))
        missing = [node.id for node in ops if facts[1][node.id] == "unmatched"]
        compiled = self.compiled = Compiled(
            *facts, list(self._breaks()), list(self._notices(run)), placement.leaders, missing
        )
        graphs = {METHOD: graph}
        self.table = HandleTable(graph.name, graphs, numbered(graphs), placement.kernels)
        self.table.module_id, self.table.compiled = os.urandom(8).hex(), compiled
        for notice in compiled.notices:
            warn_caller(notice)

    def _breaks(self) -> Iterator[GraphBreak]:
        nodes = self.trace.graph.nodes
        stacks = {node.stack for node in nodes}
        files = {frame.file: frame.source for stack in stacks for frame in stack or ()}

        def frame_at(place: Place, function: str) -> Frame:
            if place[0] not in files:
                files[place[0]] = source_file(place[0])
            return Frame(files[place[0]], place[1], function)

        for place, (function, reason, stack) in self.subject.build.breaks.items():
            frames = (frame_at(at, function) for at in (place, *stack))
            own = next((frame for frame in frames if frame.source.origin is Origin.USER), None)
            yield GraphBreak(reason, frame_at(place, function), own)

    def _notices(self, run: Run) -> Iterator[str]:
        build = self.subject.build
        for failure in build.failures:
            yield f"A graph runs eagerly, since {message_of(failure)}"
        if not run.graph_calls and not build.failures:
            yield "torch.compile built no graph for this call, so all of it runs eagerly."
        is_on_cpu = all(v.type.device == "cpu" for n in self.trace.graph.nodes for v in n.outputs)
        if names := sorted(build.overridden - ({"triton.cudagraphs"} if is_on_cpu else set())):
            yield (
                f"It was compiled without {' and '.join(names)}, which would hide the single "
                "kernels. The kernels are the same, but launching them costs more here."
            )

    def compare(self, call: Args) -> None:
        findings, subject = self.table.findings, self.subject
        with self._measuring("compare", call) as eager:
            wanted = eager.own_outcome()
            eager.rewind()
            run = Run(keeps_values=True)
            got = eager.outcome(*self._run_compiled(eager, run))
            eager.rewind()
            observation = Observation(eager, run)
            handles, found = self._handles_of(observation), findings.reset(METHOD)
            comparison = Comparison(observation)
            for row, remark in comparison.rows():
                if (handle := handles.get(row.handle)) is not None:
                    found.remarks[handle] = remark
                    findings.note(METHOD, row._replace(handle=handle))
            error = _worst_error(got, wanted, comparison.is_noise)
            is_random = any(remark.random for remark in found.remarks.values())
            is_off = any(row.own_error > ROUNDING for row in found.rows.values())
            if observation.links.detours and (is_off or (error > ROUNDING and not is_random)):
                self._caution(
                    "The function runs other ops when it is compiled, so these errors may not be "
                    f"the compiler's. See {_listed(observation.links.detours)}."
                )
            if error > ROUNDING and is_random:
                return
            found.errors[SAMPLE], found.judged = error, frozenset([SAMPLE])
            if error <= ROUNDING:
                return
            eager.rewind()
            again = subject.run_eagerly(call)
            change = _worst_error(again.own_outcome(), wanted)
            again.rewind()
            seen = max((row.error for row in found.rows.values() if row.error >= 0), default=0)
            if change > error / 10:
                self._caution(
                    f"Two eager calls on this sample differ by {change:.2g}, so these errors are "
                    "not the compiler's. The function reads something that cannot be put back, "
                    "such as an iterator, a file or the clock."
                )
            elif seen < error / 100 and not observation.links.detours:
                self._caution(f"The results differ by {error:.2g}, in a value that no row covers.")

    def profile(self, call: Args) -> None:
        with self._measuring("profile", call) as eager:
            eager.rewind()
            first = Run()
            self._run_compiled(eager, first)
            observation = Observation(eager, first)
            placement = observation.placement

            def time_kernels() -> Mapping[int, float]:
                eager.rewind()
                self.subject.run_compiled(eager, run := Run(logs_ops=False))
                is_alike = [item.launch for item in run.launches] == [
                    i.launch for i in first.launches
                ]
                launches = run.launches if is_alike else first.launches
                return {at: launches[own].time_us for at, own in enumerate(placement.positions)}

            times = _least(time_kernels)
            eager.rewind()
            replaced = defaultdict[int, float](float)
            op_times = _least(lambda: _time_ops(eager))
            for handle, positions in placement.shares().items():
                for position in positions:
                    replaced[position] += op_times.get(handle, 0) / len(positions)
            handles = self._handles_of(observation)
            keys = [(k.op_type, tuple(map(handles.get, k.handles))) for k in placement.kernels]
            own = [(kernel.op_type, kernel.handles) for kernel in self.table.kernels]
            pairs = align_sequences([(own, keys)], lambda at, other: own[at] == keys[other])
            names = {self.table.kernels[at].name: other for at, other in pairs}
            self.table.findings.eager_times = {name: replaced[at] for name, at in names.items()}
            self.table.findings.times = {name: times[at] for name, at in names.items()}

    @contextmanager
    def _measuring(self, activity: str, call: Args) -> Iterator[EagerRun]:
        """Trace the call afresh, since the weights may have moved on. It leaves no effects."""
        with self.table.findings.during(activity, METHOD), self.subject.as_inspected():
            self.cautions = []
            eager = self.subject.run_eagerly(call)
            try:
                yield eager
            finally:
                eager.rewind()
            self.sample = call

    def _run_compiled(self, eager: EagerRun, run: Run) -> tuple[Any, dict[str, Any] | None]:
        """On the inspected shapes it may compile, since a second step often differs."""
        graphs = self.trace.graph, eager.trace.graph
        ours, theirs = ([node.outputs[0].type for node in graph.inputs] for graph in graphs)
        outcome = self.subject.run_compiled(eager, run, may_compile=ours == theirs)
        if not self._built.issuperset(call.graph.identity for call in run.graph_calls):
            self._caution(
                "torch.compile has built other graphs for this call than those that were "
                "inspected, and these figures are theirs. Inspect it again to see their kernels."
            )
        return outcome

    def _caution(self, text: str) -> None:
        self.cautions.append(text)
        warn_caller(text)

    def _handles_of(self, observation: Observation) -> dict[int, int]:
        """From the ids of another trace of the function to the handles of the same ops."""
        graph = observation.eager.trace.graph
        callers = self._callers | observation.eager.callers

        def key_of(node: Node) -> object:
            line = next((place for place in places_of(node) if place not in callers), None)
            return node.op, node.stage, node.scope.path, line

        ours, theirs = (list(map(key_of, side.nodes)) for side in (self.trace.graph, graph))
        pairs = align_sequences([(ours, theirs)], lambda at, other: ours[at] == theirs[other])
        handles = {other: at for at, other in pairs}
        strangers = [at for at in observation.placement.shares() if at not in handles]
        if not self.cautions and (count := sum(computes(graph.nodes[at]) for at in strangers)):
            self._caution(
                f"This call took another path than the one that was inspected, so no row has "
                f"{count:,} of its compiled ops. Inspect it on this sample to see them."
            )
        return handles


def _listed(places: Sequence[Place]) -> str:
    """The user's own lines first."""
    lines = [(source_file(file), line) for file, line in places]
    lines.sort(key=lambda item: item[0].origin is not Origin.USER)
    named = [f"{os.path.basename(source.title)}:{line}" for source, line in lines[:_MOST_LINES]]
    more = len(lines) - len(named)
    return ", ".join(named) + f" and {more:,} more" * bool(more)


def _worst_error(
    got: Outcome, wanted: Outcome, is_noise: Callable[[Array], bool] = lambda _: False
) -> float:
    if len(got) != len(wanted):
        return math.inf
    worst = 0.0
    for ours, theirs in zip(got, wanted, strict=True):
        if ours is None or theirs is None:  # a compiled graph may give zeros for no gradient
            only = theirs if ours is None else ours
            worst = math.inf if only is not None and only.any() else worst
        elif _holds_numbers(ours) and not is_noise(ours):
            worst = max(worst, error_between(ours, theirs).error)
    return worst


def _holds_numbers(array: Array) -> bool:
    dialect = dialect_of(array)
    return dialect is not None and dialect.type_of(array).form is not Form.GENERATOR


def _least(measure: Callable[[], Mapping[int, float]]) -> dict[int, float]:
    runs, start = [measure()], perf_counter()
    while len(runs) < FEWEST_RUNS or (
        len(runs) < MOST_RUNS and perf_counter() - start < PROFILE_SECONDS
    ):
        runs.append(measure())
    return {key: min(run[key] for run in runs) for key in runs[0]}


def _time_ops(eager: EagerRun) -> dict[int, float]:
    """Microseconds by node id. A trace's own times include the first call's set-up."""
    times = {}

    def timed(step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        devices = {value.type.device for value in step.node.outputs} - {"cpu", "meta"}

        def call(*args: Any, **kwargs: Any) -> Any:
            start = perf_counter_ns()
            result = step.function(*args, **kwargs)
            for device in devices:
                torch.accelerator.synchronize(device)
            times[step.node.id] = (perf_counter_ns() - start) / 1000
            return result

        evaluate(replace(step, function=call), arrays)

    ops = [node.id for node in eager.trace.graph.nodes if node.kind is Kind.OP]
    eager.values().start([], Hooks(around=timed), writers=ops).finish()
    return times
