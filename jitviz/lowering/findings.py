"""The latest results of `compare`, `profile` and `fit_precision`, for a view to follow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    """One handle against the source."""

    handle: int
    error: float
    own_error: float
    nonfinite: bool


class Trial(NamedTuple):
    """One choice of handles that a fit tried."""

    keep: tuple[int, ...]
    error: float


@dataclass(eq=False)
class Accuracy:
    """One method's latest comparison or fit. Samples go by their keys."""

    errors: dict[str, float]  # the worst output's error on each sample so far, earlier ones too
    rows: dict[int, Row] = field(default_factory=dict)  # by handle
    judged: frozenset[str] = frozenset()  # its samples, once all their outputs are measured
    trials: list[Trial] = field(default_factory=list)
    fitted: tuple[int, ...] | None = None

    @property
    def output_error(self) -> float | None:
        return self.worst_of(self.judged)

    def worst_of(self, samples: Iterable[str]) -> float | None:
        """None unless each of them has been measured."""
        keys = list(samples)
        is_known = all(key in self.errors for key in keys)
        return max((self.errors[key] for key in keys), default=None) if is_known else None


@dataclass(eq=False)
class Findings:
    """Another thread may read it: copy a container before looping over it."""

    version: int = 0  # goes up at each change
    running: str | None = None  # the call in progress
    method: str | None = None  # the one that was measured last
    accuracy: dict[str, Accuracy] = field(default_factory=dict)  # by method
    times: dict[str, float] = field(default_factory=dict)  # microseconds, by kernel name

    @property
    def rows(self) -> dict[int, Row]:
        """Those of all methods, whose handles differ."""
        methods = self.accuracy.copy().values()
        return {handle: row for found in methods for handle, row in found.rows.copy().items()}

    def of(self, method: str) -> Accuracy:
        return self.accuracy.get(method) or Accuracy({})

    def afresh(self, method: str) -> Accuracy:
        """Start a comparison or a fit, in place of the method's last."""
        self.accuracy[method] = Accuracy(self.of(method).errors)
        return self.accuracy[method]

    def note(self, method: str, row: Row) -> None:
        self.accuracy[method].rows[row.handle] = row
        self.version += 1

    @contextmanager
    def during(self, call: str, method: str) -> Iterator[None]:
        self.running, self.method = call, method
        self.version += 1
        try:
            yield
        finally:
            self.running = None
            self.version += 1
