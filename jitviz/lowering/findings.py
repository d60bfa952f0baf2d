"""The latest results of `compare`, `profile` and `fit_precision`, for a view to follow."""

from collections.abc import Iterator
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
class Findings:
    """Another thread may read it: copy a container before looping over it."""

    version: int = 0  # goes up at each change
    running: str | None = None  # the call in progress
    rows: dict[int, Row] = field(default_factory=dict)  # by handle
    output_error: float | None = None  # of the worst output, in the last comparison
    times: dict[str, float] = field(default_factory=dict)  # microseconds, by kernel name
    trials: list[Trial] = field(default_factory=list)
    fitted: tuple[int, ...] | None = None

    def note(self, row: Row) -> None:
        self.rows[row.handle] = row
        self.version += 1

    @contextmanager
    def during(self, call: str) -> Iterator[None]:
        self.running = call
        self.version += 1
        try:
            yield
        finally:
            self.running = None
            self.version += 1
