"""What the view of a watch with `nonfinite="raise"` shows besides its trie."""

import math
from bisect import bisect_left, bisect_right

from jitviz.errors import NonFiniteError
from jitviz.trie.watch.training import TrainingLog
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data
from jitviz.views.trace.feed import TraceFeed


def error_feed(error: NonFiniteError) -> TraceFeed:
    return TraceFeed(error.trace)


def training_data(training: TrainingLog) -> Data:
    failure, newest = training.failure, training.newest
    grown = training.grown if failure else training.norms.growth()
    return {
        "failure": failure and {"step": training.stopped_in, "text": clean(str(failure))},
        "newest": newest and newest.step,
        "grown": [
            {"layer": clean(layer), "factor": factor, "norms": [float(f"{n:.3g}") for n in norms]}
            for layer, factor, norms in grown
        ],
    }


def add_norms(bars: list[Data], training: TrainingLog) -> None:
    """Give each bar its steps' largest gradient norm, as text if that is not finite."""
    rows = training.norms.rows()
    steps = [row.step for row in rows]
    for bar in bars:
        own = rows[bisect_left(steps, bar["first"]) : bisect_right(steps, bar["last"])]
        if totals := [row.total for row in own]:
            largest = "NaN" if any(map(math.isnan, totals)) else max(totals)
            bar["norm"] = "inf" if largest == math.inf else largest
