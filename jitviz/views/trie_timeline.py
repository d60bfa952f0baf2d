"""A watch's steps as a few hundred bars, however many there are."""

from bisect import bisect_left

import numpy as np

from jitviz.trie.watch.report import short_reason
from jitviz.trie.watch.stepper import Stepper
from jitviz.views.feed import Data
from jitviz.views.trie_runs import Folded

MOST_BARS = 240


def timeline(stepper: Stepper, folded: Folded) -> list[Data]:
    """A bar of several steps has their means, and stands for its last new step, or its last."""
    log, count = stepper.log, len(stepper.log)
    if not count:
        return []
    # A power of two, so that bars keep their steps while the loop runs.
    width = 1 << ((count - 1) // MOST_BARS).bit_length()
    starts = np.arange(0, count, width)
    sizes = np.diff(starts, append=count)
    hits, misses, time_ns = (
        (np.add.reduceat(np.asarray(column[:count]), starts) / sizes).tolist()
        for column in (log.hits, log.misses, log.time_ns)
    )
    new = np.flatnonzero(log.new[:count]).tolist()
    recompiles = list(stepper.compiles.recompiles)
    divergences = stepper.divergences
    bars = []
    for bar, first in enumerate(starts.tolist()):
        last = min(first + width, count) - 1
        at = bisect_left(new, last + 1) - 1
        is_new = at >= 0 and new[at] >= first
        step = new[at] if is_new else last
        notes = [
            f"step {event.step}, recompile of {event.function}: {short_reason(event)}"
            for event in recompiles
            if first <= event.step <= last
        ]
        recompiled = bool(notes)
        at = bisect_left(divergences, step, key=lambda divergence: divergence.step)
        if at < len(divergences) and divergences[at].step == step:
            notes.insert(0, str(divergences[at]))
        end = stepper.cache._ends.get(log.ends[step])
        place = end and folded.place_of(end)
        bars.append(
            {"first": first, "last": last, "step": step, "isNew": is_new, "recompiled": recompiled}
            | {"hits": hits[bar], "misses": misses[bar], "time": time_ns[bar] / 1000}
            | {"notes": notes[:5], "end": place and {"run": place[0].id, "hidden": place[1]}}
        )
    return bars
