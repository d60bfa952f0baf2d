"""A small remote call against a bare Dask task, and a map on two workers against one."""

import operator
import statistics
import time

import numpy as np

import jitviz as jv
from benchmarks import models
from benchmarks.measure import best_times, report

CALLS = 300
SAMPLES = 48


def small_calls() -> None:
    x = np.ones(8, np.float32)
    call = jv.rpc.ScriptCall.builtin("numpy.add", [x, x])
    with jv.rpc.connect(workers=1, threads=1) as cluster:
        remote = cluster.deploy(jv.trace(operator.add, (x, x)))
        runs = {
            "bare": lambda: cluster.client.submit(np.add, x, x, pure=False).result(),
            "op": lambda: cluster.submit(call).result(),
            "method": lambda: remote(x, x),
        }
        # Dask batches its messages, so one call sets the pace of the next: each kind runs in a row.
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(CALLS // 20):
            for name, run in runs.items():
                for _ in range(20):
                    start = time.perf_counter()
                    run()
                    times[name].append(time.perf_counter() - start)
    median = {name: statistics.median(seconds) for name, seconds in times.items()}
    report("A bare client.submit, there and back", median["bare"] * 1e3, unit=" ms")
    for name, what in (("op", "A small op"), ("method", "A small deployed method")):
        report(f"{what}, over a bare client.submit", median[name] / median["bare"], at_most=1.3)


def scaling() -> None:
    samples = [models.sample("DistilBERT", seed) for seed in range(SAMPLES)]
    low = jv.lower(jv.trace(models.load("DistilBERT"), samples[0]))
    with jv.rpc.connect(workers=1, threads=1) as one, jv.rpc.connect(workers=2, threads=1) as two:
        on_one, on_two = one.deploy(low), two.deploy(low)
        runs = {
            "one": lambda: on_one.map(samples, progress=False),
            "two": lambda: on_two.map(samples, progress=False),
        }
        best = best_times(runs, rounds=3, clock=time.perf_counter)
    report("Lowered DistilBERT on one worker, per sample", best["one"] / SAMPLES * 1e3, unit=" ms")
    report("Its map on two workers, speed over one", best["one"] / best["two"], at_least=1.6)


def main() -> None:
    small_calls()
    scaling()
