"""Faults that show only at a few sizes, far from the sample and from those that lowering tries."""

import math

import pytest
import torch
from torch.nn import functional

import jitviz as jv
from tests.lowering.dynamic.models import AXES
from tests.lowering.dynamic.test_conditions import lowered, taken
from tests.lowering.models import randn

pytestmark = pytest.mark.slow


def numbers(x):
    n = x.shape[1]
    return x * ((n - 7) // 2), x * round(n / 2), x * n**-0.5, x[:, : math.floor(n * 0.7)]


def moves(x):
    n, shifted, rows = x.shape[1], torch.zeros_like(x), x[:, None]
    shifted[:, 1:] = x[:, :-1]
    return (
        *(shifted, x.roll(n // 2, 1), x.roll(-7), x.diagonal(1), *x.chunk(2, 1)),
        *(functional.interpolate(rows, size=46), functional.interpolate(rows, scale_factor=1.3)),
        *(functional.max_pool1d(rows, 2), x.take_along_dim(x.argmax(1, keepdim=True), 1)),
        functional.pad(rows, (1, 1), "reflect"),
    )


@pytest.mark.parametrize("function", [numbers, moves])
def test_the_translation_holds_at_every_size(function, capfd):
    low = lowered(function, 1, 10, backend="onnxruntime")
    for length in (*range(2, 30), 90, 170):
        x = randn(3, length)
        torch.testing.assert_close(low(x), function(x))
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("precision", ["fp16", "int8-dynamic"])
def test_a_computed_size_is_exact_in_any_precision(precision):
    trace = jv.trace(lambda x: x[:, : math.floor(x.shape[1] * 0.7)] * 2, randn(1, 10))
    low = jv.lower(trace, dynamic={"x": AXES}, precision=precision)
    lengths = (90, 170, 4099)
    assert [low(randn(1, n)).shape[1] for n in lengths] == [int(n * 0.7) for n in lengths]


def by_type(x):
    return x * 2 if isinstance(x.shape[1], int) and x.shape[1] > 20 else x + 1


def by_text(x):
    return x * {"30": 5}.get(f"{x.shape[1]}", 2)


def only_shown(x):
    print(f"got {x.shape}")
    return x * 2


@pytest.mark.parametrize(
    ("function", "lengths"), [(by_type, [4, 9]), (by_text, [4]), (only_shown, [4, 9, 30])]
)
def test_a_size_passes_for_an_int(function, lengths):
    found = taken(lowered(function, 2, 4), function, [(2, 4), (2, 9), (2, 30)])
    assert found == [(2, length) for length in lengths]
