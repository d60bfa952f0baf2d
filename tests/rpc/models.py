"""Small models, and ways to hold up or watch a cluster."""

import time
from contextlib import contextmanager
from dataclasses import dataclass

import distributed
import numpy as np

PATIENCE = 120


@dataclass
class Scores:
    logits: np.ndarray
    best: np.ndarray


class Tagger:
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.table = rng.normal(size=(10, 4)).astype(np.float32)
        self.w = rng.normal(size=(4, 3)).astype(np.float32)

    def embed(self, ids):
        return self.table[ids]

    def forward(self, ids):
        return np.tanh(self.embed(ids) @ self.w)

    def score(self, batch, *, scale):
        logits = self.forward(batch["ids"]) * scale
        return Scores(logits, logits.argmax(-1))


def ids(number):
    return np.array([number % 10, number // 10 % 10, number // 100 % 10])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


@contextmanager
def busy(client):
    """Occupy every single-threaded worker, so that calls stay pending during the block."""

    def hold(entered, leave):
        entered.set()
        leave.wait(120)

    leave, tasks = distributed.Event(client=client), []
    for worker in client.nthreads():
        entered = distributed.Event(client=client)
        tasks.append(client.submit(hold, entered, leave, workers=[worker], pure=False))
        assert entered.wait(PATIENCE)
    try:
        yield
    finally:
        leave.set()
        client.gather(tasks)
