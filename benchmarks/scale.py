"""How time grows from 10,000 nodes to 100,000, and the memory of traces and replays."""

import gc
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

import jitviz as jv
from benchmarks import models
from benchmarks.measure import best_times, report


def layer(x: np.ndarray) -> np.ndarray:
    for _ in range(5):
        x = np.tanh(x + 1)
    return x


def chain(x: np.ndarray, nodes: int) -> np.ndarray:
    for _ in range(nodes // 10):
        x = layer(x)
    return x


def jobs(nodes: int, folder: Path) -> dict[str, Callable[[], object]]:
    x, path = np.ones(4), folder / f"{nodes}.jvt"
    trace, longer = jv.trace(chain, (x, nodes)), jv.trace(chain, (x, nodes + 10))
    trace.save(path)
    return {
        "trace": partial(jv.trace, chain, (x, nodes)),
        "frame": trace.to_frame,
        "replay": partial(trace, x, nodes),
        "diff": partial(trace.diff, longer),
        "save": partial(trace.save, path),
        "load": partial(jv.load, path),
    }


def growth() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = jobs(10_000, Path(folder)), jobs(100_000, Path(folder))
        for name in small:
            times = best_times({"small": small[name], "large": large[name]}, rounds=3)
            report(
                f"100,000 nodes over 10,000: {name}", times["large"] / times["small"], at_most=13
            )


def bytes_for_each_node(what: str, record: Callable[[], jv.Trace]) -> None:
    record().close()
    gc.collect()
    tracemalloc.start()
    trace = record()
    trace.result = None
    gc.collect()
    nodes, grown = len(trace.graph), tracemalloc.get_traced_memory()[0]
    trace.close()
    gc.collect()
    # What stays is in Python's own caches, such as the names that PyTorch has looked up.
    held = grown - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    report(f"{what}: memory held for each unread node", held / nodes, at_most=300, unit=" B")
    report("  with what Python's caches gained meanwhile", grown / nodes, unit=" B")


def peak_bytes(run: Callable[[], object]) -> int:
    """The most tensor memory that was live at once, from the profiler's allocation events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.nbytes()]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def main() -> None:
    growth()
    bytes_for_each_node("NumPy chain", partial(jv.trace, chain, (np.ones(4), 100_000)))
    with torch.no_grad():
        for name in models.MODELS:
            model, x = models.load(name), models.sample(name)
            bytes_for_each_node(name, partial(jv.trace, model, x))
            replay, eager = partial(jv.trace(model, x), x), partial(model, x)
            ratio = peak_bytes(replay) / peak_bytes(eager)
            report(f"{name}: peak memory of a replay over eager", ratio, at_most=1.1)
