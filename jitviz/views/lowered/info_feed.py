"""The feed of debug info: ours or another tool's, with whatever has been found so far."""

import math

from jitviz.errors import UsageError
from jitviz.lowering.core.handles import HandleTable, NamedKernel
from jitviz.lowering.debug.info import BackendDebugInfo, table_of
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data, Feed
from jitviz.views.lowered import picture, structure
from jitviz.views.lowered.sampling import sent

# More cannot fit in a notebook's output, so they are not worth packing to see.
MOST_STORED_HANDLES = 15_000
OVERVIEW_KERNELS = 200
# Of the data. `upgrade` in the front end reads what notebooks have stored in earlier ones.
FORMAT = 2


def rounded(number: float) -> float:
    return float(f"{number:.3g}")


class InfoFeed(Feed):
    """The selection holds handles. The cursor is the table whose structure the view has."""

    kind = "lowered"

    def __init__(self, info: BackendDebugInfo) -> None:
        self._info = info

    @property
    def table(self) -> HandleTable:
        return table_of(self._info)

    @property
    def running(self) -> bool:
        # Any later cell may measure a module of ours.
        return bool(self.table.module_id)

    def version(self) -> object:
        return self.table.findings.version

    def read(self, cursor: object = None) -> tuple[Data, HandleTable]:
        table = self.table
        data = self._state(table)
        if cursor is not table:
            methods = [structure.whole_method(table, method) for method in table.graphs]
            data["structure"] = self._heading() | {"methods": methods, "omitted": 0}
        return data, table

    def summary(self) -> str:
        return repr(self._info)

    def picture(self) -> str | None:
        return picture.of(self.table)

    def stored(self) -> Data | None:
        return self.read()[0] if len(self.table.places) <= MOST_STORED_HANDLES else None

    def overview(self) -> Data:
        table = self.table
        rows, times = table.findings.rows, table.findings.times

        def error_then_time(kernel: NamedKernel) -> tuple[float, float]:
            errors = (rows[handle].own_error for handle in kernel.handles if handle in rows)
            return max((e for e in errors if e >= 0), default=0), times.get(kernel.name, 0)

        ranked = sorted(table.kernels, key=error_then_time, reverse=True)
        kept = set(ranked[:OVERVIEW_KERNELS])
        methods = [
            structure.some_kernels(table, method, kernels)
            for method in table.graphs
            if (kernels := [k for k in table.kernels_of(method) if k in kept])
        ]
        data = self._state(table)
        data["debugger"] = None
        handles = {handle for kernel in kept for handle in kernel.handles}
        data["rows"] = [row for row in data["rows"] if row[0] in handles]
        names = {kernel.name for kernel in kept}
        data["remarks"] = [remark for remark in data["remarks"] if remark[0] in handles]
        for key in ("times", "eagerTimes"):
            data[key] = [pair for pair in data[key] if pair[0] in names]
        omitted = len(ranked) - len(kept)
        return data | {"structure": self._heading() | {"methods": methods, "omitted": omitted}}

    def check_selection(self, ids: list[int]) -> None:
        if unknown := set(ids) - self.table.places.keys():
            raise UsageError(f"there is no handle {min(unknown)}: to_frame() lists the handles")

    def _heading(self) -> Data:
        return {"name": clean(self.table.type_name), "backend": "", "precision": ""}

    def _state(self, table: HandleTable) -> Data:
        """All that may change. An infinite error arrives as null."""
        findings = table.findings
        return {
            "format": FORMAT,
            "running": findings.running,
            "method": findings.method and clean(findings.method),
            "rows": [
                (row.handle, rounded(error), rounded(row.own_error), row.nonfinite)
                for row in findings.rows.values()
                if not math.isnan(row.own_error)  # a remark says why
                for error in [row.own_error if math.isnan(row.error) else row.error]
            ],
            "remarks": [
                (handle, remark.nearer, *map(rounded, remark[1:3]), remark.random, remark.note)
                for found in findings.accuracy.copy().values()
                for handle, remark in found.remarks.copy().items()
            ],
            "eagerTimes": [(clean(n), rounded(time)) for n, time in findings.eager_times.items()],
            "times": [(clean(name), rounded(time)) for name, time in findings.times.items()],
            "verdicts": [self._verdict(table, method) for method in table.graphs],
            "variant": None,
            "debugger": None,
            "module": None,
        }

    def _verdict(self, table: HandleTable, method: str) -> Data:
        found = table.findings.of(method)
        return {
            "method": clean(method),
            "output": sent(found.output_error),
            "before": [],
            "trials": [(len(keep), rounded(error)) for keep, error in found.trials.copy().items()],
            "fit": None,
            "samples": None,
        }
