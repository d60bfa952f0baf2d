"""Reading a `.jvt` file. PyTorch is imported only once a tensor is asked for."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from msgspec import Raw, msgpack

from jitviz import container
from jitviz.dialects import dialect_named
from jitviz.ir import PARAMETER, Array, Graph, Kind, Stats, Value
from jitviz.ir.devices import Clock
from jitviz.ir.lifetimes import Lifetimes
from jitviz.ir.tree import tree_values
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.onnx_calling import OnnxConvention, is_onnx_model
from jitviz.storage import Unpacker
from jitviz.storage.arrays import Deferred, blaming, undisturbed
from jitviz.storage.records import Reference, check
from jitviz.traces.data import RunData
from jitviz.traces.file_course import COURSE, read_course
from jitviz.traces.file_format import (
    CLOCK,
    CLOCK_VERSION,
    FORMAT,
    LIFETIMES,
    LIFETIMES_VERSION,
    TraceRecord,
    ValuesRecord,
)
from jitviz.traces.file_state import FileState
from jitviz.traces.moving import Move, bar_shared_generators, move_graph, plan_moves
from jitviz.traces.progress import OutputEdge, VariableFlags
from jitviz.traces.trace import Trace

_NOT_BUILT = object()


class RecordedError(Exception):
    """What the traced code raised, by its class's name and its text."""


def load(path: container.FilePath, *, device: object = None) -> Trace:
    source = container.read(path, FORMAT)
    unpacker = Unpacker(source)
    data = _read(source, unpacker)
    for move in plan_moves(unpacker.types, device):
        if move.targets:
            with unpacker.checking():
                _move(data, unpacker, move)
        move.announce(data.notices)
    return Trace(data)


def from_container(source: container.Container) -> Trace:
    """With the devices that it was recorded on, whether or not they are here."""
    return Trace(_read(source, Unpacker(source)))


def _move(data: RunData, unpacker: Unpacker, move: Move) -> None:
    """No array has been built yet, so their records can still be changed."""
    states = cast(dict[int, Any], undisturbed(data.value_store.random_states))
    own = {node: state[1] for node, state in states.items() if state[0] == move.dialect.name}
    bar_shared_generators(data.graph, move, own)
    move_graph(data.graph, move)
    for node, (library, device, state) in states.items():
        if library == move.dialect.name and device in move.targets:
            kept = None if move.changes_kind(device) else state
            states[node] = library, move.targets[device], kept
    for array in unpacker.arrays:
        record = array.record
        is_taken = move.takes(
            record.library, record.device, is_generator=record.form == "Generator"
        )
        if is_taken:
            record.device = move.targets[record.device]
            if array.memory:
                array.memory.device = record.device


def _read(source: container.Container, unpacker: Unpacker) -> RunData:
    content = unpacker.content(TraceRecord)
    data = RunData(unpacker.graph(content.graph), content.is_block, notices=content.notices)
    with unpacker.checking():
        _fill(data, content)
        if content.values is not None:
            _fill_values(data, content.values, unpacker)
    if LIFETIMES in source.parts:
        version, encoded = source.decode(LIFETIMES, tuple[int, Raw])
        if version <= LIFETIMES_VERSION:  # the rest of a newer file is still of use
            with unpacker.checking():
                data.lifetimes = _checked(msgpack.decode(encoded, type=Lifetimes), data.graph)
    if COURSE in source.parts:
        read_course(source, unpacker, data)
    if CLOCK in source.parts:
        version, encoded = source.decode(CLOCK, tuple[int, Raw])
        if version <= CLOCK_VERSION:
            with unpacker.checking():
                data.graph.clock = msgpack.decode(encoded, type=Clock)
    return data


def _checked(lifetimes: Lifetimes, graph: Graph) -> bytes:
    nodes = graph.nodes
    rows = zip(lifetimes.nodes, lifetimes.indices, lifetimes.sizes, lifetimes.ends, strict=True)
    for row, (node, index, _, end) in enumerate(rows):
        is_value = node < len(nodes) and index < len(nodes[node].outputs)
        start, end = lifetimes.starts.get(row, node), len(nodes) if end is None else end
        check(is_value and node <= start <= end <= len(nodes), "a lifetime is malformed")
    check(sum(lifetimes.sizes) < 2**63, "the buffers are too large")
    return lifetimes.packed()


def _value(graph: Graph, reference: Reference) -> Value:
    return graph.nodes[reference[0]].outputs[reference[1]]


def _fill(data: RunData, content: TraceRecord) -> None:
    graph = data.graph
    if error := content.error:
        data.error = type(error.type_name, (RecordedError,), {})(error.text)
        for note in error.notes:
            data.error.add_note(note)
    progress, state = data.progress, content.state
    check(state.stage < len(state.stages), "the stage is out of range")
    progress.stage, progress.eval_count = state.stage, state.eval_count
    progress.var_flags = [
        (list(map(VariableFlags._make, inputs)), list(map(VariableFlags._make, outputs)))
        for inputs, outputs, _ in state.stages
    ]
    progress.output_edges = [list(map(OutputEdge._make, edges)) for *_, edges in state.stages]
    if content.stats is not None:
        data.stats = {_value(graph, place): Stats(*item) for place, item in content.stats}
    for reader, place, item in content.read_stats:
        data.read_stats[graph.nodes[reader].id, _value(graph, place)] = Stats(*item)
    carried, outputs = {}, set(graph.outputs)
    for node, place in content.carried:
        value = carried[node] = _value(graph, place)
        check(graph.nodes[node].op == PARAMETER and value in outputs, "carried state is malformed")
    data.captured_state = FileState(graph=graph, carried=carried, pinned=dict(content.pinned))
    if is_onnx_model(graph):
        data.convention = OnnxConvention
    data.value_store.barred = {node: reason for reason, node in graph.obstacles}
    data.value_store.is_weightless = content.values is None
    data.value_store.checking = partial(blaming, "the trace's file")


def _fill_values(data: RunData, record: ValuesRecord, unpacker: Unpacker) -> None:
    graph, value_store = data.graph, data.value_store

    def deferred(pairs: Iterable[tuple[Reference, int]]) -> Arrays:
        values = {_value(graph, place): index for place, index in pairs}
        arrays = {value: unpacker.array_for(value, index) for value, index in values.items()}
        return cast(Arrays, Deferred(arrays))

    value_store.originals = deferred((place, index) for place, index, _ in record.originals)
    value_store.kept = deferred(record.kept)
    for place, index, status in record.originals:
        value = _value(graph, place)
        if status == "changed":
            value_store.fingerprints[value] = None
        elif status == "intact" and graph.nodes[value.node].kind is not Kind.INPUT:
            # Replays share this weight. Its fingerprint is taken before any of them can see it.
            value_store.fingerprints[value] = _NOT_BUILT
            callback = partial(_take_fingerprint, value_store.fingerprints, value)
            unpacker.arrays[index].on_built.append(callback)
    value_store.random_states = cast(Any, Deferred())
    for node, library, device, array in record.random_states:
        state: Any = None if array is None else unpacker.arrays[array]
        value_store.random_states[node] = (library, device, state)
    if record.gradients is not None:
        indices = record.gradients.items()
        data.gradients = Deferred({name: unpacker.arrays[index] for name, index in indices})
    if record.result is not None and graph.result is not None:
        arrays = data.result_arrays = deferred(record.result)
        is_whole = all(value in arrays for _, value in tree_values(graph.result))
        check(is_whole, "the result lacks an array")


def _take_fingerprint(fingerprints: dict[Value, object], value: Value, array: Array) -> None:
    fingerprints[value] = dialect_named(value.type.library).fingerprint(array)
