"""A trace: what one run recorded, and the questions that it answers."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jitviz.analysis import frames, nonfinite
from jitviz.analysis.diff import Alignment, align
from jitviz.analysis.outline import Outline
from jitviz.capture.recorder import Record
from jitviz.capture.state import TracingState
from jitviz.dialects import dialect_named
from jitviz.display import Displayable
from jitviz.errors import JitvizWarning, UsageError
from jitviz.ir import Graph, Node, Scope, Stats, Value
from jitviz.runtime.recall import Recall
from jitviz.runtime.replay import Replay
from jitviz.runtime.surroundings import Surroundings

if TYPE_CHECKING:
    import graphviz
    import pandas as pd

FilePath = str | os.PathLike[str]

_EXPORTS = "jitviz.views.export"
_newest: Trace | None = None


def note_newest(trace: Trace) -> None:
    global _newest
    _newest = trace


def last_trace() -> Trace | None:
    """The newest trace, complete or failed, or None before the first."""
    return _newest


class Trace(Displayable):
    """Made by `jv.trace`, `jv.tracing`, `%%trace` and `jv.load`. Call it to replay it."""

    def __init__(self, graph: Graph, *, stats: bool = False, is_block: bool = False) -> None:
        self.state = TracingState()
        self.state.graph = graph
        self.result: Any = None
        self.error: BaseException | None = None
        self._record = Record(graph, Recall(graph), {} if stats else None)
        self._is_block = is_block  # its inputs may be left out of a replay
        self._surroundings: Surroundings | None = None
        self._gradients: dict[str, Any] | None = None
        self._replay: Replay | None = None
        self._thread = 0
        self._path: list[int] | None = None  # of the first NaN, once the trace has ended
        self._intake: Any = None  # while a block runs
        weakref.finalize(self, self.state._expire)

    @property
    def graph(self) -> Graph:
        if self.state.graph is None:
            raise UsageError("this trace is closed")
        return self.state.graph

    @property
    def running(self) -> bool:
        return self.state.active

    @property
    def notices(self) -> list[str]:
        """What the user should know of this recording, such as a limit that it reached."""
        return self._record.notices

    @property
    def gradients(self) -> dict[str, Any]:
        """The gradient of the result's sum, by argument or parameter name."""
        if self._gradients is None:
            raise UsageError("this trace has no gradients: use jv.trace(..., backward=True)")
        return self._gradients

    def input(self, array: Any, name: str | None = None) -> Any:
        """Bring an array, or a container of arrays, into the running block as an input."""
        if self._intake is None:
            raise UsageError("input() works only inside the trace's `with jv.tracing()` block")
        return self._intake(array, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the recorded graph. Raises `ReplayError` where it does not hold for these inputs."""
        return self._replayer()(*args, **kwargs)

    def value(self, node_id: int) -> Any:
        """That node's output as it was in the traced run, or a tuple if it has several."""
        return self._record.recall.value(self.graph.node(node_id))

    def to_frame(self) -> pd.DataFrame:
        """One row for each node, in the order they ran."""
        return frames.to_frame(list(self.graph.nodes), self._stats)

    def first_nonfinite(self) -> Any:
        """The frame's row for the node where harmful NaN or infinity starts, or None."""
        path = self._nonfinite_path()
        return nonfinite.record_of(self.graph.nodes[path[0]], self._stats or {}) if path else None

    def diff(self, other: Trace) -> pd.DataFrame:
        """One row for each difference. What only `other` has is `added`.

        Values are compared only if both have statistics; see `attrs["not_compared"]`.
        `jv.show(self, against=other)` shows the two side by side.
        """
        found = self._alignment(other)
        if found.not_compared and not found.changes and not found.has_same_data:
            message = f"The two traces have the same structure. {found.not_compared}"
            warnings.warn(message, JitvizWarning, stacklevel=2)
        return found.to_frame()

    def save(self, path: FilePath, *, weights: bool = True) -> None:
        """Write a `.jvt` file for `jv.load`. Without `weights` it is only for viewing."""
        import_module("jitviz.capture.saving").save(self, path, weights)

    def to_dot(self) -> graphviz.Digraph:
        return import_module(_EXPORTS).to_dot(self)

    def to_svg(
        self,
        path: FilePath,
        *,
        expand: str | Iterable[str] = (),
        layers: bool = True,
        plumbing: bool = False,
    ) -> None:
        """Draw the graph as its view opens. `expand` opens scopes too, by path or glob: `"h.0"`."""
        import_module(_EXPORTS).to_svg(self, path, expand, layers, plumbing)

    def to_html(self, path: FilePath) -> None:
        """Write one interactive page that needs no kernel and no network."""
        import_module(_EXPORTS).to_html(self, path)

    def close(self) -> None:
        """Let go of the graph and of every array."""
        global _newest
        self._require_finished()
        self.state._expire()
        empty = Graph()
        self._record = Record(empty, Recall(empty))
        self.result = self.error = self._surroundings = self._gradients = self._replay = None
        if _newest is self:
            _newest = None

    def __repr__(self) -> str:
        if self.state.graph is None:
            return "<Trace, closed>"
        status = ", running" if self.running else ""
        if self.error is not None:
            status = f", raised {type(self.error).__name__}"
        return f"<Trace of {self.graph.name}: {len(self.graph):,} nodes{status}>"

    @property
    def _stats(self) -> dict[Value, Stats] | None:
        return self._record.stats

    def _nonfinite_path(self) -> list[int]:
        graph, record, running = self.graph, self._record, self.running
        if record.stats is None:
            raise UsageError(
                "finding the first NaN needs statistics: "
                "trace again with stats=True, or with %%trace --stats"
            )
        path = self._path
        if path is None:
            recall = None if running else record.recall
            path = nonfinite.nonfinite_path(
                graph, record.stats, record.read_stats, recall, is_block=self._is_block
            )
            self._path = None if running else path
        return list(path)

    def _alignment(self, other: Trace) -> Alignment:
        if not isinstance(other, Trace):
            raise UsageError(f"a trace is compared with a trace, not a {type(other).__name__}")
        for trace in (self, other):
            trace._require_finished()
        return align(*(Outline(t.graph, t._stats, t._record.recall) for t in (self, other)))

    def _open_scope(self) -> Scope | None:
        locator = self.state._locator
        return locator.open_scope(self._thread) if locator else None

    def _require_finished(self) -> None:
        if self.running:
            raise UsageError("this trace is still recording: wait until its block has ended")

    def _replayer(self) -> Replay:
        self._require_finished()
        graph = self.graph
        if self._replay is None:
            fallback = _traced_inputs(self._record.recall) if self._is_block else None
            self._replay = Replay(graph, self._surroundings, fallback)
        return self._replay


def _traced_inputs(recall: Recall) -> Any:
    """An input that a block's replay is not given is the array that was traced."""

    def fallback(node: Node) -> Any:
        value = node.outputs[0]
        if value in recall.fingerprints:
            return recall.originals[value]
        return dialect_named(value.type.library).copy(recall.original(node, node))

    return fallback
