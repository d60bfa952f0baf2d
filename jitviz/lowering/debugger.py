"""Stepping through a lowered call, a kernel at a time."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jitviz.display import Displayable
from jitviz.errors import JitvizError, UsageError
from jitviz.lowering.accuracy import distance
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.debug_info import SOURCE_COLUMNS, frame_of
from jitviz.lowering.kept_samples import Sample
from jitviz.lowering.rounds import Round, rounds_of
from jitviz.lowering.selection import as_targets, matching
from jitviz.lowering.values import CallValues

if TYPE_CHECKING:
    import pandas as pd

    from jitviz.lowering.module import LoweredModule

Handles = tuple[int, ...]


class Debugger(Displayable):
    """Made by `low.debug`. Each move returns `current`. It never changes the call's arguments."""

    def __init__(self, module: LoweredModule, method: str, sample: Sample) -> None:
        self._original = module  # its view may move it to another lowering
        self._breakpoints: dict[int | str, list[Round]] = {}
        self._stops_at_nonfinite = False
        self._tolerance: float | None = None
        self._version = 0  # goes up at each change
        self._load(module, method, sample)

    @property
    def current(self) -> Handles | None:
        """The handles of the next kernel, or None at the end."""
        at_end = self._position == len(self._kernels)
        return None if at_end else self._kernels[self._position].handles

    @property
    def previous(self) -> Handles | None:
        """The handles of the kernel that ran last, or None at the start."""
        return self._kernels[self._position - 1].handles if self._position else None

    @property
    def reason(self) -> str:
        """Why it stopped: start, step, breakpoint, nonfinite, inaccurate, error or end."""
        return self._reason

    @property
    def breakpoints(self) -> tuple[int | str, ...]:
        return tuple(self._breakpoints)

    def break_at(self, target: int | str) -> None:
        """Stop before a handle's kernel, or each time it enters a scope glob or a "file:line"."""
        for item in as_targets(target):
            handles = matching(item, self._module._recipe.places)
            if not any(handles.intersection(kernel.handles) for kernel in self._kernels):
                fates = {self._module.debug_info._fates[handle] for handle in handles}
                fate = " or ".join(sorted(fates - {"kernel"})) or "in another method"
                raise UsageError(f"{item!r} is in no kernel of this call: it is {fate}")
            places = self._module._recipe.places
            self._breakpoints[item] = rounds_of(item, {h: places[h].node for h in handles})
        self._version += 1

    def break_on_nonfinite(self, enabled: bool = True) -> None:
        """Stop after the next kernel that gives NaN or infinity where the source does not."""
        self._stops_at_nonfinite = enabled
        self._raised.discard("nonfinite")
        self._version += 1

    def break_on_error(self, tolerance: float | None = 1e-2) -> None:
        """Stop after the next kernel whose relative error passes `tolerance`."""
        if tolerance is not None and not tolerance >= 0:
            raise UsageError(f"the tolerance is a relative error, such as 1e-2, not {tolerance!r}")
        self._tolerance = tolerance
        self._raised.discard("inaccurate")
        self._version += 1

    def clear(self, target: int | str | None = None) -> None:
        """Remove one breakpoint, or all of every kind."""
        if target is None:
            self._breakpoints.clear()
            self._stops_at_nonfinite, self._tolerance = False, None
        elif self._breakpoints.pop(target, None) is None:
            raise UsageError(f"there is no breakpoint at {target!r}")
        self._version += 1

    def step(self) -> Handles | None:
        """Run the next kernel."""
        return self._run_while(lambda: False)

    def step_over(self, scope: str | None = None) -> Handles | None:
        """Run to the end of a scope: a glob, or by default the next kernel's own."""
        if self.current is None:
            return None
        info = self._module.debug_info
        if scope is None:
            call = info._places[info._leading(self.current)].node.scope
            if call.parent is None:
                return self.step()
            inside = {h for h, (_, node) in info._places.items() if call in node.scope.lineage()}
        else:
            inside = matching(scope, info._places)
        ahead = range(self._position, len(self._kernels))
        ends = [at for at in ahead if inside.intersection(self._kernels[at].handles)]
        if not ends:
            raise UsageError(f"no kernel of {scope!r} is still to run")
        return self._run_while(lambda: self._position <= ends[-1])

    def resume(self) -> Handles | None:
        """Run to the next breakpoint, or to the end."""
        if self._reason == "start" and self._at_breakpoint():
            return self._stop("breakpoint")
        return self._run_while(lambda: True)

    def restart(self) -> Handles | None:
        """Go back to before the first kernel. Breakpoints stay."""
        self._run = self._method.executable.start(self._sample.inputs)
        self._position = 0
        self._values.lowered.clear()
        self._raised: set[str] = set()  # value breakpoints stop only at the first offender
        return self._stop("start")

    def value(self, handle: int) -> Any:
        """What the lowered call gave for this handle; a tuple if the op has several outputs."""
        handle = self._checked(handle)
        if any(handle in kernel.handles for kernel in self._kernels[self._position :]) and not all(
            self._values.made(handle) or [False]
        ):
            raise UsageError(f"handle {handle} has not run yet: step or resume past it")
        return self._values.of(handle, lowered=True)

    def source_value(self, handle: int) -> Any:
        """What the source gives for this handle, on the same arguments."""
        with self._module._explaining():
            return self._values.of(self._checked(handle), lowered=False)

    def to_frame(self) -> pd.DataFrame:
        """Each value that the kernels have made so far, beside the source's."""
        program, info = self._method.source.program, self._module.debug_info
        rows = []
        with self._module._explaining():
            for value, array in sorted(self._values.lowered.items(), key=lambda pair: pair[0].node):
                handle, source = program.handle_of(value), self._values.source[value]
                described = info._columns(handle)[:4]
                rows.append((handle, *described, *distance(array, source), array, source))
        columns = ("handle", *SOURCE_COLUMNS[:4], "error", "nonfinite", "value", "source_value")
        return frame_of(rows, columns)

    def __repr__(self) -> str:
        if self.current is None:
            return f"<Debugger at the end ({self._reason})>"
        info, kernel = self._module.debug_info, self._kernels[self._position]
        node = info._places[info._leading(kernel.handles)].node
        site = f", {node.site.source.title}:{node.site.line}" if node.site else ""
        where = f"{kernel.name} in {node.scope.path or 'the top scope'}{site}"
        return f"<Debugger before {where} ({self._reason})>"

    def _load(self, module: LoweredModule, method: str, sample: Sample) -> None:
        self._position = 0  # first, since a view's thread may look at any time
        self._kernels = [k for k in module.debug_info._kernels if k.method == method]
        self._module = module
        self._method: CompiledMethod = module._method(method)
        self._sample: Sample = sample
        self._values: CallValues = CallValues(self._method.source, sample.inputs)
        self.restart()

    def _move(self, module: LoweredModule, sample: Sample) -> None:
        """Run another lowering of the same source, or another sample, up to the same place.

        It stops sooner at a bad value that it is set to stop at.
        """
        ahead = {h for kernel in self._kernels[self._position :] for h in kernel.handles}
        done = {h for kernel in self._kernels[: self._position] for h in kernel.handles} - ahead
        self._load(module, self._method.name, sample)
        ends = [at + 1 for at, k in enumerate(self._kernels) if done.issuperset(k.handles)]
        place = max(ends, default=0) if ahead else len(self._kernels)
        with suppress(JitvizError):  # it then stands before the kernel that fails
            while self._position < place and not self._raised:
                self.step()

    def _checked(self, handle: int) -> int:
        (target,) = as_targets([handle])
        place = self._module._recipe.places.get(target) if isinstance(target, int) else None
        if place is None or place.method != self._method.name:
            raise UsageError(f"{handle!r} is not a handle of this call")
        return int(target)

    def _run_while(self, more: Callable[[], bool]) -> Handles | None:
        while self.current is not None:
            self._stop("error")  # unless the kernel comes back
            with self._module._explaining():
                made = self._run.step()
                self._values.lowered.update(made)
                self._position += 1
                reason = self._offence(made)
            if reason or self._at_breakpoint():
                return self._stop(reason or "breakpoint")
            if self.current is not None and not more():
                return self._stop("step")
        return self._stop("end")

    def _offence(self, made: dict[Any, Any]) -> str | None:
        watched = {"nonfinite": self._stops_at_nonfinite, "inaccurate": self._tolerance is not None}
        reasons = [reason for reason, on in watched.items() if on and reason not in self._raised]
        for value in made if reasons else ():
            error, nonfinite = distance(made[value], self._values.source[value])
            offends = {"nonfinite": nonfinite, "inaccurate": error > (self._tolerance or 0)}
            if found := [reason for reason in reasons if offends[reason]]:
                self._raised.update(found)
                return found[0]
        return None

    def _at_breakpoint(self) -> bool:
        current, previous = set(self.current or ()), set(self.previous or ())
        return any(
            not current.isdisjoint(handles) and previous.isdisjoint(handles)
            for rounds in self._breakpoints.values()
            for handles in rounds
        )

    def _stop(self, reason: str) -> Handles | None:
        self._reason = reason
        self._version += 1
        return self.current
