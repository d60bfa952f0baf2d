"""`jv.watch`: its cost on a training step, and memory over a long steady loop."""

import gc
import tracemalloc
from collections.abc import Callable

import numpy as np
import torch

import jitviz as jv
from benchmarks import models
from benchmarks.measure import best_times, report
from jitviz.dialects.torch import private

STEPS = 10_000


def training_cost() -> float:
    model, tokens = models.load("DistilBERT").train(), models.sample("DistilBERT")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        model(tokens).last_hidden_state.square().mean().backward()
        optimizer.step()

    def plain() -> None:
        with private.modes_disabled():
            step()

    def watched() -> None:
        step()
        jv.mark_step()

    step()
    with jv.watch() as w:
        times = best_times({"plain": plain, "watched": watched}, rounds=5)
    w.assert_stable(after=1)
    return times["watched"] / times["plain"]


def growth(step: Callable[[], object]) -> float:
    """The bytes that each step adds, after a warm-up."""
    for _ in range(100):
        step()
    gc.collect()
    tracemalloc.start()
    for _ in range(STEPS):
        step()
    gc.collect()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return grown / STEPS


def main() -> None:
    report("A watched DistilBERT training step against a plain one", training_cost(), at_most=1.3)
    net, batch = torch.nn.Linear(4, 2), torch.randn(8, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    weight = jv.lazy.array(np.ones(100))

    def torch_step() -> None:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
        jv.mark_step()

    def lazy_step() -> None:
        weight[...] -= 0.01 * np.tanh(weight)
        jv.mark_step()

    report(f"Memory that a lazy step adds, over {STEPS:,}", growth(lazy_step), at_most=1, unit=" B")
    with jv.watch():
        # A row of the steps table is 33 bytes, and its columns grow ahead of need.
        report(
            "Memory that a watched step adds, with its row",
            growth(torch_step),
            at_most=40,
            unit=" B",
        )


if __name__ == "__main__":
    main()
