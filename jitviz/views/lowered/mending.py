"""A lowered module beside a variant of it that keeps more in fp32."""

from __future__ import annotations

from jitviz.errors import UsageError
from jitviz.lowering.debugger import Debugger
from jitviz.lowering.module import LoweredModule
from jitviz.views.lowered import keeping


class Mending:
    """It never changes the user's module. Its debugger is always on the side that is shown."""

    def __init__(self, original: LoweredModule, debugger: Debugger | None) -> None:
        self.original = original
        self.debugger = debugger
        self.namer = keeping.Namer(original)
        # The `keep_fp32` of each earlier variant. Modules would each hold a copy of the weights.
        self.history: list[keeping.Targets | None] = []
        self.version = 0
        self._variant: LoweredModule | None = None
        self._variant_shown_at: int | None = None  # the version of the original's findings then

    @property
    def shown(self) -> LoweredModule:
        """News of the original, from a cell, brings that back, unless a debugger is at work."""
        if debugger := self.debugger:
            return debugger._module
        is_current = self._variant_shown_at == self.original.debug_info._findings.version
        return self._variant if self._variant and is_current else self.original

    @property
    def variant(self) -> LoweredModule | None:
        """Another view of the same debugger may have made it."""
        shown = self.shown
        return self._variant if shown is self.original else shown

    @property
    def latest(self) -> LoweredModule:
        """What the next change adds to, whichever side is shown."""
        return self.variant or self.original

    def show(self, variant: bool) -> None:
        self._variant = self.variant
        self._variant_shown_at = self.original.debug_info._findings.version if variant else None
        self._follow(self.latest if variant else self.original)

    def keep(self, handles: set[int], keep: bool) -> None:
        before = keeping.kept_by(self.latest)
        after = before | handles if keep else before - handles
        if after == before:
            self.show(variant=True)
        else:
            self.adopt(self.latest._keeping(self.namer.targets(after)))

    def adopt(self, variant: LoweredModule | None) -> None:
        self.history.append(self.variant.keep_fp32 if self.variant else None)
        self._replace(variant)

    def undo(self) -> None:
        if not self.history:
            raise UsageError("there is nothing to undo")
        targets = self.history[-1]
        variant = None if targets is None else self.original._keeping(targets)
        self.history.pop()
        self._replace(variant)

    def _replace(self, variant: LoweredModule | None) -> None:
        if variant:
            variant._samples = self.original._samples
        self._variant = variant
        self._variant_shown_at = self.original.debug_info._findings.version
        self._follow(variant or self.original)

    def _follow(self, module: LoweredModule) -> None:
        if self.debugger and self.debugger._module is not module:
            self.debugger._move(module, self.debugger._sample)
        self.version += 1
