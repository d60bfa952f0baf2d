"""The feed of an inspected `torch.compile`, whose buttons run the latest sample."""

from jitviz.lowering.core.handles import HandleTable
from jitviz.lowering.torch_compile.function import CompiledFunction, inspection_of
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data
from jitviz.views.lowered.info_feed import InfoFeed


class CompiledFeed(InfoFeed):
    def __init__(self, function: CompiledFunction) -> None:
        super().__init__(function.debug_info)
        self._function = function
        self._inspection = inspection_of(function)

    def summary(self) -> str:
        return repr(self._function)

    def on_compare(self, method: str | None = None) -> None:
        self._inspection.compare(self._inspection.sample)

    def on_profile(self, method: str | None = None) -> None:
        self._inspection.profile(self._inspection.sample)

    def _heading(self) -> Data:
        return super()._heading() | {"backend": clean(self._inspection.backend)}

    def _state(self, table: HandleTable) -> Data:
        module = {"kept": [], "isDebugger": False, "canUndo": False, "lacks": ["step"]}
        is_answering = table.findings.running is not None
        return super()._state(table) | {
            "module": module | {"isAnswering": is_answering},
            "cautions": list(self._inspection.cautions),
        }
