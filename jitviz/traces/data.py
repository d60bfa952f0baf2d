"""The one owner of a run's data. `Trace` is its public face, and `data_of(trace)` gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

from jitviz.analysis import nonfinite
from jitviz.analysis.attention import Attention, attention_weights, find_attention
from jitviz.analysis.comparison.report import Comparison
from jitviz.analysis.comparison.run import Run
from jitviz.analysis.diff import Alignment, align
from jitviz.analysis.memory.buffers import buffers_of
from jitviz.analysis.memory.report import Measured, Memory
from jitviz.analysis.outline import Outline
from jitviz.analysis.statistics import RunStats, measure_again
from jitviz.dialects import dialect_named
from jitviz.errors import PatchError, ReplayError, UsageError
from jitviz.ir import Array, Graph, Node, Stats, Value
from jitviz.ir.devices import Clock
from jitviz.ir.lifetimes import Lifetimes
from jitviz.ir.nesting import has_bodies
from jitviz.runtime.calling import CallingConvention
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.patches import Patch
from jitviz.runtime.replay import Replay
from jitviz.runtime.state.captured import CapturedState
from jitviz.runtime.state.trees import Binding
from jitviz.runtime.value_store import ValueStore
from jitviz.traces.comparable import NO_GRADIENTS, comparable_store, end_of_true_part
from jitviz.traces.progress import Progress

if TYPE_CHECKING:
    from jitviz.analysis.bodies.course import Course
    from jitviz.traces.interior import Birth, Interior


@dataclass(eq=False)
class Patched:
    """How a patched run differs from the recorded one."""

    patches: list[Patch]  # in running order
    replay: Replay  # without them
    # Each patch of an op's value, as the arrays that it gave in this run.
    settled: dict[Patch, Patch] = field(default_factory=dict)
    # The nodes that do not hold with the patches, and why.
    untrue: dict[int, str] = field(default_factory=dict)

    def by_node(self) -> dict[int, list[Patch]]:
        found: dict[int, list[Patch]] = {}
        for patch in self.patches:
            found.setdefault(patch.values[0].node, []).append(patch)
        return found


@dataclass(eq=False)
class RunData:
    """All that a trace holds, whether it was recorded, loaded or imported.

    Capture, a file's reader or an importer fills it in. `Trace(data)` then hands it to the user.
    """

    graph: Graph
    is_block: bool = False  # if so, a replay may leave out its inputs
    stats: dict[Value, Stats] | None = None
    # With stats: operands as their reader found them, where a write through an alias came between.
    read_stats: dict[tuple[int, Value], Stats] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    error: BaseException | None = None
    gradients: Mapping[str, Array] | None = None
    # From a file: the arrays that `result` is built of when it is first read.
    result_arrays: Arrays | None = None
    convention: type[CallingConvention] = CallingConvention
    # What a call of the trace does, if it is more than a replay.
    on_call: Callable[[RunData, Sequence[object], Mapping[str, object]], object] | None = None
    # While a block records: what `Trace.input` calls.
    take_input: Callable[[object, str | None], object] | None = None
    # What `jv.trace` called, and how many arguments it gave by position.
    called: tuple[Callable[..., object], int] | None = None
    patched: Patched | None = None
    lifetimes: bytes | None = None  # a recorded run's `Lifetimes`, packed
    course: Course | None = None  # what ran inside subgraphs, if the run noted it
    value_store: ValueStore = field(init=False)
    progress: Progress = field(init=False)

    def __post_init__(self) -> None:
        self.value_store = ValueStore(self.graph)
        self.progress = Progress(self.graph)
        self._captured_state: CapturedState | None = None
        self._replay: Replay | None = None
        self.forget_findings()

    def forget_findings(self) -> None:
        """Call when another run takes this one's place."""
        self._measured: RunStats | None = None
        self._nonfinite_path: list[int] | None = None
        self._interior: Interior | None = None

    def interior(self) -> Interior | None:
        """None unless the graph has subgraphs."""
        if self._interior is None and not self.progress.active and has_bodies(self.graph):
            from jitviz.traces.interior import Interior  # storage is slow to import

            self._interior = Interior(self.value_store, self.stats, self.course)
        return self._interior

    @property
    def captured_state(self) -> CapturedState | None:
        """The Python state around the call, which a replay checks and updates."""
        return self._captured_state and self._captured_state.completed()

    @captured_state.setter
    def captured_state(self, state: CapturedState) -> None:
        self._captured_state = state

    @cached_property
    def result(self) -> object:
        """What the code returned. A recording assigns it."""
        if self.result_arrays is None or self.graph.result is None:
            return None
        copies = {
            value: dialect_named(value.type.library).copy(array)
            for value, array in self.result_arrays.items()
        }
        return Binding().build(self.graph.result, copies)

    @property
    def clock(self) -> Clock:
        """A device's own times are read when the recording ends."""
        return Clock.LAUNCH if self.progress.active else self.graph.clock

    def require_open(self) -> None:
        if self.progress.graph is None:
            raise UsageError("this trace is closed")

    def require_finished(self) -> None:
        self.require_open()
        if self.progress.active:
            raise UsageError("this trace is still recording: wait until its block has ended")

    def require_unpatched(self, action: str) -> None:
        """Whatever takes the graph elsewhere calls this, since the patches are no part of it."""
        if self.patched:
            raise PatchError(
                f"a patched trace cannot be {action}, since its patches are not in its graph. "
                "jv.trace(patched, sample) records them as ops, in a trace that can."
            )

    def replay(self) -> Replay:
        self.require_finished()
        self.require_unpatched("used as a plain graph")
        if self._replay is None:
            fallback = partial(_traced_input, self.value_store) if self.is_block else None
            self._replay = Replay(self.graph, self.captured_state, fallback, self.convention)
        return self._replay

    def measured(self) -> RunStats:
        """The recorded statistics, or else those of a second run."""
        if self.stats is not None:
            return self.stats, self.read_stats
        if self._measured is None:
            try:
                self.require_finished()
                self._measured = measure_again(self.value_store, self.graph.nodes)
            except (ReplayError, UsageError) as error:
                raise UsageError(
                    "finding the first NaN needs statistics, and the values cannot be computed "
                    "again: trace again with stats=True, or with %%trace --stats.\n"
                    f"The cause: {error}"
                ) from error
        return self._measured

    def nonfinite_path(self) -> list[int]:
        """The ids of the nodes that carry harmful NaN or infinity, from where it starts."""
        birth = self.birth()
        return list(birth.path) if birth else self._outer_nonfinite_path()

    def birth(self) -> Birth | None:
        """Of a graph with subgraphs: that path as it runs through them."""
        self.require_open()
        if (interior := self.interior()) and interior.birth is None:
            path = self._outer_nonfinite_path()
            interior.birth = interior.search(path, self.measured()[0], self.is_block)
        return interior.birth if interior else None

    def _outer_nonfinite_path(self) -> list[int]:
        stats, read_stats = self.measured()
        path, running = self._nonfinite_path, self.progress.active
        if path is None:
            value_store = None if running else self.value_store
            path = nonfinite.nonfinite_path(
                self.graph, stats, read_stats, value_store, is_block=self.is_block
            )
            self._nonfinite_path = None if running else path
        return list(path)

    def attention(self, target: int | str) -> Attention:
        store = self.value_store
        if interior := self.interior():
            if interior.is_inside(target):
                store, target = interior.unrolled.store, interior.in_unrolled(target)
            elif isinstance(target, str) and interior.holds_bodies(target):
                store = interior.unrolled.store
        return attention_weights(store, find_attention(store.graph, target))

    def memory(self, device: str | None) -> Memory:
        self.require_finished()
        if self.lifetimes is None:
            unmeasured = "was imported or kept by a watch, or its file has none to read"
            cause = "was patched" if self.patched else unmeasured
            raise UsageError(
                f"this trace has no lifetimes, since it {cause}. "
                "Only a run shows when its buffers are freed: trace the code to measure its memory."
            )
        lifetimes = Lifetimes.unpacked(self.lifetimes)
        buffers = buffers_of(self.graph, lifetimes, is_block=self.is_block)
        return Memory(Measured(self.graph, buffers, lifetimes, self.is_block, self.error), device)

    def aligned_with(self, other: RunData) -> Alignment:
        for run in (self, other):
            run.require_finished()
        found = align(self._outline(), other._outline())
        interiors = self.interior(), other.interior()
        found.ids = [side.inlined.ids if side else None for side in interiors]
        return found

    def _outline(self) -> Outline:
        if interior := self.interior():
            inlined, stats = interior.inlined, interior.stats
            return Outline(
                inlined.graph,
                None if stats is None else inlined.stats(stats),
                inlined.store_like(self.value_store),
                inlined.patches(self.patched.patches if self.patched else ()),
            )
        patches = self.patched.by_node() if self.patched else {}
        return Outline(self.graph, self.stats, self.value_store, patches)

    def compared_with(self, other: RunData, rtol: float) -> Comparison:
        end, other_end = (
            end_of_true_part(side.graph, side.patched.untrue if side.patched else ())
            for side in (self, other)
        )
        if self.graph is other.graph:
            end = other_end = min(filter(None, (end, other_end)), default=None)
        comparison = Comparison(self._unrolled_run(end), other._unrolled_run(other_end), rtol)
        for interior in filter(None, (self.interior(), other.interior())):
            said = comparison.not_compared
            said += [text for text in interior.not_looked_into() if text not in said]
        if end or other_end:
            comparison.not_compared.append(NO_GRADIENTS)
        return comparison

    def _unrolled_run(self, end: int | None) -> Run:
        run = self.as_run(end)
        if not (interior := self.interior()):
            return run
        unrolled = interior.unrolled
        store = comparable_store(unrolled.store, end and unrolled.start_of(self.graph.nodes[end]))
        return Run(store, is_block=self.is_block, failure=run.failure, flat=unrolled)

    def as_run(self, end: int | None = None) -> Run:
        self.require_finished()
        failure = "" if self.error is None else type(self.error).__name__
        store = comparable_store(self.value_store, end)
        return Run(store, is_block=self.is_block, failure=failure)


def _traced_input(value_store: ValueStore, node: Node) -> Array:
    """An input that a block's replay is not given is the array that was traced."""
    value = node.outputs[0]
    if value in value_store.fingerprints:
        return value_store.originals[value]
    return dialect_named(value.type.library).copy(value_store.original(node, node))
