"""A module with dynamic axes on a cluster."""

import pytest

import jitviz as jv
from tests.lowering.models import error_of, line_of, randn


def short_mean(x):
    if x.shape[1] > 6:
        raise ValueError("too long")
    return (x * 300).square().sum(1).sqrt() / x.shape[1]


def test_workers_run_and_measure_at_any_allowed_size(cluster):
    t, dynamic = jv.trace(short_mean, randn(1, 3)), {"x": {0: "batch", 1: "length"}}
    half = jv.lower(t, dynamic=dynamic, precision="fp16")
    samples = [randn(1, 1), randn(4, 6), randn(2, 3)]
    fitted = half.fit_precision(samples, cluster=cluster, progress=False)
    remote = cluster.deploy(fitted)
    assert error_of(remote.map(samples, progress=False), list(map(short_mean, samples))) < 1e-2
    with pytest.raises(jv.ReplayError, match=f"(?s)length <= 6.*line {line_of(short_mean, 'if')}"):
        remote(randn(1, 7))
    remote.close()
