"""What comparing two runs costs: against their eager calls, as they grow, and in memory."""

import copy
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import jitviz as jv
from benchmarks import models
from benchmarks.measure import best_times, report
from tests.cases.ports import gpt2_port, weights_of


def chain(x: np.ndarray, turns: int) -> np.ndarray:
    for turn in range(turns):
        x = np.sin(x + turn) * 0.9
    return x


def rewritten_chain(x: np.ndarray, turns: int) -> np.ndarray:
    for turn in range(turns):
        x = 0.9 * np.cos(x + (turn - np.pi / 2))
    return x[None]


def gpt2() -> None:
    model, ids = models.load("GPT-2"), models.sample("GPT-2")
    twin, port, tokens = copy.deepcopy(model), gpt2_port(weights_of(model)), ids[0].numpy()
    with torch.no_grad():
        trace = jv.trace(model, ids)
        for what, other, sample in (("its copy", twin, ids), ("a NumPy port", port, tokens)):
            runs = {
                "eager": lambda other=other, sample=sample: (model(ids), other(sample)),
                "compare": partial(trace.compare, jv.trace(other, sample)),
            }
            times = best_times(runs, rounds=3)
            ratio = times["compare"] / times["eager"]
            report(f"compare GPT-2 with {what}, over the two eager calls", ratio, at_most=3)


def growth() -> None:
    x = np.random.default_rng(0).normal(size=8)
    for what, other in (("itself", chain), ("a rewrite", rewritten_chain)):
        small, large = (
            partial(jv.trace(chain, (x, turns)).compare, jv.trace(other, (x, turns)))
            for turns in (1_000, 10_000)
        )
        # Ten small ones take as long as the large one, and meet as much noise and collection.
        runs = {"ten small": lambda small=small: [small() for _ in range(10)], "large": large}
        times = best_times(runs, rounds=1)
        ratio = 10 * times["large"] / times["ten small"]
        report(f"compare 30,000 nodes with {what}, over 3,000", ratio, at_most=13)
        report(f"compare 30,000 nodes with {what}", times["large"], unit=" s")


def peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def memory() -> None:
    x = np.random.default_rng(0).normal(size=(1000, 1000))
    trace = jv.trace(chain, (x, 20))
    for what, function in (("itself", chain), ("a rewrite", rewritten_chain)):
        other = jv.trace(function, (x, 20))
        replays = sum(peak_bytes(partial(side, x, 20)) for side in (trace, other))
        ratio = peak_bytes(partial(trace.compare, other)) / replays
        report(f"peak memory of compare with {what}, over two replays", ratio, at_most=2)


def main() -> None:
    torch.set_num_threads(1)
    gpt2()
    growth()
    memory()


if __name__ == "__main__":
    main()
