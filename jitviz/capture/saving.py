"""`Trace.save`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jitviz import container
from jitviz.capture.detach import Detached, detach
from jitviz.capture.loading import LoadedTrace
from jitviz.capture.state import TracingState
from jitviz.capture.trace import FilePath, Trace
from jitviz.capture.trace_file import FORMAT, ErrorRecord, StateRecord, TraceRecord, ValuesRecord
from jitviz.ir import Kind, Value
from jitviz.ir.tree import Branch, Same, Tree, tree_values
from jitviz.runtime.objects import children_of
from jitviz.runtime.recall import Recall
from jitviz.storage import COMPRESSED, Packer
from jitviz.storage.arrays import ArrayWriter, StoredArray, undisturbed
from jitviz.storage.graph_writer import reference
from jitviz.storage.records import Reference, storable


def save(trace: Trace, path: FilePath, weights: bool) -> None:
    trace._require_finished()
    graph, record, detached = trace.graph, trace._record, _detached(trace)
    graph = replace(
        graph,
        arrays={**undisturbed(graph.arrays), **detached.weights},
        obstacles=graph.obstacles + detached.obstacles,
    )
    has_values = weights and not (isinstance(trace, LoadedTrace) and trace._is_weightless)
    packer = Packer()
    stats: Any = record.stats
    content = TraceRecord(
        packer.graph(graph, weights=weights),
        trace._is_block,
        None if trace.error is None else _error(trace.error),
        list(map(storable, record.notices)),
        _state(trace.state),
        None if stats is None else [(reference(value), item) for value, item in stats.items()],
        [(reader, reference(value), item) for (reader, value), item in record.read_stats.items()],
        _values(trace, packer.arrays) if has_values else None,
        [(node, reference(value)) for node, value in detached.carried.items()],
        list(detached.pinned.items()),
    )
    container.write(path, FORMAT, packer.parts(content), COMPRESSED)


def _detached(trace: Trace) -> Detached:
    if isinstance(trace, LoadedTrace):
        return trace._detached
    return detach(trace.graph, trace._surroundings) if trace._surroundings else Detached()


def _error(error: BaseException) -> ErrorRecord:
    notes = [storable(str(note)) for note in getattr(error, "__notes__", ())]
    return ErrorRecord(type(error).__name__, storable(str(error)), notes)


def _state(state: TracingState) -> StateRecord:
    pairs = zip(state.var_flags, state.output_edges, strict=True)
    stages: Any = [(*flags, edges) for flags, edges in pairs]
    return StateRecord(state.stage, state.eval_count, stages)


def _values(trace: Trace, writer: ArrayWriter) -> ValuesRecord:
    recall = trace._record.recall
    gradients = None
    if trace._gradients is not None:
        indices = {name: writer.add(item) for name, item in undisturbed(trace._gradients).items()}
        gradients = {name: index for name, index in indices.items() if index is not None}
    return ValuesRecord(
        list(_originals(recall, trace._is_block, writer)),
        _added(undisturbed(recall.kept), writer),
        [
            (node, library, device, writer.add(_as_array(state)))
            for node, (library, device, state) in undisturbed(recall.random_states).items()
        ],
        gradients,
        _result(trace, writer),
    )


def _originals(recall: Recall, is_block: bool, writer: ArrayWriter) -> Iterator[Any]:
    for value, array in undisturbed(recall.originals).items():
        if value not in recall.fingerprints:
            status = "copy"
        elif type(array) is StoredArray and array.built is None:
            status = "changed" if recall.fingerprints[value] is None else "intact"
        else:
            status = "intact" if recall.is_intact(value) else "changed"
        # A block replays on its inputs as they are now. Other changed arrays are of no use.
        needed = is_block or recall.graph.nodes[value.node].kind is not Kind.INPUT
        if (needed or status != "changed") and (index := writer.add(array)) is not None:
            yield reference(value), index, status


def _as_array(state: Any) -> Any:
    """NumPy's global state is a dict, which is stored as a generator in that state."""
    if not isinstance(state, dict):
        return state
    generator = np.random.RandomState(getattr(np.random, state["bit_generator"])(0))
    generator.set_state(state)
    return generator


def _added(arrays: Any, writer: ArrayWriter) -> list[tuple[Reference, int]]:
    indices = ((value, writer.add(array)) for value, array in arrays.items())
    return [(reference(value), index) for value, index in indices if index is not None]


def _result(trace: Trace, writer: ArrayWriter) -> list[tuple[Reference, int]] | None:
    tree = trace.graph.result
    if isinstance(trace, LoadedTrace):
        arrays = trace._result_arrays
        return None if arrays is None else _added(undisturbed(arrays), writer)
    added = _added(dict(_arrays_of(tree, trace.result)), writer)
    complete = len(added) == len({value for _, value in tree_values(tree)})
    return added if tree is not None and complete and _stands_alone(tree, set()) else None


def _stands_alone(tree: Tree, seen: set[int]) -> bool:
    """Whether the result holds no object among the arguments, which only a call supplies."""
    if isinstance(tree, Branch):
        seen.add(tree.index)
        return all(_stands_alone(child, seen) for child in tree.children.values())
    return not isinstance(tree, Same) or tree.index in seen


def _arrays_of(tree: Tree | None, obj: Any) -> Iterator[tuple[Value, Any]]:
    if isinstance(tree, Value):
        yield tree, obj
    elif isinstance(tree, Branch):
        children = children_of(obj) or {}
        for key, child in tree.children.items():
            yield from _arrays_of(child, children.get(key))
