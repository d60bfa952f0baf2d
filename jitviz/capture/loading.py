"""Reading a `.jvt` file. PyTorch is imported only once a tensor is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from jitviz import container
from jitviz.capture.detach import Detached
from jitviz.capture.state import OutputEdge, TracingState, VariableFlags
from jitviz.capture.trace import FilePath, Trace
from jitviz.capture.trace_file import FORMAT, ErrorRecord, StateRecord, TraceRecord, ValuesRecord
from jitviz.dialects import dialect_named, dialect_of
from jitviz.errors import ReplayError
from jitviz.ir import PARAMETER, Graph, Kind, Node, Stats, Value
from jitviz.ir.tree import tree_values
from jitviz.runtime.inputs import bind_arguments
from jitviz.runtime.interpreter import Arrays, Step, refusal
from jitviz.runtime.onnx_replay import OnnxReplay, is_onnx_model, unboxed
from jitviz.runtime.recall import Recall
from jitviz.runtime.replay import Replay
from jitviz.runtime.surroundings import Surroundings, Visit
from jitviz.runtime.trees import RETRACE, Binding
from jitviz.storage import Unpacker
from jitviz.storage.arrays import Deferred, blaming
from jitviz.storage.records import Reference, check

_NOT_BUILT = object()


class RecordedError(Exception):
    """What the traced code raised, by its class's name and its text."""


class LoadedTrace(Trace):
    """A trace from a file."""

    _result: Any

    def __init__(self, graph: Graph, *, stats: bool, is_block: bool) -> None:
        super().__init__(graph, stats=stats, is_block=is_block)
        self._detached = Detached()
        self._surroundings = _CarriedState(graph=graph, carried=self._detached.carried)
        self._record.recall = _FileRecall(graph)
        self._result_arrays: Arrays | None = None
        self._is_weightless = False

    @property
    def result(self) -> Any:
        if self._result is _NOT_BUILT:
            assert self._result_arrays is not None and self.graph.result is not None
            copies = {
                value: dialect_named(value.type.library).copy(array)
                for value, array in self._result_arrays.items()
            }
            self._result = Binding().build(self.graph.result, copies)
        return self._result

    @result.setter
    def result(self, result: Any) -> None:
        self._result, self._result_arrays = result, None

    @property
    def gradients(self) -> dict[str, Any]:
        if self._is_weightless and self.state.num_stages > 1:
            raise ReplayError("the gradients were not saved: save the trace with weights=True")
        return dict(super().gradients)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._detached.pinned:
            self._check_pinned(bind_arguments(self.graph, args, kwargs, partial=True).arrays)
        return super().__call__(*args, **kwargs)

    def value(self, node_id: int) -> Any:
        return unboxed(super().value(node_id))

    def _replayer(self) -> Replay:
        if self._replay is None and is_onnx_model(self.graph):
            self._replay = OnnxReplay(self.graph)
        return super()._replayer()

    def _check_pinned(self, arrays: Arrays) -> None:
        for value, array in arrays.items():
            digest, dialect = self._detached.pinned.get(value.node), dialect_of(array)
            if digest and dialect and dialect.digest(array) != digest:
                raise ReplayError(
                    f"argument {self.graph.nodes[value.node].label} was, when traced, also an "
                    f"array that the code reached by name, and has other data now. {RETRACE}"
                )


@dataclass(eq=False, kw_only=True)
class _CarriedState(Surroundings):
    """Parameters that the call rebinds go on in the graph's own arrays."""

    graph: Graph
    carried: dict[int, Value]

    def revisit(self, substitutes: Any = None) -> Visit:
        return _Carrying(self)


class _Carrying(Visit):
    _surroundings: _CarriedState

    def store(self, binding: Binding, arrays: Arrays) -> None:
        state = self._surroundings
        state.graph.arrays.update({node: arrays[value] for node, value in state.carried.items()})


@dataclass(eq=False)
class _FileRecall(Recall):
    is_weightless: bool = field(default=False, init=False)
    # Why some nodes must not run, by id.
    barred: dict[int | None, str] = field(default_factory=dict, init=False)

    def _plan(self, pending: list[int], target: Node) -> tuple[list[Node], Arrays]:
        if self.is_weightless:
            reason = f"the value of node {target.id} is not in the file"
            raise refusal(target, reason, "Save the trace with weights=True to keep its values.")
        nodes, known = super()._plan(pending, target)
        for node in nodes:
            if node.id in self.barred:
                raise refusal(node, self.barred[node.id])
        return nodes, known

    def _evaluate(self, step: Step, arrays: Arrays) -> None:
        with blaming("the trace's file"):  # only its library can check a random state
            super()._evaluate(step, arrays)


def load(path: FilePath) -> LoadedTrace:
    unpacker = Unpacker(container.read(path, FORMAT))
    content = unpacker.content(TraceRecord)
    graph = unpacker.graph(content.graph)
    with unpacker.checking():
        trace = LoadedTrace(graph, stats=content.stats is not None, is_block=content.is_block)
        _fill(trace, content)
        if content.values is not None:
            _fill_values(trace, content.values, unpacker)
    # Whatever else runs these nodes again stops at them, as at a draw that was not kept.
    barred = {node: ("numpy", "cpu", None) for _, node in graph.obstacles if node is not None}
    trace._record.recall.random_states.update(barred)
    return trace


def _value(graph: Graph, reference: Reference) -> Value:
    return graph.nodes[reference[0]].outputs[reference[1]]


def _fill(trace: LoadedTrace, content: TraceRecord) -> None:
    graph, record = trace.graph, trace._record
    trace.error = None if content.error is None else _error(content.error)
    record.notices += content.notices
    _fill_state(trace.state, content.state)
    if content.stats is not None:
        record.stats = {_value(graph, place): Stats(*item) for place, item in content.stats}
    for reader, place, item in content.read_stats:
        record.read_stats[graph.nodes[reader].id, _value(graph, place)] = Stats(*item)
    outputs = set(graph.outputs)
    for node, place in content.carried:
        value = trace._detached.carried[node] = _value(graph, place)
        check(graph.nodes[node].op == PARAMETER and value in outputs, "carried state is malformed")
    trace._detached.pinned.update(content.pinned)
    recall = cast(_FileRecall, record.recall)
    recall.barred = {node: reason for reason, node in graph.obstacles}
    recall.is_weightless = trace._is_weightless = content.values is None


def _error(record: ErrorRecord) -> BaseException:
    error = type(record.type_name, (RecordedError,), {})(record.text)
    for note in record.notes:
        error.add_note(note)
    return error


def _fill_state(state: TracingState, record: StateRecord) -> None:
    check(record.stage < len(record.stages), "the stage is out of range")
    state.stage, state.eval_count = record.stage, record.eval_count
    state.num_stages = len(record.stages)
    state.var_flags = [
        (list(map(VariableFlags._make, inputs)), list(map(VariableFlags._make, outputs)))
        for inputs, outputs, _ in record.stages
    ]
    state.output_edges = [list(map(OutputEdge._make, edges)) for *_, edges in record.stages]


def _fill_values(trace: LoadedTrace, record: ValuesRecord, unpacker: Unpacker) -> None:
    graph, recall = trace.graph, trace._record.recall

    def deferred(pairs: list[Any]) -> Any:
        values = [(_value(graph, place), index) for place, index, *_ in pairs]
        return Deferred({value: unpacker.array_for(value, index) for value, index in values})

    recall.originals, recall.kept = deferred(record.originals), deferred(record.kept)
    for place, index, status in record.originals:
        value = _value(graph, place)
        if status == "changed":
            recall.fingerprints[value] = None
        elif status == "intact" and graph.nodes[value.node].kind is not Kind.INPUT:
            # Replays share this weight. Its fingerprint is taken before any of them can see it.
            recall.fingerprints[value] = _NOT_BUILT
            callback = partial(_take_fingerprint, recall.fingerprints, value)
            unpacker.arrays[index].on_built.append(callback)
    recall.random_states = cast(Any, Deferred())
    for node, library, device, array in record.random_states:
        state: Any = None if array is None else unpacker.arrays[array]
        if state is not None and library == "numpy":
            state = state.get().get_state(legacy=False)
        recall.random_states[node] = (library, device, state)
    if record.gradients is not None:
        gradients = {name: unpacker.arrays[index] for name, index in record.gradients.items()}
        trace._gradients = cast(Any, Deferred(gradients))
    if record.result is not None and graph.result is not None:
        arrays = deferred(record.result)
        is_whole = all(value in arrays for _, value in tree_values(graph.result))
        check(is_whole, "the result lacks an array")
        trace._result, trace._result_arrays = _NOT_BUILT, arrays


def _take_fingerprint(fingerprints: dict[Value, object], value: Value, array: Any) -> None:
    fingerprints[value] = dialect_named(value.type.library).fingerprint(array)
