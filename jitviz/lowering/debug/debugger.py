"""Stepping through a lowered call, a kernel at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jitviz.analysis.frames import frame_of
from jitviz.display import Displayable
from jitviz.errors import JitvizError, UsageError
from jitviz.lowering.core.accuracy import check_tolerance, distance
from jitviz.lowering.core.findings import Sample
from jitviz.lowering.core.handles import as_targets, matching, named
from jitviz.lowering.core.lowering import Lowering
from jitviz.lowering.debug.comparison import Values
from jitviz.lowering.debug.info import SOURCE_COLUMNS, source_columns
from jitviz.lowering.debug.rounds import Round, rounds_of
from jitviz.lowering.debug.values import CallValues

if TYPE_CHECKING:
    import pandas as pd


Handles = tuple[int, ...]


class DebugSession:
    """A debugger's state. `position` counts the kernels that have run. Moves return `current`."""

    def __init__(self, lowering: Lowering, method: str, sample: Sample) -> None:
        self.original = lowering  # a view may move the session to a variant of it
        self.method = method
        self.breakpoints: dict[int | str, list[Round]] = {}
        self.stops_at_nonfinite = False
        self.tolerance: float | None = None
        self.version = 0  # goes up at each change
        self._load(lowering, sample)

    def _load(self, lowering: Lowering, sample: Sample) -> None:
        self.position = 0  # first, since a view's thread may look at any time
        self.kernels = lowering.table.kernels_of(self.method)
        self.lowering = lowering
        self.sample = sample
        self.values = CallValues(lowering.methods[self.method].source, sample.inputs)
        self.restart()

    @property
    def current(self) -> Handles | None:
        return self.kernels[self.position].handles if self.position < len(self.kernels) else None

    @property
    def previous(self) -> Handles | None:
        return self._previous if self.position else None

    def restart(self) -> Handles | None:
        self._run = self.lowering.methods[self.method].executable.start(self.sample.inputs)
        self.position = 0
        self._previous: Handles | None = None
        self.values.lowered.clear()
        self._pass_over_skipped()
        self.triggered: set[str] = set()  # value breakpoints stop only at the first bad value
        return self.stop("start")

    def run_while(self, more: Callable[[], bool]) -> Handles | None:
        """Run one kernel, and go on for as long as `more` says so and nothing stops it."""
        self._pass_over_skipped()
        while self.current is not None:
            self.stop("error")  # unless the kernel comes back
            with self.lowering.table.explaining():
                made = self._run.step()
                self.values.lowered.update(made)
                self._previous = self.current
                self.position += 1
                reason = self._value_breakpoint(made)
            if not reason:
                self._pass_over_skipped()
            if reason or self.at_breakpoint():
                return self.stop(reason or "breakpoint")
            if self.current is not None and not more():
                return self.stop("step")
        return self.stop("end")

    def _pass_over_skipped(self) -> None:
        while self.current is not None and self._run.skips_next():
            self._run.step()
            self.position += 1

    def move(self, lowering: Lowering, sample: Sample) -> None:
        """Run another lowering of the same source, or another sample, up to the same place.

        It stops sooner at a bad value that it is set to stop at.
        """
        ahead = {h for kernel in self.kernels[self.position :] for h in kernel.handles}
        done = {h for kernel in self.kernels[: self.position] for h in kernel.handles} - ahead
        self._load(lowering, sample)
        ends = [at + 1 for at, k in enumerate(self.kernels) if done.issuperset(k.handles)]
        place = max(ends, default=0) if ahead else len(self.kernels)
        with suppress(JitvizError):  # it then stands before the kernel that fails
            while self.position < place and not self.triggered:
                self.run_while(lambda: False)

    def _value_breakpoint(self, made: Values) -> str | None:
        watched = {"nonfinite": self.stops_at_nonfinite, "inaccurate": self.tolerance is not None}
        reasons = [reason for reason, on in watched.items() if on and reason not in self.triggered]
        for value in made if reasons else ():
            if value not in self.values.source:  # it took another branch
                continue
            is_result = self.values.method.program.is_result(value)
            error, nonfinite = distance(made[value], self.values.source[value], is_result=is_result)
            is_hit = {"nonfinite": nonfinite, "inaccurate": error > (self.tolerance or 0)}
            if found := [reason for reason in reasons if is_hit[reason]]:
                self.triggered.update(found)
                return found[0]
        return None

    def at_breakpoint(self) -> bool:
        current, previous = set(self.current or ()), set(self.previous or ())
        return any(
            not current.isdisjoint(handles) and previous.isdisjoint(handles)
            for rounds in self.breakpoints.values()
            for handles in rounds
        )

    def stop(self, reason: str) -> Handles | None:
        self.reason = reason
        self.version += 1
        return self.current


class Debugger(Displayable):
    """Made by `low.debug`. Each move returns `current`. It never changes the call's arguments."""

    def __init__(self, session: DebugSession) -> None:
        self._session = session

    @property
    def current(self) -> Handles | None:
        """The handles of the next kernel, or None at the end."""
        return self._session.current

    @property
    def previous(self) -> Handles | None:
        """The handles of the kernel that ran last, or None at the start."""
        return self._session.previous

    @property
    def reason(self) -> str:
        """Why it stopped: start, step, breakpoint, nonfinite, inaccurate, error or end."""
        return self._session.reason

    @property
    def breakpoints(self) -> tuple[int | str, ...]:
        return tuple(self._session.breakpoints)

    def break_at(self, target: int | str) -> None:
        """Stop before a handle's kernel, or each time it enters a scope glob or a "file:line"."""
        table = self._session.lowering.table
        for item in as_targets(target):
            handles = matching(item, table.places)
            if not any(handles.intersection(kernel.handles) for kernel in self._session.kernels):
                fates = {table.fates[handle] for handle in handles}
                fate = " or ".join(sorted(fates - {"kernel"})) or "in another method"
                raise UsageError(f"{item!r} is in no kernel of this call: it is {fate}")
            self._session.breakpoints[item] = rounds_of(item, {h: table.node(h) for h in handles})
        self._session.version += 1

    def break_on_nonfinite(self, enabled: bool = True) -> None:
        """Stop after the next kernel that gives NaN or infinity where the source does not."""
        self._session.stops_at_nonfinite = enabled
        self._session.triggered.discard("nonfinite")
        self._session.version += 1

    def break_on_error(self, tolerance: float | None = 1e-2) -> None:
        """Stop after the next kernel whose relative error passes `tolerance`."""
        if tolerance is not None:
            check_tolerance(tolerance)
        self._session.tolerance = tolerance
        self._session.triggered.discard("inaccurate")
        self._session.version += 1

    def clear(self, target: int | str | None = None) -> None:
        """Remove one breakpoint, or all of every kind."""
        if target is None:
            self._session.breakpoints.clear()
            self._session.stops_at_nonfinite, self._session.tolerance = False, None
        elif self._session.breakpoints.pop(target, None) is None:
            raise UsageError(f"there is no breakpoint at {target!r}")
        self._session.version += 1

    def step(self) -> Handles | None:
        """Run the next kernel."""
        return self._session.run_while(lambda: False)

    def step_over(self, scope: str | None = None) -> Handles | None:
        """Run to the end of a scope: a glob, or by default the next kernel's own."""
        if self.current is None:
            return None
        table = self._session.lowering.table
        if scope is None:
            call = table.leading_node(self.current).scope
            if call.parent is None:
                return self.step()
            inside = {h for h, (_, node) in table.places.items() if call in node.scope.lineage()}
        else:
            inside = matching(scope, table.places)
        ahead = range(self._session.position, len(self._session.kernels))
        ends = [at for at in ahead if inside.intersection(self._session.kernels[at].handles)]
        if not ends:
            raise UsageError(f"no kernel of {scope!r} is still to run")
        return self._session.run_while(lambda: self._session.position <= ends[-1])

    def resume(self) -> Handles | None:
        """Run to the next breakpoint, or to the end."""
        if self.reason == "start" and self._session.at_breakpoint():
            return self._session.stop("breakpoint")
        return self._session.run_while(lambda: True)

    def restart(self) -> Handles | None:
        """Go back to before the first kernel. Breakpoints stay."""
        return self._session.restart()

    def value(self, handle: int | str) -> Any:
        """What the lowered call gave for this handle; a tuple if the op has several outputs."""
        handle = self._checked(handle)
        ahead = self._session.kernels[self._session.position :]
        is_ahead = any(handle in kernel.handles for kernel in ahead)
        if is_ahead and not all(self._session.values.made(handle) or [False]):
            raise UsageError(f"handle {handle} has not run yet: step or resume past it")
        return self._session.values.of(handle, lowered=True)

    def source_value(self, handle: int | str) -> Any:
        """What the source gives for this handle, on the same arguments."""
        with self._session.lowering.table.explaining():
            return self._session.values.of(self._checked(handle), lowered=False)

    def to_frame(self) -> "pd.DataFrame":
        """Each value that the kernels have made so far, beside the source's."""
        table, values = self._session.lowering.table, self._session.values
        rows = []
        with table.explaining():
            handle_of = values.method.program.handle_of
            for value in sorted(filter(values.source.__contains__, values.lowered), key=handle_of):
                handle, array, source = (
                    handle_of(value),
                    values.lowered[value],
                    values.source[value],
                )
                described = source_columns(table.node(handle))[:4]
                found = distance(array, source, is_result=values.method.program.is_result(value))
                rows.append((handle, *described, *found, array, source))
        columns = ("handle", *SOURCE_COLUMNS[:4], "error", "nonfinite", "value", "source_value")
        return frame_of(rows, columns)

    def __repr__(self) -> str:
        if self.current is None:
            return f"<Debugger at the end ({self._session.reason})>"
        table, kernel = self._session.lowering.table, self._session.kernels[self._session.position]
        node = table.leading_node(kernel.handles)
        site = f", {node.site.source.title}:{node.site.line}" if node.site else ""
        where = f"{kernel.name} in {node.scope.path or 'the top scope'}{site}"
        return f"<Debugger before {where} ({self._session.reason})>"

    def _checked(self, handle: int | str) -> int:
        (target,) = as_targets([handle])
        if isinstance(target, str):
            places = self._session.lowering.table.places
            found = sorted(named(target, {at: node for at, (_, node) in places.items()}))
            if len(found) > 1:
                raise UsageError(f"{target!r} names several nodes: choose one of {found}")
            target = found[0] if found else target
        place = self._session.lowering.table.places.get(target) if isinstance(target, int) else None
        if place is None or place.method != self._session.method:
            raise UsageError(f"{handle!r} is not a handle of this call")
        return int(target)


def session_of(debugger: Debugger) -> DebugSession:
    return debugger._session
