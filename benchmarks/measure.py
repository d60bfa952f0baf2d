"""Timing and reporting that all benchmarks share."""

import gc
import time
from collections.abc import Callable


def best_times(
    runs: dict[str, Callable[[], object]],
    rounds: int = 7,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """The least seconds that each run took. Runs take turns, so that noise hits all alike."""
    best = dict.fromkeys(runs, float("inf"))
    for run in runs.values():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            gc.collect()
            start = clock()
            kept = run()
            best[name] = min(best[name], clock() - start)
            del kept
    return best


def report(
    what: str,
    measured: float,
    *,
    at_most: float | None = None,
    at_least: float | None = None,
    unit: str = "×",
) -> None:
    """Print one figure, and whether it meets its target."""
    verdict = ""
    if at_most is not None:
        verdict = f"{'met' if measured <= at_most else 'MISSED'}: at most {at_most:g}{unit}"
    if at_least is not None:
        verdict = f"{'met' if measured >= at_least else 'MISSED'}: at least {at_least:g}{unit}"
    print(f"{what:<72}{measured:9.2f}{unit:<5}{verdict}", flush=True)
