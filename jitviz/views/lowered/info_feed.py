"""The feed of debug info: ours or another tool's, with whatever has been found so far."""

from __future__ import annotations

from typing import Any

from jitviz.errors import UsageError
from jitviz.lowering.debug_info import BackendDebugInfo, NamedKernel
from jitviz.lowering.findings import Row
from jitviz.views.feed import Data, Feed
from jitviz.views.lowered import picture, structure
from jitviz.views.lowered.sampling import sent
from jitviz.views.source_table import clean

# More cannot fit in a notebook's output, so they are not worth packing to see.
MOST_STORED_HANDLES = 15_000
OVERVIEW_KERNELS = 200
# Of the data. `upgrade` in the front end reads what notebooks have stored in earlier ones.
FORMAT = 2


def rounded(number: float) -> float:
    return float(f"{number:.3g}")


class InfoFeed(Feed):
    """The selection holds handles. The cursor is the info whose structure the view has."""

    kind = "lowered"

    def __init__(self, info: BackendDebugInfo) -> None:
        self._info = info

    @property
    def info(self) -> BackendDebugInfo:
        return self._info

    @property
    def running(self) -> bool:
        # Any later cell may measure a module of ours.
        return bool(self.info._module_id)

    def version(self) -> object:
        return self.info._findings.version

    def read(self, cursor: Any = None) -> tuple[Data, BackendDebugInfo]:
        info = self.info
        data = self._state(info)
        if cursor is not info:
            methods = [structure.whole_method(info, method) for method in info._graphs]
            data["structure"] = self._heading() | {"methods": methods, "omitted": 0}
        return data, info

    def summary(self) -> str:
        return repr(self.info)

    def picture(self) -> str | None:
        return picture.of(self.info)

    def stored(self) -> Data | None:
        return self.read()[0] if len(self.info._places) <= MOST_STORED_HANDLES else None

    def overview(self) -> Data:
        info = self.info
        rows, times = info._findings.rows, info._findings.times
        ranked = sorted(info._kernels, key=lambda kernel: _harm(kernel, rows, times))
        kept = set(ranked[:OVERVIEW_KERNELS])
        methods = [
            structure.some_kernels(info, method, kernels)
            for method in info._graphs
            if (kernels := [k for k in structure.kernels_of(info, method) if k in kept])
        ]
        data = self._state(info)
        data["debugger"] = None
        handles = {handle for kernel in kept for handle in kernel.handles}
        data["rows"] = [row for row in data["rows"] if row[0] in handles]
        names = {kernel.name for kernel in kept}
        data["times"] = [pair for pair in data["times"] if pair[0] in names]
        omitted = len(ranked) - len(kept)
        return data | {"structure": self._heading() | {"methods": methods, "omitted": omitted}}

    def check_selection(self, ids: list[int]) -> None:
        if unknown := set(ids) - self.info._places.keys():
            raise UsageError(f"there is no handle {min(unknown)}: to_frame() lists the handles")

    def _heading(self) -> Data:
        return {"name": clean(self.info._type_name), "backend": "", "precision": ""}

    def _state(self, info: BackendDebugInfo) -> Data:
        """All that may change. An infinite error arrives as null."""
        findings = info._findings
        return {
            "format": FORMAT,
            "running": findings.running,
            "method": findings.method and clean(findings.method),
            "rows": [
                (row.handle, rounded(row.error), rounded(row.own_error), row.nonfinite)
                for row in findings.rows.values()
            ],
            "times": [(clean(name), rounded(time)) for name, time in findings.times.items()],
            "verdicts": [self._verdict(info, method) for method in info._graphs],
            "variant": None,
            "debugger": None,
            "module": None,
        }

    def _verdict(self, info: BackendDebugInfo, method: str) -> Data:
        found = info._findings.of(method)
        return {
            "method": clean(method),
            "output": sent(found.output_error),
            "before": [],
            "trials": [(len(trial.keep), rounded(trial.error)) for trial in found.trials.copy()],
            "fit": None,
            "samples": None,
        }


def _harm(
    kernel: NamedKernel, rows: dict[int, Row], times: dict[str, float]
) -> tuple[float, float]:
    """Sorts the least accurate first, and else the slowest."""
    own = filter(None, map(rows.get, kernel.handles))
    return -max((row.own_error for row in own), default=0), -times.get(kernel.name, 0)
