"""The feed of a lowered module or a debugger, which can also measure, step and lower again."""

from __future__ import annotations

from typing import Any

from jitviz.errors import UsageError
from jitviz.lowering.debug_info import BackendDebugInfo
from jitviz.lowering.debugger import Debugger
from jitviz.lowering.kept_samples import Sample
from jitviz.lowering.module import LoweredModule
from jitviz.views.feed import Data
from jitviz.views.lowered import keeping, picture, sampling, stepping
from jitviz.views.lowered.info_feed import InfoFeed
from jitviz.views.lowered.mending import Mending
from jitviz.views.source_table import clean

# After each change the outputs of all samples are measured, but the kernels of only the worst.
MOST_COMPARED_SAMPLES = 4


class LoweredFeed(InfoFeed):
    """A request's `method` is the one on screen, and by default the one that was measured last."""

    def __init__(self, subject: LoweredModule | Debugger) -> None:
        self._subject = subject
        if isinstance(subject, Debugger):
            self._mending = Mending(subject._original, subject)
        else:
            self._mending = Mending(subject, None)
        self._original = self._mending.original
        super().__init__(self._original.debug_info)
        self._is_answering = False

    @property
    def info(self) -> BackendDebugInfo:
        return self._mending.shown.debug_info

    def version(self) -> object:
        mending, debugger = self._mending, self._mending.debugger
        return (
            self._is_answering,
            mending.version,
            [side.debug_info._findings.version for side in (self._original, mending.shown)],
            [samples.version for samples in self._original._samples.values()],
            debugger and (debugger, debugger._version),
        )

    def summary(self) -> str:
        return repr(self._subject)

    def picture(self) -> str | None:
        samples, info = self._original._samples, self.info
        judged = {
            name: sampling.words_for(info._findings.of(name), samples[name]) for name in samples
        }
        return picture.of(info, judged)

    def answer(self, name: str, arguments: Data) -> Any:
        """A view that has asked, and does not hear of this, says that it has to wait."""
        self._is_answering = True
        try:
            return super().answer(name, arguments)
        finally:
            self._is_answering = False

    def on_compare(self, method: str | None = None) -> None:
        method = self._sampled(method)
        self._mending.shown[method]._compare_many(self._original._samples[method].used())

    def on_profile(self, method: str | None = None) -> None:
        method = self._sampled(method)
        self._mending.shown[method]._profile(self._worst_in_use(method))

    def on_fit(self, tolerance: float, method: str | None = None) -> None:
        method = self._sampled(method)
        samples = self._original._samples[method].measured()
        self._mending.show(variant=True)
        self._mending.adopt(self._mending.latest[method]._fit(samples, tolerance, progress=False))
        self._measure_shown(method)

    def on_keep(self, handles: list[int], keep: bool = True, method: str | None = None) -> None:
        """Lower again with these handles in fp32 too, or no longer."""
        self.check_selection(handles)
        self._mending.keep(set(handles), keep)
        self._measure_shown(method)

    def on_show(self, variant: bool, method: str | None = None) -> None:
        self._mending.show(variant)
        self._measure_shown(method)

    def on_discard(self) -> None:
        self._mending.adopt(None)

    def on_undo(self, method: str | None = None) -> None:
        self._mending.undo()
        self._measure_shown(method)

    def on_use(self, sample: str | None, method: str | None = None) -> None:
        """Turn to the sample with this key, or to all."""
        method = self._sampled(method)
        samples, debugger = self._original._samples[method], self._mending.debugger
        if sample and sample not in samples.kept:
            raise UsageError("that sample is no longer kept: measure it again in a cell")
        samples.use([sample] if sample else [each.key for each in samples.measured()])
        if sample and debugger and debugger._method.name == method:
            debugger._move(debugger._module, samples.kept[sample])
        self.on_compare(method)

    def on_forget(self, method: str | None = None) -> None:
        self._original._samples[self._sampled(method)].forget_unused()

    def on_debug(self, action: str, method: str | None = None, **arguments: Any) -> Any:
        """Start the debugger if there is none, and do as `stepping.act` says."""
        mending, debugger = self._mending, self._mending.debugger
        if debugger and (action == "close" or method not in (None, debugger._method.name)):
            if debugger is self._subject:
                raise UsageError(f"this view is of a debugger of {debugger._method.name}")
            mending.show(variant=mending.shown is not self._original)
            mending.debugger = None
        if action == "close":
            return None
        if mending.debugger is None:
            method = self._sampled(method)
            mending.debugger = Debugger(mending.shown, method, self._worst_in_use(method))
        return stepping.act(mending.debugger, action, **arguments)

    def on_value(self, handle: int) -> Data:
        if (debugger := self._mending.debugger) is None:
            raise UsageError("values come from the debugger: start it first")
        return stepping.values_of(debugger, handle)

    def _sampled(self, method: str | None) -> str:
        sampled = [name for name, samples in self._original._samples.items() if samples.used()]
        wanted = method or self.info._findings.method or next(iter(sampled), None)
        for name in sampled:
            if wanted in (name, clean(name)):
                return name
        raise UsageError("there is no sample to run yet: call compare(...) in a cell first")

    def _worst_in_use(self, method: str) -> Sample:
        errors = self.info._findings.of(method).errors
        return max(self._original._samples[method].used(), key=lambda s: errors.get(s.key, 0))

    def _measure_shown(self, on_screen: str | None) -> None:
        """A change must not look good because it mends one sample or one method."""
        shown = self._mending.shown
        for name, samples in self._original._samples.items():
            shown[name]._measure_outputs(samples.measured())
            used, found = samples.used(), shown.debug_info._findings.of(name)
            keys = {sample.key for sample in used}
            if used and not (found.rows and found.judged & samples.kept.keys() == keys):
                worst = sorted(used, key=lambda sample: -found.errors[sample.key])
                shown[name]._compare_many(worst[:MOST_COMPARED_SAMPLES], standing_for=used)
        if on_screen:  # a view turns to the method that was measured last, and is saved there
            shown.debug_info._findings.method = on_screen

    def _heading(self) -> Data:
        module = self._original
        return super()._heading() | {"backend": module.backend, "precision": module.precision}

    def _state(self, info: BackendDebugInfo) -> Data:
        mending, variant, debugger = self._mending, self._mending.variant, self._mending.debugger
        shown = variant if variant and variant.debug_info is info else self._original
        state = super()._state(info)
        state["module"] = {
            "kept": sorted(keeping.kept_by(shown)),
            "isDebugger": isinstance(self._subject, Debugger),
            "isAnswering": self._is_answering,
            "canUndo": bool(mending.history),
        }
        if debugger and debugger._module is shown:
            state["debugger"] = stepping.state_of(debugger)
        if variant:
            state["variant"] = self._choice(keeping.kept_by(variant)) | {"shown": shown is variant}
        return state

    def _verdict(self, info: BackendDebugInfo, method: str) -> Data:
        verdict, found = super()._verdict(info, method), info._findings.of(method)
        verdict["samples"] = sampling.state_of(self._original._samples[method], found)
        original = self._original.debug_info._findings.of(method)
        verdict["before"] = sampling.sent(original.worst_of(found.judged))
        if found.fitted is not None:
            errors = [trial.error for trial in found.trials if trial.keep == found.fitted]
            verdict["fit"] = self._choice(frozenset(found.fitted)) | {"output": errors[-1:]}
        return verdict

    def _choice(self, kept: frozenset[int]) -> Data:
        return {"kept": sorted(kept), "python": self._mending.namer.python(kept)}
