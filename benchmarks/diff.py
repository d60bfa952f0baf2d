"""How the time of a diff grows with the size of the graphs."""

from functools import partial

import numpy as np

import jitviz as jv
from benchmarks.measure import best_times, report


def program(x: np.ndarray, turns: int, inserted: tuple[int, ...]) -> np.ndarray:
    for turn in range(turns):
        x = np.tanh(x * 2)
        if turn in inserted:
            x = np.sin(x)
    return x


def main() -> None:
    runs = {}
    for name, turns in (("small", 5_000), ("large", 50_000)):
        before = jv.trace(program, (np.ones(2), turns, ()))
        after = jv.trace(program, (np.ones(2), turns, (5, turns // 3, turns // 2)))
        runs[name] = partial(before.diff, after)
    times = best_times(runs, rounds=2)
    report(
        "diff of 100,000 nodes, over that of 10,000", times["large"] / times["small"], at_most=13
    )
    report("diff of 100,000 nodes", times["large"], unit=" s")


if __name__ == "__main__":
    main()
