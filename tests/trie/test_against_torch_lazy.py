"""Our tries fork where the real `torch._lazy` trie does."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
import torch._lazy.config
import torch._lazy.ir_cache
import torch._lazy.ts_backend

import jitviz as jv

# Each step's rows and activation, and the forks that the loop makes.
LOOPS = {
    "steady": ([(8, "relu")] * 5, 0),
    "short last batch": ([(8, "relu")] * 4 + [(3, "relu")], 1),
    "alternating branch": ([(8, "relu"), (8, "tanh")] * 3, 1),
}
NUMPY = {"relu": lambda x: np.maximum(x, 0), "tanh": np.tanh}


def forks_and_hits(path):
    """The number of forks, and the hits of each node that is an op."""
    text = path.read_text()
    successors = Counter(re.findall(r"^(\d+) -> ", text, re.MULTILINE))
    labels = re.findall(r'label="(.*), (\d+) hits"', text)
    hits = [int(count) for op, count in labels if op != "lazy_tensors::device_data"]
    return sum(count > 1 for count in successors.values()), hits


@pytest.fixture(scope="module")
def lazy_backend():
    torch._lazy.ts_backend.init()
    torch._lazy.config.set_reuse_ir(True)
    yield
    torch._lazy.config.set_reuse_ir(False)


@pytest.mark.parametrize("name", LOOPS)
def test_forks_and_hits_agree(name, lazy_backend, cache, tmp_path):
    steps, forks = LOOPS[name]
    batches = [(torch.ones(rows, 4), torch.ones(4, 3), activation) for rows, activation in steps]
    torch._lazy.ir_cache.reset()
    for x, w, activation in batches:
        y = getattr(x.to("lazy") @ w.to("lazy"), activation)().sum()
        torch._lazy.mark_step()
    torch._lazy.ir_cache.dump(str(tmp_path / "real.dot"))
    expected = forks_and_hits(tmp_path / "real.dot")
    assert expected[0] == forks

    with jv.watch() as watch:
        for x, w, activation in watch.each(batches):
            getattr(x @ w, activation)().sum()
    for x, w, activation in batches:
        y = NUMPY[activation](jv.lazy.array(x.numpy()) @ jv.lazy.array(w.numpy())).sum()
        jv.mark_step()
    assert float(y) > 0
    for ours in (watch.cache, cache):
        ours.dump_to_dot_file(tmp_path / "ours.dot")
        assert forks_and_hits(tmp_path / "ours.dot") == expected
