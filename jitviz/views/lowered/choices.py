"""The choices that a fit tried, for the plot of error against file size."""

from jitviz.lowering.core.findings import Search
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data


def state_of(search: Search | None, shown: frozenset[int], running: set[int]) -> Data | None:
    """`shown` is what the module on screen keeps, among the handles in `running`."""
    if search is None or not search.sizes:
        return None
    name = getattr(search.metric, "__name__", "")
    return {
        "metric": search.metric and clean(name if name.isidentifier() else "metric"),
        "tolerance": search.tolerance,
        "tried": [
            {
                "kept": len(keep & running),
                "bytes": search.sizes[keep],
                "error": error,
                "isBound": keep in search.unfinished,
                "isFit": keep == search.chosen,
                "isShown": keep & running == shown & running,
            }
            for keep, error in search.trials.copy().items()
        ],
    }
