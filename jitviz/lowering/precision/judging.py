"""The error of a choice of `keep_fp32` on each sample: by the user's metric, or as relative L2."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitviz.errors import UsageError
from jitviz.lowering.core.backend import Inputs, Outputs
from jitviz.lowering.core.findings import Metric, Sample
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.program import copied, in_library
from jitviz.lowering.precision.examiner import Examine
from jitviz.runtime.onnx_calling import unboxed
from jitviz.runtime.state.trees import Binding


class Verdict(NamedTuple):
    error: float  # which a fit holds to its tolerance
    distance: float  # the worst output's relative L2 error, which views show


@dataclass(eq=False)
class Judge:
    """A metric is Python, and so runs here. A cluster's workers send back the outputs for it."""

    source: FrozenMethod
    samples: Sequence[Sample]
    examine: Examine
    metric: Metric | None

    def measure(self, what: str, keep: frozenset[int], order: Iterable[int]) -> Iterator[Any]:
        return self.examine((at, (what, sorted(keep), self.samples[at].inputs)) for at in order)

    def verdicts(self, keep: frozenset[int], order: Sequence[int]) -> Iterator[Verdict]:
        if self.metric is None:
            yield from (Verdict(error, error) for error in self.measure("error", keep, order))
            return
        answers = self.measure("outputs", keep, order)
        for index, (distance, got, want) in zip(order, answers, strict=True):
            yield Verdict(math.inf if got is None else self._score(index, got, want), distance)

    def check_metric(self, tolerance: float, keep: frozenset[int]) -> None:
        """A similarity in place of a distance would otherwise cost a whole search."""
        if self.metric is not None:
            ((_, _, want),) = self.measure("outputs", keep, [0])
            # Rounding may leave a distance such as 1 - cosine just above 0.
            if (error := self._score(0, want, want)) > max(tolerance, 1e-5):
                raise UsageError(
                    f"the metric gives {error:.3g} for the source's own result, which is over the "
                    f"tolerance {tolerance:g}. It must give an error, such as 1 - cosine."
                )

    def _score(self, index: int, got: Outputs, want: Outputs) -> float:
        assert self.metric
        inputs = self.samples[index].inputs
        try:
            answer = self.metric(*(_result(self.source, inputs, side) for side in (got, want)))
        except Exception as error:
            error.add_note(f"It was the metric, on sample {index}.")
            raise
        shape = tuple(getattr(answer, "shape", ()))
        if math.prod(shape) != 1 or not hasattr(answer, "__float__"):
            what = f"an array of shape {shape}" if shape else f"a {type(answer).__name__}"
            raise UsageError(f"the metric must give one number, such as a max or mean, not {what}")
        number = float(answer.item() if hasattr(answer, "item") else answer)
        return math.inf if math.isnan(number) else number


def _result(source: FrozenMethod, inputs: Inputs, outputs: Outputs) -> Any:
    """What a call would return. It is built of copies, so nothing of the user's can change."""
    graph, binding = source.graph, Binding()
    data = dict(zip((node.outputs[0] for node in graph.inputs), inputs, strict=True))
    data |= {value: outputs[position] for value, position in source.positions.items()}
    arrays = source.weights | {v: in_library(v, copied(array)) for v, array in data.items()}
    for argument in graph.arguments.values():  # the result may hold one of their containers
        binding.build(argument, arrays)
    for branch in graph.updates:
        if branch.index in binding.containers:
            binding.update(branch, arrays)
    result = None if graph.result is None else binding.build(graph.result, arrays)
    return unboxed(result) if source.is_onnx else result
