"""The feed of a lowered module or a debugger, which can also measure, step and lower again."""

from jitviz.errors import UsageError
from jitviz.lowering.core.backend import lacks
from jitviz.lowering.core.findings import Sample
from jitviz.lowering.core.handles import HandleTable, Targets
from jitviz.lowering.core.lowering import Lowering
from jitviz.lowering.debug.debugger import Debugger, DebugSession, session_of
from jitviz.lowering.module import LoweredModule, lowering_of
from jitviz.lowering.precision.measuring import Measurer
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data, Json
from jitviz.views.lowered import choices, keeping, picture, sampling, stepping
from jitviz.views.lowered.info_feed import InfoFeed

# After each change the outputs of all samples are measured, but the kernels of only the worst.
MOST_COMPARED_SAMPLES = 4


class Variants:
    """A module beside a variant that keeps more in fp32. The debugger is on the side shown."""

    def __init__(self, original: Lowering, debugger: DebugSession | None) -> None:
        self.original = original  # the user's, which is never changed
        self.debugger = debugger
        self.namer = keeping.Namer(original)
        # The `keep_fp32` of each earlier variant. Modules would each hold a copy of the weights.
        self.history: list[Targets | None] = []
        self.version = 0
        self._variant: Lowering | None = None
        self._variant_shown_at: int | None = None  # the version of the original's findings then

    @property
    def shown(self) -> Lowering:
        """The debugger's side, if it runs. Else the variant, until a cell measures the original."""
        if debugger := self.debugger:
            return debugger.lowering
        is_current = self._variant_shown_at == self.original.table.findings.version
        return self._variant if self._variant and is_current else self.original

    @property
    def variant(self) -> Lowering | None:
        """The current variant. Another view of the same debugger may have made it."""
        shown = self.shown
        return self._variant if shown is self.original else shown

    @property
    def latest(self) -> Lowering:
        """What the next change adds to, whichever side is shown."""
        return self.variant or self.original

    def show(self, variant: bool) -> None:
        self._turn_to(self.variant, is_shown=variant)

    def keep(self, handles: set[int], keep: bool) -> None:
        before = keeping.kept_by(self.latest)
        after = before | handles if keep else before - handles
        if after == before:
            self.show(variant=True)
        else:
            self.adopt(self.latest.keeping(self.namer.targets(after)))

    def adopt(self, variant: Lowering | None) -> None:
        self.history.append(self.variant.keep_fp32 if self.variant else None)
        self._turn_to(variant)

    def undo(self) -> None:
        if not self.history:
            raise UsageError("there is nothing to undo")
        targets = self.history[-1]
        variant = None if targets is None else self.original.keeping(targets)
        self.history.pop()
        self._turn_to(variant)

    def _turn_to(self, variant: Lowering | None, is_shown: bool = True) -> None:
        if variant:
            variant.samples = self.original.samples
        self._variant = variant
        self._variant_shown_at = self.original.table.findings.version if is_shown else None
        shown = variant if variant and is_shown else self.original
        if self.debugger and self.debugger.lowering is not shown:
            self.debugger.move(shown, self.debugger.sample)
        self.version += 1


class LoweredFeed(InfoFeed):
    """A request's `method` is the one on screen, and by default the one that was measured last."""

    def __init__(self, subject: LoweredModule | Debugger) -> None:
        self._subject = subject
        if isinstance(subject, Debugger):
            self._variants = Variants(session_of(subject).original, session_of(subject))
        else:
            self._variants = Variants(lowering_of(subject), None)
        self._original = self._variants.original
        self._is_answering = False

    @property
    def table(self) -> HandleTable:
        return self._variants.shown.table

    def version(self) -> object:
        variants, debugger = self._variants, self._variants.debugger
        return (
            self._is_answering,
            variants.version,
            [side.table.findings.version for side in (self._original, variants.shown)],
            [samples.version for samples in self._original.samples.values()],
            debugger and (debugger, debugger.version),
        )

    def summary(self) -> str:
        return repr(self._subject)

    def picture(self) -> str | None:
        table, kept = self.table, self._original.samples
        judged = {name: sampling.words_for(table.findings.of(name), kept[name]) for name in kept}
        return picture.of(table, judged)

    def answer(self, name: str, arguments: Data) -> Json:
        """Sets `isAnswering`: a view that asks and isn't sent that knows the kernel is busy."""
        self._is_answering = True
        try:
            return super().answer(name, arguments)
        finally:
            self._is_answering = False

    def on_compare(self, method: str | None = None) -> None:
        method = self._sampled(method)
        Measurer(self._variants.shown, method).compare_many(self._original.samples[method].used())

    def on_profile(self, method: str | None = None) -> None:
        method = self._sampled(method)
        Measurer(self._variants.shown, method).profile(self._worst_in_use(method))

    def on_fit(self, tolerance: float, method: str | None = None) -> None:
        method = self._sampled(method)
        samples = self._original.samples[method].measured()
        self._variants.show(variant=True)
        measurer = Measurer(self._variants.latest, method)
        search = measurer.lowering.table.findings.searches.get(method)
        metric = search.metric if search and search.sizes else None  # the one that is on screen
        self._variants.adopt(measurer.fit(samples, tolerance, None, progress=False, metric=metric))
        self._measure_shown(method)

    def on_keep(self, handles: list[int], keep: bool = True, method: str | None = None) -> None:
        """Lower again with these handles in fp32 too, or no longer."""
        self.check_selection(handles)
        self._variants.keep(set(handles), keep)
        self._measure_shown(method)

    def on_choose(self, trial: int, method: str | None = None) -> None:
        """Lower again as in this trial of the method's fit."""
        method, shown = self._sampled(method), self._variants.shown
        search = shown.table.findings.searches.get(method)
        if search is None or trial not in range(len(search.trials)):
            raise UsageError(f"there is no trial {trial}: fit again")
        keep = list(search.trials)[trial]
        self._variants.adopt(shown.keeping(self._variants.namer.targets(keep)))
        Measurer(self._variants.shown, method).finish_trial(keep)
        self._measure_shown(method)

    def on_show(self, variant: bool, method: str | None = None) -> None:
        self._variants.show(variant)
        self._measure_shown(method)

    def on_discard(self) -> None:
        self._variants.adopt(None)

    def on_undo(self, method: str | None = None) -> None:
        self._variants.undo()
        self._measure_shown(method)

    def on_use(self, sample: str | None, method: str | None = None) -> None:
        """Turn to the sample with this key, or to all."""
        method = self._sampled(method)
        samples, debugger = self._original.samples[method], self._variants.debugger
        if sample and sample not in samples.kept:
            raise UsageError("that sample is no longer kept: measure it again in a cell")
        samples.use([sample] if sample else [each.key for each in samples.measured()])
        if sample and debugger and debugger.method == method:
            debugger.move(debugger.lowering, samples.kept[sample])
        self.on_compare(method)

    def on_forget(self, method: str | None = None) -> None:
        self._original.samples[self._sampled(method)].forget_unused()

    def on_debug(self, action: str, method: str | None = None, **arguments: Json) -> Data | None:
        """Start the debugger if there is none, and do as `stepping.act` says."""
        variants, debugger = self._variants, self._variants.debugger
        if debugger and (action == "close" or method not in (None, debugger.method)):
            if isinstance(self._subject, Debugger):
                raise UsageError(f"this view is of a debugger of {debugger.method}")
            variants.show(variant=variants.shown is not self._original)
            variants.debugger = None
        if action == "close":
            return None
        if variants.debugger is None:
            method = self._sampled(method)
            variants.debugger = DebugSession(variants.shown, method, self._worst_in_use(method))
        return stepping.act(variants.debugger, action, **arguments)

    def on_value(self, handle: int) -> Data:
        if (debugger := self._variants.debugger) is None:
            raise UsageError("values come from the debugger: start it first")
        return stepping.values_of(debugger, handle)

    def _sampled(self, method: str | None) -> str:
        sampled = [name for name, samples in self._original.samples.items() if samples.used()]
        wanted = method or self.table.findings.method or next(iter(sampled), None)
        for name in sampled:
            if wanted in (name, clean(name)):
                return name
        raise UsageError("there is no sample to run yet: call compare(...) in a cell first")

    def _worst_in_use(self, method: str) -> Sample:
        errors = self.table.findings.of(method).errors
        return max(self._original.samples[method].used(), key=lambda s: errors.get(s.key, 0))

    def _measure_shown(self, on_screen: str | None) -> None:
        """Measure every method on every sample, since a change may mend one and harm another."""
        shown = self._variants.shown
        for name, samples in self._original.samples.items():
            Measurer(shown, name).measure_outputs(samples.measured())
            used, found = samples.used(), shown.table.findings.of(name)
            keys = {sample.key for sample in used}
            if used and not (found.rows and found.judged & samples.kept.keys() == keys):
                worst = sorted(used, key=lambda sample: -found.errors[sample.key])
                Measurer(shown, name).compare_many(worst[:MOST_COMPARED_SAMPLES], standing_for=used)
        if on_screen:  # a view turns to the method that was measured last, and is saved there
            shown.table.findings.method = on_screen

    def _heading(self) -> Data:
        lowering = self._original
        return super()._heading() | {"backend": lowering.backend, "precision": lowering.precision}

    def _state(self, table: HandleTable) -> Data:
        variant, debugger = self._variants.variant, self._variants.debugger
        shown = variant if variant and variant.table is table else self._original
        state = super()._state(table)
        state["module"] = {
            "kept": sorted(keeping.kept_by(shown)),
            "isDebugger": isinstance(self._subject, Debugger),
            "isAnswering": self._is_answering,
            "canUndo": bool(self._variants.history),
            "lacks": sorted({a for m in shown.methods.values() for a in lacks(m.executable)}),
        }
        if debugger and debugger.lowering is shown:
            state["debugger"] = stepping.state_of(debugger)
        if variant:
            state["variant"] = self._choice(keeping.kept_by(variant)) | {"shown": shown is variant}
        return state

    def _verdict(self, table: HandleTable, method: str) -> Data:
        verdict, found = super()._verdict(table, method), table.findings.of(method)
        verdict["samples"] = sampling.state_of(self._original.samples[method], found)
        original = self._original.table.findings.of(method)
        verdict["before"] = sampling.sent(original.worst_of(found.judged))
        variant = self._variants.variant
        shown = variant if variant and variant.table is table else self._original
        running = {handle for kernel in table.kernels for handle in kernel.handles}
        search = table.findings.searches.get(method)
        verdict["choices"] = choices.state_of(search, shown.methods[method].keep, running)
        if found.fitted is not None:
            output = sampling.sent(found.trials.get(found.fitted))
            verdict["fit"] = self._choice(found.fitted) | {"output": output}
        return verdict

    def _choice(self, kept: frozenset[int]) -> Data:
        return {"kept": sorted(kept), "python": self._variants.namer.python(kept)}
