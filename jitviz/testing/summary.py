"""What a run computed, in few numbers: a projection of each value, and more of each result."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jitviz.analysis.comparison.noise import is_noise, terms_of
from jitviz.analysis.comparison.run import Run
from jitviz.errors import ReplayError
from jitviz.ir import Form, Value
from jitviz.storage.records import Index, Record, Reference, reference, storable
from jitviz.testing.leaves import plain_leaves
from jitviz.testing.projections import Projection, digest, project
from jitviz.traces.data import RunData

_WIDTH = 4  # buckets for a value on the way
_LEAST_WIDTH, _MOST_WIDTH = 16, 1024  # for a result
_SHARED_WIDTH = 2048  # for all results together, as far as each gets the least
_SMALLEST_SOURCE = 8  # a smaller weight could be found from its digest, by trying


class Result(Record):
    value: Reference
    is_returned: bool  # else a gradient, state or an argument that was written
    dtype: str
    shape: tuple[Index, ...]
    projection: Projection
    peak: float
    mask_level: float
    digest: int  # of integers and booleans, which must be equal; else 0
    is_noise: bool  # a gradient that is 0 but for rounding


@dataclass
class Summary:
    """`plain` has the result's Python numbers, and its other plain leaves as text."""

    run: Run
    results: dict[str, Result] = field(default_factory=dict)
    plain: dict[str, float | str] = field(default_factory=dict)
    projections: dict[Value, Projection] = field(default_factory=dict)
    digests: dict[Value, int] = field(default_factory=dict)  # of inputs and weights
    has_nan: bool = False

    def value_of(self, result: Result) -> Value:
        node, index = result.value
        return self.run.nodes[node].outputs[index]

    @cached_property
    def from_inputs(self) -> set[Value]:
        """The values that depend on an input. The others are made of weights alone."""
        found = {node.outputs[0] for node in self.run.graph.inputs}
        for value, parents in self.run.parents.items():
            if not found.isdisjoint(parents):
                found.add(value)
        return found


def summary_of(data: RunData) -> Summary:
    """Raises `ReplayError` unless every result can be looked at."""
    run = data.as_run()
    if data.error is not None:
        raise ReplayError(f"the traced code raised {run.failure}: {data.error}")
    summary = Summary(run, plain=dict(plain_leaves(run.graph.result)))
    results = _results_of(run)
    if not results and not any(text != "None" for text in summary.plain.values()):
        raise ReplayError("the traced code gives no array and no number.")
    if run.nodes:
        run.store.require_values(run.nodes[-1])
        with np.errstate(all="ignore"):
            _add_sources(summary)
            _add_computed(summary)
            _add_results(summary, results)
        run.release()
    return summary


def _results_of(run: Run) -> dict[str, tuple[Value, bool]]:
    """By name, each with whether it is returned."""
    results = {}
    for name, value in (run.returned | run.side_results).items():
        is_returned = name in run.returned
        if not name and not isinstance(run.graph.result, Value):
            continue  # the last value, which stands in where a run returns no array
        if value.type.form is not Form.GENERATOR:
            title = f"result{name}" if is_returned and name[:1] in ("", "[") else name
            results[storable(title)] = value, is_returned
    return results


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def _lossy(width: int, size: int) -> int:
    """So few buckets that the elements cannot be solved for."""
    return min(width, _power_of_two(size // 4))


def _add_sources(summary: Summary) -> None:
    run = summary.run
    for value in filter(run.is_source, run.times):
        data = run.source(value) if value in run.readers else None
        if data is not None and data.size >= _SMALLEST_SOURCE:
            summary.digests[value] = digest(data) >> 32
            if run.is_input(value):
                summary.projections[value] = project(data, _lossy(_WIDTH, data.size))[0]


def _add_computed(summary: Summary) -> None:
    run, projections = summary.run, summary.projections
    has_inputs = bool(run.graph.inputs)
    for value, data in run.computed():
        if not data.size or not run.is_compared(value):
            continue
        is_view = value.base is not None and not run.nodes[value.node].writes
        if value not in summary.from_inputs:
            is_weight = run.is_source(value.buffer if is_view else run.root(value))
            if is_weight or data.size < (_SMALLEST_SOURCE if has_inputs else 2):
                continue
        if is_view and 0 in data.strides and data.size > value.buffer.type.size:
            continue  # a broadcast, which may be huge
        projection = project(data, _lossy(_WIDTH, data.size))[0]
        if projection != projections.get(run.root(value)):  # as after a reshape
            projections[value] = projection


def _add_results(summary: Summary, results: dict[str, tuple[Value, bool]]) -> None:
    run = summary.run
    sizes = {name: value.type.size for name, (value, _) in results.items()}
    first = next(iter(results), None)
    largest = max(results, key=lambda name: sizes[name] * results[name][1], default=None)
    shared = min(max(_power_of_two(_SHARED_WIDTH // max(len(results), 1)), _LEAST_WIDTH), 256)
    for name, (value, is_returned) in results.items():
        if (data := run.fetch(value)) is None:
            raise ReplayError(f"{name} is a {value.type}, which holds no numbers to compare.")
        width = _MOST_WIDTH if name in (first, largest) else shared
        may_be_weight = run.is_source(value.buffer) or run.is_source(run.root(value))
        if may_be_weight or not is_returned or value not in summary.from_inputs:
            width = _lossy(width, data.size)
        projection, peak, mask_level = project(data, width)
        summary.has_nan |= bool(projection.odd and np.isnan(data).any())
        summary.results[name] = Result(
            reference(value),
            is_returned,
            value.type.dtype,
            data.shape[:-1] if value.type.dtype.startswith("complex") else data.shape,
            projection,
            peak,
            mask_level,
            0 if data.dtype.kind == "f" else digest(data),
            name.endswith(".grad") and _is_noise(summary, value, projection),
        )


def _is_noise(summary: Summary, value: Value, total: Projection) -> bool:
    terms = terms_of(summary.run, value)
    found = summary.projections.get(terms) if terms else None
    return found is not None and is_noise(total.norm, found.norm, summary.run.rounding[value])
