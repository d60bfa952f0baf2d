"""What `compare`, `profile` and `fit_precision` found last, and on which samples, for a view."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from jitviz.lite.values import elements
from jitviz.lowering.core.backend import Inputs

MOST_SAMPLES, MOST_BYTES = 1000, 2**27

# From a lowered module's result and the source's, to an error.
Metric = Callable[[Any, Any], Any]


def digest_of(inputs: Inputs) -> str:
    digest = xxhash.xxh3_128()
    for item in inputs:
        if isinstance(item, list):
            digest.update(digest_of(item).encode())
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            digest.update(repr((item.shape, item.dtype.name)).encode() + item.tobytes())
        else:  # text, a map or an absent optional
            digest.update(repr(item.tolist() if isinstance(item, np.ndarray) else item).encode())
    return digest.hexdigest()


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    key: str  # a digest of the inputs
    inputs: Inputs
    error: float | None = None  # the greatest output error that it has led to


@dataclass(eq=False)
class KeptSamples:
    """Past the limits, those that led to the least error are let go. All go by their keys."""

    kept: dict[str, Sample] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    in_use: frozenset[str] = frozenset()
    indices: dict[str, int] = field(default_factory=dict)  # in the user's latest list
    version: int = 0  # goes up at each change

    def copy(self) -> Self:
        return replace(self, kept=self.kept.copy(), dropped=self.dropped.copy(), version=0)

    def numbers(self) -> dict[str, int]:
        """Those of the latest list go by their index, as in its frame. The others follow."""
        indices = self.indices.copy()
        others = [key for key in self.kept.copy() if key not in indices]
        first = max(indices.values(), default=-1) + 1
        return indices | {key: number for number, key in enumerate(others, first)}

    def add(self, sample: Sample, error: float | None = None) -> None:
        sample = self.kept.get(sample.key, sample)
        if error is not None:
            sample = replace(sample, error=max(error, sample.error or 0))
        self.kept[sample.key] = sample
        self.dropped.discard(sample.key)
        # The newest stays, since it may be about to be used, and so does the worst.
        while len(self.kept) > 2 and self._is_full():
            older = (other for other in self.kept.values() if other is not sample)
            self.dropped.add(self.kept.pop(min(older, key=lambda other: other.error or 0).key).key)
        self.version += 1

    def use(self, keys: Iterable[str]) -> None:
        self.in_use = frozenset(keys)
        self.version += 1

    def forget_unused(self) -> None:
        self.kept = {sample.key: sample for sample in self.used()}
        self.dropped &= self.in_use
        self.version += 1

    def used(self) -> list[Sample]:
        return [sample for sample in self.kept.copy().values() if sample.key in self.in_use]

    def measured(self) -> list[Sample]:
        """Those measured or in use. A sample that was only debugged may fail the guards."""
        kept = self.kept.copy().values()
        return [sample for sample in kept if sample.error is not None or sample.key in self.in_use]

    def _is_full(self) -> bool:
        size = sum(elements(item).nbytes for sample in self.kept.values() for item in sample.inputs)
        return len(self.kept) > MOST_SAMPLES or size > MOST_BYTES


class Row(NamedTuple):
    """One handle against the source."""

    handle: int
    error: float
    own_error: float
    nonfinite: bool


class Remark(NamedTuple):
    """What a comparison with eager PyTorch adds to a handle's row."""

    nearer: str | None  # "compiled", "eager" or "neither": which is nearer a float64 run
    compiled_to_float64: float
    eager_to_float64: float
    random: bool = False  # its values differ by random draws, so `error` is NaN
    note: str = ""


@dataclass(eq=False)
class Accuracy:
    """One method's latest comparison or fit. Samples go by their keys."""

    errors: dict[str, float]  # the worst output's error on each sample so far, earlier ones too
    rows: dict[int, Row] = field(default_factory=dict)  # by handle
    judged: frozenset[str] = frozenset()  # its samples, once all their outputs are measured
    trials: dict[frozenset[int], float] = field(default_factory=dict)  # errors, by what is kept
    fitted: frozenset[int] | None = None
    remarks: dict[int, Remark] = field(default_factory=dict)  # by handle

    @property
    def output_error(self) -> float | None:
        return self.worst_of(self.judged)

    def worst_of(self, keys: frozenset[str]) -> float | None:
        """None unless each of them has been measured."""
        is_known = all(key in self.errors for key in keys)
        return max((self.errors[key] for key in keys), default=None) if is_known else None


@dataclass(eq=False)
class Search:
    """The choices that a fit tried, each by the handles that it keeps."""

    tolerance: float
    metric: Metric | None
    samples: list[str]  # their keys
    trials: dict[frozenset[int], float]  # errors
    sizes: dict[frozenset[int], int] = field(default_factory=dict)  # bytes, if there can be a file
    unfinished: set[frozenset[int]] = field(default_factory=set)  # given up at a failing sample
    chosen: frozenset[int] | None = None


@dataclass(eq=False)
class Findings:
    """Another thread may read it: copy a container before looping over it."""

    version: int = 0  # goes up at each change
    running: str | None = None  # the call in progress
    method: str | None = None  # the one that was measured last
    accuracy: dict[str, Accuracy] = field(default_factory=dict)  # by method
    times: dict[str, float] = field(default_factory=dict)  # microseconds, by kernel name
    # Likewise, those of the eager ops that each kernel replaced.
    eager_times: dict[str, float] = field(default_factory=dict)
    # By method. They outlast later comparisons, and pass to each module made from this one.
    searches: dict[str, Search] = field(default_factory=dict)

    @property
    def rows(self) -> dict[int, Row]:
        """Those of all methods, whose handles differ."""
        methods = self.accuracy.copy().values()
        return {handle: row for found in methods for handle, row in found.rows.copy().items()}

    def of(self, method: str) -> Accuracy:
        return self.accuracy.get(method) or Accuracy({})

    def reset(self, method: str) -> Accuracy:
        """Start a comparison or a fit, in place of the method's last."""
        self.accuracy[method] = Accuracy(self.of(method).errors)
        return self.accuracy[method]

    @contextmanager
    def during(self, call: str, method: str) -> Iterator[None]:
        self.running, self.method = call, method
        self.version += 1
        try:
            yield
        finally:
            self.running = None
            self.version += 1

    def note(self, method: str, row: Row) -> None:
        self.accuracy[method].rows[row.handle] = row
        self.version += 1
