import numpy as np
import pytest

import jitviz as jv
from jitviz.analysis.masks import masked_nodes
from jitviz.traces.trace import data_of

SCORES = np.random.default_rng(0).normal(size=(4, 4))
SEEN = np.tril(np.ones((4, 4)))


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: np.exp(x + (1 - SEEN) * -1e9), "constant add"),
        (lambda x: np.where(x > 0, x, -1e4) / 0.5, "where divide"),
        (lambda x: x + (x < 0) * np.finfo(float).min, "multiply add"),
        (lambda x: -np.exp(x * 20), ""),
        (lambda x: (np.abs(x) / np.abs(x).max() - 1) * 1e6, ""),
        (lambda x: x * -1e9, ""),
    ],
)
def test_only_masks_are_taken_for_masks(function, ops):
    trace = jv.trace(function, SCORES, stats=True)
    found = trace.to_frame().op[masked_nodes(trace.graph, data_of(trace).stats)]
    assert [op.removeprefix("numpy.") for op in found] == ops.split()
