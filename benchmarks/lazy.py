"""Lazy NumPy: the cost of a hit beside `torch._lazy`'s, and of a steady step beside eager."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._lazy.config
import torch._lazy.ts_backend

import jitviz as jv
from benchmarks.measure import report

ROUNDS = 50


def mixed_ops(x: Any, y: Any, tanh: Callable[[Any], Any]) -> Any:
    """Six ops a round: two unary, two binary and two with a scalar."""
    for _ in range(ROUNDS):
        x = -(tanh(x * y) * 0.5 + y) + 1.5
    return x


def recording_costs() -> tuple[float, float]:
    """The least seconds for one op in each. Running the step is outside the clock."""
    torch._lazy.ts_backend.init()
    torch._lazy.config.set_reuse_ir(True)
    data = np.ones(8, np.float32)
    peers = {
        "ours": (jv.lazy.array, np.tanh, jv.mark_step),
        "torch": (lambda x: torch.tensor(x).to("lazy"), torch.tanh, torch._lazy.mark_step),
    }
    best = dict.fromkeys(peers, float("inf"))
    for _ in range(100):
        for name, (make, tanh, mark_step) in peers.items():
            x, y = make(data), make(data)
            start = time.thread_time()
            result = mixed_ops(x, y, tanh)
            best[name] = min(best[name], (time.thread_time() - start) / (6 * ROUNDS))
            mark_step()
            del result
    return best["ours"], best["torch"]


def elementwise(x: Any, y: Any) -> Any:
    return (np.tanh(x * y + 0.5) - x * 0.1) / (1.0 + np.exp(-y))


def cheapest(x: Any, y: Any) -> Any:
    return (x + y) * 0.5 - x


def stencil(x: Any, y: Any) -> Any:
    y[1:-1, 1:-1] = 0.25 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2])
    return np.abs(y - x).max()


def gradient_descent(x: Any, y: Any) -> Any:
    hidden = np.tanh(x @ y)
    y -= 1e-6 * (x.T @ (hidden * (1 - hidden**2)))
    return hidden.mean()


def step_cost(step: Callable[..., Any], side: int) -> float:
    """Lazy over eager, by the medians of steps that take turns."""
    eager = [np.random.default_rng(seed).random((side, side)) for seed in (0, 1)]
    lazy = [jv.lazy.array(array) for array in eager]
    times = []
    for _ in range(20_000_000 // side**2):
        start = time.thread_time()
        result = step(*eager)
        del result
        between = time.thread_time()
        result = step(*lazy)
        jv.mark_step()
        del result
        times.append((between - start, time.thread_time() - between))
    eager_time, lazy_time = np.median(times, axis=0)
    return lazy_time / eager_time


def main() -> None:
    ours, peer = recording_costs()
    report("Recording a lazy op on a hit", ours * 1e6, unit=" µs")
    report("  against torch._lazy with reuse on", ours / peer, at_most=1)
    for side in (317, 1000):
        for step in (elementwise, cheapest, stencil, gradient_descent):
            what = f"Steady lazy step against eager: {step.__name__}, {side * side:,} elements"
            report(what, step_cost(step, side), at_most=1.1)


if __name__ == "__main__":
    main()
