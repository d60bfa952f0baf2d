"""Writing a `.jvt` file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import msgpack

from jitviz import container
from jitviz.ir import Array, Kind, Value
from jitviz.ir.devices import Clock
from jitviz.ir.lifetimes import Lifetimes
from jitviz.ir.tree import Branch, Tree, stands_alone, tree_values
from jitviz.runtime.state.objects import children_of
from jitviz.runtime.value_store import ValueStore
from jitviz.storage import COMPRESSED, Packer
from jitviz.storage.arrays import ArrayWriter, StoredArray, undisturbed
from jitviz.storage.records import Reference, reference, storable
from jitviz.traces.data import RunData
from jitviz.traces.file_course import COURSE, course_parts
from jitviz.traces.file_format import (
    CLOCK,
    CLOCK_VERSION,
    FORMAT,
    LIFETIMES,
    LIFETIMES_VERSION,
    ErrorRecord,
    StateRecord,
    TraceRecord,
    ValuesRecord,
)
from jitviz.traces.file_state import detach
from jitviz.traces.saved_draws import device_draws


def save(data: RunData, path: container.FilePath, weights: bool) -> None:
    data.require_finished()
    data.require_unpatched("saved")
    detached = detach(data.graph, data.captured_state)
    packer, stats, error = Packer(), data.stats, data.error
    notes = [storable(str(note)) for note in getattr(error, "__notes__", ())]
    content = TraceRecord(
        packer.graph(detached.graph, weights=weights),
        data.is_block,
        None if error is None else ErrorRecord(type(error).__name__, storable(str(error)), notes),
        list(map(storable, data.notices)),
        _state(data, data.progress.eval_count),
        None if stats is None else [(reference(value), item) for value, item in stats.items()],
        [(reader, reference(value), item) for (reader, value), item in data.read_stats.items()],
        _values(data, packer.arrays) if weights and not data.value_store.is_weightless else None,
        [(node, reference(value)) for node, value in detached.carried.items()],
        list(detached.pinned.items()),
    )
    course = course_parts(data, packer.arrays if content.values else None)
    parts = packer.parts(content) | course
    if data.lifetimes is not None:
        parts[LIFETIMES] = msgpack.encode((LIFETIMES_VERSION, Lifetimes.unpacked(data.lifetimes)))
    if data.clock is not Clock.LAUNCH:
        parts[CLOCK] = msgpack.encode((CLOCK_VERSION, data.clock))
    container.write(path, FORMAT, parts, (*COMPRESSED, LIFETIMES, COURSE))


def portable_parts(data: RunData, notices: list[str]) -> dict[str, container.Part]:
    """The graph alone, for version control: no arrays, statistics, times or folder names."""
    packer = Packer(portable=True)
    graph = packer.graph(replace(data.graph, obstacles=[]), weights=False, arrays=False)
    state = _state(data, eval_count=0)
    content = TraceRecord(graph, data.is_block, None, notices, state, None, [], None, [], [])
    return packer.parts(content)


def _state(data: RunData, eval_count: int) -> StateRecord:
    pairs = zip(data.progress.var_flags, data.progress.output_edges, strict=True)
    stages: Any = [(*flags, edges) for flags, edges in pairs]
    return StateRecord(data.progress.stage, eval_count, stages)


def _values(data: RunData, writer: ArrayWriter) -> ValuesRecord:
    value_store = data.value_store
    gradients = None
    if data.gradients is not None:
        indices = {name: writer.add(item) for name, item in undisturbed(data.gradients).items()}
        gradients = {name: index for name, index in indices.items() if index is not None}
    return ValuesRecord(
        list(_originals(value_store, data.is_block, writer)),
        _added(value_store.kept, writer) + _added(device_draws(value_store), writer),
        [
            (node, library, device, writer.add(_as_array(state)))
            for node, (library, device, state) in undisturbed(value_store.random_states).items()
        ],
        gradients,
        _result(data, writer),
    )


def _originals(value_store: ValueStore, is_block: bool, writer: ArrayWriter) -> Iterator[Any]:
    for value, array in undisturbed(value_store.originals).items():
        if value not in value_store.fingerprints:
            status = "copy"
        elif type(array) is StoredArray and array.built is None:
            status = "changed" if value_store.fingerprints[value] is None else "intact"
        else:
            status = "intact" if value_store.is_intact(value) else "changed"
        # A block replays on its inputs as they are now. Other changed arrays are of no use.
        needed = is_block or value_store.graph.nodes[value.node].kind is not Kind.INPUT
        if (needed or status != "changed") and (index := writer.add(array)) is not None:
            yield reference(value), index, status


def _as_array(state: object) -> Array:
    """NumPy's global state is a dict, which is stored as a generator in that state."""
    if not isinstance(state, dict):
        return state
    generator = np.random.RandomState(getattr(np.random, state["bit_generator"])(0))
    generator.set_state(state)
    return generator


def _added(arrays: Mapping[Value, Array], writer: ArrayWriter) -> list[tuple[Reference, int]]:
    indices = ((value, writer.add(array)) for value, array in undisturbed(arrays).items())
    return [(reference(value), index) for value, index in indices if index is not None]


def _result(data: RunData, writer: ArrayWriter) -> list[tuple[Reference, int]] | None:
    tree = data.graph.result
    if data.result_arrays is not None:
        return _added(data.result_arrays, writer)
    added = _added(dict(_arrays_of(tree, data.result)), writer)
    complete = len(added) == len({value for _, value in tree_values(tree)})
    return added if tree is not None and complete and stands_alone(tree) else None


def _arrays_of(tree: Tree | None, obj: object) -> Iterator[tuple[Value, Array]]:
    if isinstance(tree, Value):
        yield tree, obj
    elif isinstance(tree, Branch):
        children = children_of(obj) or {}
        for key, child in tree.children.items():
            yield from _arrays_of(child, children.get(key))
