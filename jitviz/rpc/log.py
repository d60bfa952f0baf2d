"""A cluster's calls, and their log for `calls()` and the live view, which holds no arrays."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, Any

from jitviz.analysis.frames import frame_of
from jitviz.ir import Frame, Origin, Stack
from jitviz.ir.files import origin_of, source_file
from jitviz.ir.timed import path_of
from jitviz.rpc.message import Failure

if TYPE_CHECKING:
    import pandas as pd

# Older calls are forgotten, so that a stream of any length takes bounded memory.
MAX_REMEMBERED_CALLS = 20_000

Site = tuple[str, int, str]


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(slots=True, eq=False)
class LoggedCall:
    """One call. Times are seconds on the client's clock."""

    target: str
    arguments: list[tuple[str, str]]
    site: Site | None
    detail: str = ""  # an op's schema, or that the call is asynchronous
    sample: int | None = None  # its index in a `map`
    number: int = -1
    sent_bytes: int = 0
    submitted: float = 0.0
    state: State = State.PENDING
    worker: str | None = None
    started: float | None = None
    seconds: float | None = None
    result: str = ""
    error: str = ""
    blame: Stack | None = None  # the line that failed
    version: int = 0

    def site_stack(self) -> Stack | None:
        """The user's line that made the call."""
        return Stack(Frame(source_file(self.site[0]), *self.site[1:])) if self.site else None


@dataclass(slots=True, eq=False)
class Request:
    """A message, and what makes a result or an error of its reply."""

    message: bytes
    entry: LoggedCall
    finish: Callable[[Any], Any]
    explain: Callable[[Failure], tuple[Exception, Stack | None]]


def calling_site() -> Site | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and origin_of(frame.f_code.co_filename) is not Origin.USER:
        frame = frame.f_back
    return (path_of(frame.f_code), frame.f_lineno, frame.f_code.co_name) if frame else None


class CallLog:
    def __init__(self) -> None:
        self.version = 0
        self.counts = dict.fromkeys(State, 0)
        self._lock = threading.Lock()
        self._entries: dict[int, LoggedCall] = {}  # the one that changed last comes last
        self.total = 0

    def add(self, entry: LoggedCall) -> None:
        with self._lock:
            entry.number, entry.submitted = self.total, time.time()
            self.total += 1
            self.counts[entry.state] += 1
            self._touch(entry)

    def update(self, entry: LoggedCall, state: State, **fields: object) -> None:
        """Change a call that has not ended."""
        with self._lock:
            if entry.state in (State.PENDING, State.RUNNING):
                self.counts[entry.state] -= 1
                self.counts[state] += 1
                for name, item in fields.items():
                    setattr(entry, name, item)
                if state is not State.RUNNING and entry.started and entry.seconds is None:
                    entry.seconds = time.time() - entry.started  # it ends here, and runs on there
                entry.state = state
                self._touch(entry)

    def fail(self, entry: LoggedCall, error: Exception) -> None:
        self.update(entry, State.FAILED, error=str(error), blame=entry.blame or entry.site_stack())

    def refuse(self, entry: LoggedCall, error: Exception) -> None:
        """Log a call that failed before it could be sent."""
        self.add(entry)
        self.fail(entry, error)

    def since(self, version: int) -> tuple[list[LoggedCall], int]:
        """The calls that changed after `version`, by number, and the version now."""
        with self._lock:
            newest = islice(reversed(self._entries.values()), self.version - version)
            changed = [entry for entry in newest if entry.version > version]
            return sorted(changed, key=lambda entry: entry.number), self.version

    def to_frame(self) -> "pd.DataFrame":
        rows = [
            (c.number, c.target, c.worker, c.state.value, c.seconds, c.error, c.sample)
            for c in self.since(0)[0]
        ]
        columns = ["call", "target", "worker", "state", "time_us", "error", "sample"]
        frame = frame_of(rows, columns, call="int64", time_us="float64", sample="Int64")
        return frame.assign(time_us=frame.time_us * 1e6)

    def _touch(self, entry: LoggedCall) -> None:
        entry.version = self.version = self.version + 1
        self._entries.pop(entry.number, None)
        self._entries[entry.number] = entry
        if len(self._entries) > MAX_REMEMBERED_CALLS:
            del self._entries[next(iter(self._entries))]
