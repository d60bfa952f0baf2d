"""The trace of another tool's program, which holds no run until it is given one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jitviz.capture.sample import as_call
from jitviz.capture.trace import Trace
from jitviz.dialects import dialect_named
from jitviz.errors import ReplayError
from jitviz.ir import Graph, Kind, Node, Stats, Value
from jitviz.runtime.interpreter import Arrays
from jitviz.runtime.recall import Recall, copy_all


class _ImportedRecall(Recall):
    def original(self, node: Node, target: Node) -> Any:
        if node.kind is Kind.INPUT and node.outputs[0] not in self.originals:
            raise ReplayError(
                f"node {target.id} has no value yet, since the file holds no inputs. "
                "Call the trace first, or open it with jv.load(path, sample=...)."
            )
        return super().original(node, target)


class ImportedTrace(Trace):
    """Its values are those of the sample that it was loaded with, or else of its latest call."""

    def __init__(self, graph: Graph, random_nodes: Sequence[int] = ()) -> None:
        super().__init__(graph)
        recall = self._record.recall = _ImportedRecall(graph)
        recall.random_states.update(dict.fromkeys(random_nodes, ("numpy", "cpu", None)))
        for node in graph.parameters:
            if node.id in graph.arrays:
                self._hold_weight(node.outputs[0], graph.arrays[node.id])

    def _hold_weight(self, value: Value, array: Any) -> None:
        self._record.recall.remember(value, array)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs, None)

    def _observe(self, sample: Any) -> None:
        """Run on `sample`, with statistics."""
        call = as_call(sample)
        stats: dict[Value, Stats] = {}
        self._run(call.args, call.kwargs, stats)
        self._record.stats = stats

    def _assume(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Take the example that the program came with for its run, without running it."""
        with suppress(ReplayError):
            self._keep(self._copies(self._replayer().prepare(args, kwargs)[0]))

    def _run(self, args: Any, kwargs: Any, stats: dict[Value, Stats] | None) -> Any:
        replay = self._replayer()
        arrays, binding, visit = replay.prepare(args, kwargs)
        is_the_run = self._record.stats is None
        before = self._copies(arrays) if is_the_run else {}
        recall, drawn = self._record.recall, {}
        if stats is not None:
            self._measure(list(arrays), arrays, stats)
        with replay.interpreter.settings():
            for node in replay.interpreter.iterate(arrays):
                if stats is not None:
                    self._measure(node.outputs, arrays, stats)
                if is_the_run and node.id in recall.random_states:
                    drawn.update(copy_all({value: arrays[value] for value in node.outputs}))
        result = replay.finish(arrays, binding, visit)
        if is_the_run:
            self.result = result
            self._keep(before)
            recall.kept.update(drawn)
        return result

    def _measure(self, values: Sequence[Value], arrays: Arrays, stats: dict[Value, Stats]) -> None:
        for value in values:
            found = dialect_named(value.type.library).stats(arrays[value])
            if found is not None:
                stats[value] = found() if callable(found) else found

    def _copies(self, arrays: Arrays) -> Arrays:
        """Of the inputs, which are the caller's to change, and of the weights that a run writes."""
        nodes, written = self.graph.nodes, self._replayer().interpreter.written
        return copy_all(
            {
                value: array
                for value, array in arrays.items()
                if nodes[value.node].kind is Kind.INPUT or value.buffer in written
            }
        )

    def _keep(self, copies: Arrays) -> None:
        recall = self._record.recall
        recall.originals.update(copies)
        for value in copies:
            recall.fingerprints.pop(value, None)
