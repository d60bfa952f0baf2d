"""Long sums and float64 keep their digits, in a lowered call and in its ONNX file."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import jitviz as jv


@pytest.fixture
def assert_exact(tmp_path):
    """Traced on `plain`, the function gives on `hard` what it gives eagerly in float64."""

    def check(function, plain, hard, **tolerances):
        low = jv.lower(jv.trace(function, plain), threads=1)
        low.to_onnx(tmp_path / "model.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        expected = function(hard.double() if torch.is_tensor(hard) else hard.astype(np.float64))
        for results in (low(hard), session.run(None, {"x": np.asarray(hard)})):
            for found, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(found, wanted, **tolerances)

    return check


def bright(*shape):
    return (200.7 + np.random.default_rng(0).random(shape)).astype(np.float32)


def test_long_sums_in_numpy(assert_exact):
    def statistics(x):
        totals = x.sum(), x.mean(), x.mean(0), np.cumsum(x)[-1], x[x > 0].sum()
        return *totals, x.var(), x.std(0), np.linalg.norm(x)

    x = bright(500_000, 2)
    assert_exact(statistics, x - 201, x, rtol=1e-5)


def test_long_sums_in_pytorch(assert_exact):
    def statistics(x):
        totals = x.sum(), x.mean((2, 3)), x.norm(), x.norm(1), x.flatten().cumsum(0)[-1]
        errors = x.var(), functional.mse_loss(x, x * 0.5), functional.adaptive_avg_pool2d(x, 1)
        scale, shift = x.new_tensor([0.5, -1.5]), x.new_tensor([2, 3])
        norms = functional.group_norm(x, 1), functional.instance_norm(x, None, None, scale, shift)
        return *totals, *errors, *norms

    x = torch.from_numpy(bright(1, 2, 700, 700))
    assert_exact(statistics, x - 201, x, rtol=1e-5, atol=3e-4)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x.var(0), x.mean(0)), bright(500_000, 2)),
        (lambda x: (np.cumsum(x),), np.full(4000, 0.7, np.float16)),
    ],
    ids=["down a column", "in float16"],
)
def test_a_sum_that_drifts_in_numpy_is_not_refused(function, x, assert_exact):
    assert_exact(function, x, x, rtol=1e-3)


def test_only_the_op_without_a_float64_kernel_runs_in_float32(assert_exact):
    def smoothed_gaps(x):
        return (functional.conv1d((x - x[0])[None], torch.ones(1, 1, 2, dtype=x.dtype)),)

    seconds = torch.arange(8.0, dtype=torch.float64)
    assert_exact(smoothed_gaps, seconds, seconds + 1.7e9, rtol=1e-6)


def test_float64_beyond_the_range_of_float32(assert_exact):
    x = torch.tensor([1, -2, 1e60, -1e60, torch.inf], dtype=torch.float64)
    assert_exact(
        lambda x: (x.isinf(), x.isfinite(), functional.leaky_relu(x)), x.sign(), x, rtol=1e-6
    )
