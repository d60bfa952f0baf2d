"""The one step that a watch keeps: its log, its losses, and its gradients before clipping."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from jitviz.capture.locator import Locator
from jitviz.dialects.torch import private
from jitviz.dialects.torch.dialect import DIALECT, is_dense, is_generator
from jitviz.ir import CONSTANT, INPUT, Kind, Node, Obstacle, Value
from jitviz.ir.log import LoggedGraph
from jitviz.traces.data import RunData
from jitviz.traces.step import set_results
from jitviz.traces.trace import Trace
from jitviz.trie.watch.torch.measuring import gradients_of, start_norms
from jitviz.trie.watch.torch.names import Names

if TYPE_CHECKING:
    from jitviz.dialects.torch.capture.step import StepRecording

_recording_class = cache(resolve_name)

_NO_REPLAY = "a watch records a step to be questioned, and does not check the Python around it"
_UNSEEN = (
    "The watch cannot see the ops inside code under torch.compile, and left it compiled. To see "
    'them, run this step again under torch.compiler.set_stance("force_eager").'
)
_CUT = "Too many ops ran since the last update to keep them all, so the earlier ones are missing."


class Unclipped(NamedTuple):
    """The gradients as the backward passes left them, by their weights' ids."""

    norms: dict[int, Tensor]
    values: dict[int, Value]
    end: int  # the length of the log just then


class Written(NamedTuple):
    weights: set[int]  # their ids
    has_gradient: bool


class Step:
    def __init__(self, graph: LoggedGraph, locator: Locator, names: Names, number: int) -> None:
        self.graph = graph
        self.data = RunData(graph)
        self.recording: StepRecording = _recording_class(DIALECT.step_capture)(self.data, locator)
        self.losses: list[tuple[Tensor, Value]] = []  # of the gradients that are there now
        self.starts = [(0, number)]  # where in the log each of the loop's steps began
        self.was_cut = False
        # Autograd's count of functions when it was last seen to grow, and the nodes and bytes then.
        self.idle_since = (-1, 0, 0)
        self.applied = self.checked = 0  # `accumulations` at the last update, and the last check
        self._unclipped: tuple[int, Unclipped] | None = None
        # `accumulations` when last asked; each weight's id by its memory; the gradients' memory.
        self._memory: tuple[int, dict[int, int], set[int]] = (0, {}, set())
        self._writers: dict[int, int] = {}  # the id of the last node to write each memory
        self._names = names
        self._trace: Trace | None = None

    @property
    def is_pending(self) -> bool:
        """Whether it has made gradients that still await an update."""
        return self.recording.accumulations > self.applied and bool(self.weights())

    @property
    def unclipped(self) -> Unclipped | None:
        found = self._unclipped
        return found[1] if found and found[0] == self.recording.accumulations else None

    def weights(self) -> list[Tensor]:
        """The leaves that got a gradient in this step, and still have one."""
        return [
            leaf for leaf in self.recording.leaves.values() if private.grad_of(leaf) is not None
        ]

    def trained(self) -> list[Tensor]:
        """`weights`, without inputs that require gradients if a model's parameters are there."""
        weights = self.weights()
        return [weight for weight in weights if isinstance(weight, Parameter)] or weights

    def written_leaves(self, written: list[Tensor]) -> Written:
        """The weights and gradients that share memory with these."""
        if self._memory[0] != self.recording.accumulations:
            weights = {_memory_of(weight): id(weight) for weight in self.trained()}
            gradients = set(map(_memory_of, gradients_of(self.weights())))
            self._memory = self.recording.accumulations, weights, gradients
        _, weights, gradients = self._memory
        places = set(map(_memory_of, written))
        # A gradient that was dropped since may have left its place to another tensor.
        has_gradient = not places.isdisjoint(gradients) and bool(self.unclipped or self.weights())
        return Written({weights[place] for place in places & weights.keys()}, has_gradient)

    def note_write(self, written: list[Tensor]) -> None:
        """Call when the newest node has written these."""
        self._writers.update(dict.fromkeys(map(_memory_of, written), len(self.graph) - 1))

    def rewritten(self, weights: list[Tensor]) -> list[Tensor]:
        """Those that the loop itself has written in this step."""
        writers = self._writers
        return [weight for weight in weights if _memory_of(weight) in writers] if writers else []

    def writer_of(self, weight: Tensor) -> Node:
        return self.graph.nodes[self._writers[_memory_of(weight)]]

    def note_loss(self, loss: Tensor) -> None:
        if self.recording.leaves and not self.weights():
            self.losses.clear()  # the loop has dropped their gradients
        self.losses.append((private.unlinked(loss), self.recording.value_of(loss)))

    def measure_unclipped(self) -> None:
        weights = self.weights()
        ids, gradients = list(map(id, weights)), gradients_of(weights)
        norms = dict(zip(ids, start_norms(gradients), strict=True))
        values = dict(zip(ids, map(self.recording.value_of, gradients), strict=True))
        self._unclipped = self.recording.accumulations, Unclipped(norms, values, len(self.graph))

    def number_at(self, node_id: int) -> int:
        """The loop's step in which a node ran."""
        return next(number for first, number in reversed(self.starts) if first <= node_id)

    def named_losses(self) -> dict[str, Value]:
        several = len(self.losses) > 1
        return {f"loss{at}" if several else "loss": v for at, (_, v) in enumerate(self.losses)}

    def label(self, frame: FrameType | None) -> None:
        """Name the outside arrays. Those that no module holds and none trains are inputs."""
        recorder, graph = self.recording.recorder, self.graph
        recorder.note_unseen_writes()
        variables, weights = self._names.search(frame), self._names.of_modules()
        for value, (array, _) in recorder.outside.items():
            if graph.peek(value.node).label or is_generator(array):
                continue
            label = weights.get(id(array)) or variables.get(id(array))
            graph.amend(value.node, "label", label)
            is_weight = id(array) in weights or DIALECT.is_trainable(array)
            if not is_weight and not graph.peek(value.node).stage:
                graph.amend(value.node, "kind", Kind.INPUT)
                graph.amend(value.node, "op", INPUT)
                graph.amend(value.node, "label", label or f"input{value.node}")
                del graph.arrays[value.node]
        self._label_fresh_data(variables)

    def _label_fresh_data(self, variables: Mapping[int, str]) -> None:
        """A batch that the step made from a list or from NumPy is an input too."""
        graph = self.graph
        labels = {value: variables.get(key) for key, value in self.recording.live_values().items()}
        for at, array in list(graph.arrays.items()):
            node = graph.peek(at)
            is_data = node.op == CONSTANT and not node.label and not node.stage
            if not is_data or not isinstance(array, Tensor) or not array.ndim:
                continue
            (value,) = node.outputs
            graph.amend(at, "kind", Kind.INPUT)
            graph.amend(at, "op", INPUT)
            graph.amend(at, "label", labels.get(value) or f"input{at}")
            graph.layouts[at] = DIALECT.layout(array)
            self.data.value_store.remember(value, graph.arrays.pop(at))

    def blind_spots(self) -> list[str]:
        recorder = self.recording.recorder
        is_compiled = any(map(private.is_compile_wrapper, recorder.locator.codes))
        is_compiled |= any(
            private.is_compiled_result(item) for item, _ in recorder.outside.values()
        )
        return [_UNSEEN] * is_compiled + [_CUT] * self.was_cut

    def finish(self, number: int, results: Mapping[str, Value]) -> Trace:
        """The trace. From now on it notices if a weight or a batch changes."""
        graph, store = self.graph, self.data.value_store
        graph.name = graph.root.name = f"step {number}"
        graph.obstacles.append(Obstacle(_NO_REPLAY))
        if graph.result is None:
            set_results(graph, self.named_losses(), results)
        losses = zip(self.named_losses(), self.losses, strict=True)
        self.data.result = {name: loss for name, (loss, _) in losses}
        self.data.notices += self.blind_spots()
        recorder = self.recording.recorder
        for value, (array, _) in recorder.outside.items():
            if value not in store.fingerprints and not recorder.was_copied(value):
                store.remember(value, array)
        self._trace = Trace(self.data)
        return self._trace

    def trace(self, number: int) -> Trace:
        """Of a step that went well."""
        if self._trace is None:
            with private.modes_disabled():
                self.label(None)
                self.data.notices.append(
                    "The weights have been updated since, so this step has few values to show."
                )
                return self.finish(number, {})
        return self._trace


def _memory_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage() if is_dense(tensor) else tensor)
