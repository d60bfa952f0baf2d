import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.views.values import as_numbers, slice_of, statistics


def test_statistics_agree_with_numpy():
    finite = np.random.default_rng(0).normal(3, 2, size=1000)
    found = statistics(np.append(finite, [np.nan, np.inf, -np.inf]))

    assert (found["nan"], found["inf"]) == (1, 2)
    expected = [finite.min(), finite.max(), finite.mean(), finite.std()]
    assert [found[name] for name in ("min", "max", "mean", "std")] == pytest.approx(expected)
    assert found["histogram"] == np.histogram(finite, 40)[0].tolist()


@pytest.mark.parametrize(
    "value",
    [
        np.float32(2),
        np.zeros((0, 3)),
        np.array([True, False]),
        np.array([1 + 2j, 3j]),
        np.array([np.finfo(float).min, np.finfo(float).max]),
        np.full(3, np.nan),
        torch.ones(2, 2, dtype=torch.bfloat16),
        torch.ones(2, requires_grad=True),
        torch.eye(3).to_sparse(),
    ],
    ids=repr,
)
def test_every_element_is_counted(value):
    array = as_numbers(value)
    found = statistics(array)
    assert sum(found["histogram"]) + found["nan"] == array.size
    assert sum(map(len, slice_of(array, [], 0, 0)["table"])) == array.size


def test_one_nan_shows_in_a_large_slice():
    array = np.ones((2, 1000, 1000))
    array[1, 999, 500] = np.nan

    assert not np.isnan(slice_of(array, [0], 0, 0)["heat"]).any()
    found = slice_of(array, [1], 5000, 500)
    assert np.isnan(found["heat"]).sum() == 1
    assert found["table"][-1][0] == "nan"


def test_strings_are_refused():
    with pytest.raises(jv.JitvizError, match="no statistics"):
        as_numbers(np.array(["a"]))
