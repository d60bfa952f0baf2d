"""The feed of a lowered module or a debugger, which can also measure, step and lower again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitviz.capture.sample import Args
from jitviz.errors import UsageError
from jitviz.lowering.debug_info import BackendDebugInfo
from jitviz.lowering.debugger import Debugger
from jitviz.lowering.module import LoweredMethod, LoweredModule
from jitviz.views.feed import Data
from jitviz.views.lowered import keeping, stepping
from jitviz.views.lowered.info_feed import InfoFeed


@dataclass(eq=False)
class _Lowering:
    module: LoweredModule
    debugger: Debugger | None = None

    @property
    def version(self) -> object:
        debugger = self.debugger and (self.debugger, self.debugger._version)
        return self.module.debug_info._findings.version, debugger


class LoweredFeed(InfoFeed):
    """It never changes the user's module: "Keep in fp32" makes a variant beside it."""

    def __init__(self, subject: LoweredModule | Debugger) -> None:
        self._subject = subject
        if isinstance(subject, Debugger):
            self._original = _Lowering(subject._module, subject)
        else:
            self._original = _Lowering(subject)
        super().__init__(self._original.module.debug_info)
        self._variant: _Lowering | None = None
        self._variant_shown_at: object = None  # the original's version then
        self._changes = 0
        self._namer = keeping.Namer(self._original.module)

    @property
    def _shown(self) -> _Lowering:
        """News of the original, from a cell, brings that back."""
        variant, original = self._variant, self._original
        return variant if variant and self._variant_shown_at == original.version else original

    @property
    def info(self) -> BackendDebugInfo:
        return self._shown.module.debug_info

    def version(self) -> object:
        return self._changes, self._original.version, self._shown.version, bool(self._call())

    def summary(self) -> str:
        return repr(self._subject)

    def on_compare(self) -> None:
        method, sample = self._method(self._shown.module)
        method.compare(*sample.args, **sample.kwargs)

    def on_profile(self) -> None:
        method, sample = self._method(self._shown.module)
        method.profile(*sample.args, **sample.kwargs)

    def on_fit(self, tolerance: float) -> None:
        method, sample = self._method(self._shown.module)
        self._adopt(method.fit_precision([sample], tolerance, progress=False))

    def on_keep(self, handles: list[int], keep: bool = True) -> None:
        """Lower again with these handles in fp32 too, or no longer."""
        self.check_selection(handles)
        module = self._shown.module
        kept = keeping.kept_by(module)
        targets = self._namer.targets(kept | set(handles) if keep else kept - set(handles))
        self._adopt(module._keeping(targets))

    def on_show(self, variant: bool) -> None:
        self._variant_shown_at = self._original.version if variant else None
        self._changes += 1

    def on_discard(self) -> None:
        self._variant = None
        self._changes += 1

    def on_debug(self, action: str, **arguments: Any) -> Any:
        """Start the debugger if there is none, and do as `stepping.act` says."""
        shown = self._shown
        if action == "close":
            shown.debugger = None
            return None
        if shown.debugger is None:
            shown.debugger = self._debugger(shown.module)
        return stepping.act(shown.debugger, action, **arguments)

    def on_value(self, handle: int) -> Data:
        if (debugger := self._shown.debugger) is None:
            raise UsageError("values come from the debugger: start it first")
        return stepping.values_of(debugger, handle)

    def _call(self) -> tuple[str, Args] | None:
        subject = self._subject
        return subject._call if isinstance(subject, Debugger) else subject._last_call

    def _method(self, module: LoweredModule) -> tuple[LoweredMethod, Args]:
        if (call := self._call()) is None:
            raise UsageError("there is no sample to run yet: call compare(...) in a cell first")
        return module[call[0]], call[1]

    def _debugger(self, module: LoweredModule) -> Debugger:
        method, sample = self._method(module)
        return method.debug(*sample.args, **sample.kwargs)

    def _adopt(self, module: LoweredModule) -> None:
        before, variant = self._shown, _Lowering(module)
        if before.debugger:
            variant.debugger = self._debugger(module)
            stepping.copy_breakpoints(before.debugger, variant.debugger)
        self._variant = variant
        self.on_show(variant=True)
        if self._call():
            self.on_compare()

    def _heading(self) -> Data:
        module = self._original.module
        return super()._heading() | {"backend": module.backend, "precision": module.precision}

    def _state(self, info: BackendDebugInfo) -> Data:
        original, variant = self._original, self._variant
        shown = variant if variant and variant.module.debug_info is info else original
        call, findings = self._call(), info._findings
        state = super()._state(info)
        state["module"] = {
            "sampled": call and call[0],
            "kept": sorted(keeping.kept_by(shown.module)),
            "isDebugger": isinstance(self._subject, Debugger),
        }
        if shown.debugger:
            state["debugger"] = stepping.state_of(shown.debugger)
        if (fitted := findings.fitted) is not None:
            errors = [trial.error for trial in findings.trials if trial.keep == fitted]
            state["fit"] = self._choice(frozenset(fitted), errors[-1:])
        if variant:
            before, after = (_output_error(side.module) for side in (original, variant))
            choice = self._choice(keeping.kept_by(variant.module), after)
            state["variant"] = choice | {"shown": shown is variant, "before": before}
        return state

    def _choice(self, kept: frozenset[int], output: list[float]) -> Data:
        return {"kept": sorted(kept), "output": output, "python": self._namer.python(kept)}


def _output_error(module: LoweredModule) -> list[float]:
    """A fit's first trial is the module as it is."""
    findings = module.debug_info._findings
    if findings.output_error is not None:
        return [findings.output_error]
    return [trial.error for trial in findings.trials[:1]]
