"""Running a trace again with patches, which gives a new trace of the same graph."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import cast

from jitviz.analysis.patch_reach import moved_by, untrue_after
from jitviz.analysis.statistics import stats_of
from jitviz.analysis.targets import is_leaf
from jitviz.dialects import dialect_named, op_info
from jitviz.errors import PatchError, ReplayError, refusing_node
from jitviz.ir import Form, Graph, Kind, Node, Stats, Value
from jitviz.ir.passes import last_writers
from jitviz.ir.tree import stands_alone, tree_values
from jitviz.runtime.interpreter import Arrays, Execution, Hooks
from jitviz.runtime.onnx_calling import unboxed
from jitviz.runtime.patches import Patch, PatchSet, settled
from jitviz.runtime.state.trees import Binding
from jitviz.runtime.value_store import ValueStore, copy_all
from jitviz.storage.arrays import undisturbed
from jitviz.traces.data import Patched, RunData


class PatchedRun:
    """`start` it, let the execution run to its end, and take the new run's `data`.

    Only what the patches reach is checked and measured again. The rest is as in `source`.
    """

    def __init__(self, source: RunData, patches: Sequence[Patch]) -> None:
        source.require_finished()
        self._source, self._graph, self._patches = source, source.graph, patches
        for reason, _ in self._graph.obstacles:
            raise PatchError(f"this trace cannot be patched, since it does not replay: {reason}.")
        self._patched = _with_patches(source, patches)
        self._moved = moved_by(self._graph, patches)
        self._bar_backward()
        self._store = _store_like(source.value_store, self._moved, patches)
        untrue = self._patched.untrue
        self._store.barred.update(untrue.items())
        # The nodes to run, all of whose outputs may differ from the source's.
        reached = self._moved | {value.node for patch in patches for value in patch.values}
        self.nodes = [
            self._graph.nodes[node_id]
            for node_id in sorted(reached - untrue.keys())
            if not _acts_outside(self._graph.nodes[node_id])
        ]
        self._stats: dict[Value, Stats] | None = None
        if source.stats is not None:
            self._stats = {v: stats for v, stats in source.stats.items() if v.node not in untrue}
        self._read_stats = dict(source.read_stats)
        self._settled: dict[Patch, Patch] = {}

    @property
    def skips_backward(self) -> bool:
        return bool(self._patched.untrue)

    def start(self) -> Execution:
        store = self._store
        for patch in self._patches:
            if is_leaf(node := self._graph.nodes[patch.at]):
                value = node.outputs[0]
                arrays = {value: store.original(node, node)}
                with dialect_named(value.type.library).running():
                    patch.apply(arrays)
                store.remember(value, arrays[value])
                self._measure(node, arrays)
        store.patches.patches = steps = self._step_patches()
        # A function runs once. Whoever asks for a value later gets what it gave here.
        hooks = Hooks(before=self._measure_reads, after=self._after)
        wanted = [*self._wanted(), *(value for patch in steps for value in patch.values)]
        return store.start(wanted, hooks, writers=self.node_ids(wanted))

    def node_ids(self, wanted: Iterable[Value]) -> list[int]:
        """What must run, for the checks and for `wanted` to be as they were at the end."""
        last = last_writers(node for node in self._graph if node.id not in self._patched.untrue)
        writers = [last[value.buffer].id for value in wanted if value.buffer in last]
        return [*(node.id for node in self.nodes), *writers]

    def data(self, arrays: Arrays) -> RunData:
        """`arrays` are those of the finished execution."""
        source, graph, patched = self._source, self._graph, self._patched
        data = RunData(graph, source.is_block, self._stats, self._read_stats, list(source.notices))
        data.convention, data.patched, data.on_call = source.convention, patched, _replay
        data.value_store = store = self._store
        store.patches.patches = [self._settled.get(item, item) for item in store.patches.patches]
        patched.settled = {
            patch: self._settled.get(patch) or patched.settled[patch] for patch in self._in_steps()
        }
        progress, before = data.progress, source.progress
        progress.stage, progress.eval_count = before.stage, before.eval_count
        progress.var_flags = [(list(ins), list(outs)) for ins, outs in before.var_flags]
        progress.output_edges = list(map(list, before.output_edges))
        copies = copy_all({value: arrays[value] for value in self._wanted()})
        if source.gradients is not None and not patched.untrue:
            data.gradients = {name: copies[value] for name, value in self._gradients().items()}
        try:
            data.result = unboxed(_result(graph, copies))
        except ReplayError:  # its class is not defined here, which reading it will say
            data.result_arrays = copies
        return data

    def explained(self, error: ReplayError) -> ReplayError:
        """`error`, or a plainer one if the patches sent the program another way."""
        cause = self.cause_of(error)
        if cause is None:
            return error
        return PatchError(
            f"the run cannot follow the patch of {_names(self._patches)}: {cause}\n"
            "The trace holds only what ran with the old value."
        )

    def cause_of(self, error: ReplayError) -> str | None:
        """What a node that the patches reach refused, and its line."""
        node_id = refusing_node(error)
        if node_id is None or node_id not in self._moved:
            return None
        cause = str(error).partition("\n")[0].replace("this input", "the program")
        return f"{cause}\n{self._graph.nodes[node_id].stack or ''}".rstrip()

    def _bar_backward(self) -> None:
        graph, untrue = self._graph, self._patched.untrue
        for patch in self._patches:
            found = untrue_after(graph, patch)
            if any(value.node in found for value in graph.returned):
                raise patch.refusal(
                    "the result depends on a backward pass, which was recorded without the patch"
                )
            reason = f"the backward pass was recorded without the patch of {patch.name}"
            untrue.update(dict.fromkeys(found - untrue.keys(), reason))
        for patch in self._patched.patches:
            if patch.at in untrue:
                raise patch.refusal(untrue[patch.at])

    def _in_steps(self) -> list[Patch]:
        """Patches of inputs and weights are not among them, but in the store's originals."""
        nodes = self._graph.nodes
        return [patch for patch in self._patched.patches if not is_leaf(nodes[patch.at])]

    def _step_patches(self) -> list[Patch]:
        """An earlier function runs again only if the new patches change what it is given."""
        known = self._patched.settled
        return [
            known[patch] if patch in known and not self._is_moved(patch) else self._noting(patch)
            for patch in self._in_steps()
        ]

    def _is_moved(self, patch: Patch) -> bool:
        value = patch.values[0]
        return not self._moved.isdisjoint(range(value.node, patch.at + 1)) or any(
            (new.at < patch.at and new.values[0].buffer is value.buffer)
            or (new.inside and new.at == patch.at)
            for new in self._patches
        )

    def _noting(self, patch: Patch) -> Patch:
        inside = tuple(replace(inner, given={}) for inner in patch.inside)
        return replace(patch, applied=partial(self._note, patch), inside=inside)

    def _note(self, patch: Patch, running: Patch, arrays: Arrays) -> None:
        if patch in self._patches and patch.inside and not any(i.given for i in running.inside):
            raise patch.refusal("it lies in a body that does not run")
        given = replace(settled(patch, arrays), inside=running.inside)
        self._settled[patch] = self._settled[running] = given
        self._measure(self._graph.nodes[patch.values[0].node], arrays, patch.values)

    def _wanted(self) -> list[Value]:
        graph, wanted = self._graph, list(self._graph.returned)
        if graph.result is not None and not stands_alone(graph.result):
            wanted += [value for tree in graph.arguments.values() for _, value in tree_values(tree)]
        return wanted if self._patched.untrue else [*wanted, *self._gradients().values()]

    def _gradients(self) -> dict[str, Value]:
        names = undisturbed(self._source.gradients or {})
        return {name: self._graph.side_results[f"{name}.grad"] for name in names}

    def _after(self, node: Node, arrays: Arrays) -> None:
        if node.id in self._moved:
            self._measure(node, arrays)

    def _measure(self, node: Node, arrays: Arrays, values: Sequence[Value] = ()) -> None:
        if self._stats is None or op_info(node.op).is_uninitialised:
            return
        for value in values or node.outputs:
            if found := stats_of(value, arrays[value], node.op):
                self._stats[value] = found

    def _measure_reads(self, node: Node, arrays: Arrays) -> None:
        for value in node.operands if node.id in self._moved and self._read_stats else ():
            if (node.id, value) in self._read_stats and (found := stats_of(value, arrays[value])):
                self._read_stats[node.id, value] = found


def run_patched(source: RunData, patches: Sequence[Patch]) -> RunData:
    run = PatchedRun(source, patches)
    execution = run.start()
    try:
        return run.data(execution.finish())
    except ReplayError as error:
        raise run.explained(error) from error.__cause__


def _with_patches(source: RunData, patches: Sequence[Patch]) -> Patched:
    earlier = source.patched or Patched([], source.replay())
    every = sorted([*earlier.patches, *patches], key=lambda patch: patch.at)
    return Patched(every, earlier.replay, dict(earlier.settled), dict(earlier.untrue))


def _store_like(source: ValueStore, moved: set[int], patches: Sequence[Patch]) -> ValueStore:
    """A store of the same inputs, weights and draws, which keeps nothing that the patches move."""
    nodes = source.graph.nodes
    store = replace(
        source,
        kept=copy(source.kept),
        random_states=copy(source.random_states),
        barred=dict(source.barred),
        patches=PatchSet(drawn=dict(source.patches.drawn)),
    )
    store.originals = copy(source.originals)
    # A file's weights get their fingerprints in `source` as they are first used.
    store.fingerprints = cast(dict[Value, object], ChainMap({}, source.fingerprints))
    # A patch applies when a node runs, so no kept copy may stand for that node.
    patched = {node_id for patch in patches for node_id in (patch.values[0].node, patch.at)}
    rewritten = {value.buffer for patch in patches for value in patch.in_place}
    held = store.patches.drawn
    for value in [*store.kept, *held]:
        node = nodes[value.node]
        if node.id in moved:
            store.kept.pop(value, None)
            held.pop(value, None)
            if _draws_unrepeatably(node) and node.id not in store.random_states:
                store.random_states[node.id] = (value.type.library, value.type.device, None)
        elif value in store.kept and (node.id in patched or value.base in rewritten):
            array = store.kept.pop(value)
            if _draws_unrepeatably(node) or node.id in store.random_states:
                held[value] = array
    return store


def _draws_unrepeatably(node: Node) -> bool:
    has_generator = any(value.type.form is Form.GENERATOR for value in node.operands)
    return op_info(node.op).is_kept and not has_generator


def _acts_outside(node: Node) -> bool:
    """Whether it only checks or sets state outside the run, such as a `.grad` or a seed."""
    info = op_info(node.op)
    if node.kind is Kind.OP:
        return info.has_hidden_state and not node.outputs and not node.error
    return node.kind is Kind.GUARD and info.reads_grad


def _result(graph: Graph, arrays: Arrays) -> object:
    """Where it holds an argument, such as a cache, it gets a new one as the call would leave it."""
    if graph.result is None:
        return None
    binding = Binding()
    if not stands_alone(graph.result):
        for tree in graph.arguments.values():
            binding.build(tree, arrays)
        for branch in graph.updates:
            if branch.index in binding.containers:
                binding.update(branch, arrays)
    return binding.build(graph.result, arrays)


def _replay(data: RunData, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    data.require_finished()
    assert data.patched is not None
    nodes, patched = data.graph.nodes, data.patched
    for node_id, reason in patched.untrue.items():
        if not nodes[node_id].stage or op_info(nodes[node_id].op).has_hidden_state:
            raise PatchError(f"this trace cannot be replayed: {reason}, and has lasting effects.")
    call = patched.replay.convention.bind(args, kwargs)
    for patch in patched.patches:
        if is_leaf(nodes[patch.at]):
            with dialect_named(patch.values[0].type.library).running():
                patch.apply(call.arrays)
    return patched.replay.run(call, *PatchSet(patched.patches).hooks())


def _names(patches: Iterable[Patch]) -> str:
    return ", ".join(dict.fromkeys(patch.name for patch in patches))
