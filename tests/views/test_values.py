import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.views.base.values import as_numbers, slice_of, statistics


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


@pytest.mark.parametrize("axes", [[0, 1], [3, 1], [2, 0], [2, 3]])
def test_any_two_axes_make_a_slice(axes):
    array, index = np.arange(120).reshape(2, 3, 5, 4), [1, 2, 3, 1]
    found = slice_of(array, index, 0, 0, axes)
    assert (found["rows"], found["columns"]) == tuple(array.shape[axis] for axis in axes)
    assert np.shape(found["table"]) == (found["rows"], found["columns"])
    for row, texts in enumerate(found["table"]):
        for column, text in enumerate(texts):
            index[axes[0]], index[axes[1]] = row, found["column"] + column
            assert int(text) == array[tuple(index)]


@pytest.mark.parametrize("axes", [[1, 1], [0, 3], [0], [-1, 0]])
def test_bad_axes_are_refused(axes):
    with pytest.raises(jv.JitvizError, match="two of the array's 3 axes"):
        slice_of(np.ones((2, 2, 2)), [], 0, 0, axes)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex128])
def test_cells_that_differ_read_differently(dtype):
    array = (1000 + np.arange(4) * 1024 * np.finfo(dtype).eps).astype(dtype)
    assert len(set(slice_of(array, [], 0, 0)["table"][0])) == len(set(array)) == 4
    assert slice_of(np.float32([0.1, 1 / 3]), [], 0, 0)["table"] == [["0.1", "0.3333"]]


def test_strings_are_refused():
    with pytest.raises(jv.JitvizError, match="no statistics"):
        as_numbers(np.array(["a"]))
