"""What a tiny trace costs beside three million live lists, over what it costs without them."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
import torch

import jitviz as jv
from benchmarks.measure import best_times, report

HEAP: list[list[object]] = []
LOG: list[object] = []


def storing(x: np.ndarray) -> np.ndarray:
    LOG[:] = [x * 2, iter([x + 1])]  # the second stand-in is out of every search's reach
    return x + 1


def block(library: ModuleType) -> object:
    heap = HEAP
    with jv.tracing() as trace:
        result = storing(trace.input(library.ones(4)))
    return heap, result


def main() -> None:
    runs: dict[str, Callable[[], object]] = {}
    for library in (np, torch):
        runs[f"{library.__name__}, jv.trace"] = partial(jv.trace, storing, library.ones(4))
        runs[f"{library.__name__}, jv.tracing"] = partial(block, library)
    # Each run is repeated, since the collection before it leaves the processor's caches cold.
    repeated = {name: partial(_repeat, run) for name, run in runs.items()}
    without = best_times(repeated, rounds=3)
    HEAP.extend([] for _ in range(3_000_000))
    beside = best_times(repeated, rounds=3)
    HEAP.clear()
    for name in runs:
        report(f"{name}: with a large heap over without", beside[name] / without[name], at_most=1.5)


def _repeat(run: Callable[[], object]) -> None:
    for _ in range(50):
        run()
