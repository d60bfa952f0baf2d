"""Whole kernels, and every op that may wait, lazily and eagerly."""

import numpy as np
import pytest

import jitviz as jv
from jitviz.dialects.numpy.ops import function_named
from jitviz.trie.lazy import rules
from tests.cases.numerical import NUMERICAL
from tests.compare import assert_same
from tests.trie.test_lazy import data, real

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("kernel", NUMERICAL, ids=lambda kernel: kernel.__name__)
def test_kernels(kernel):
    for seed in range(2):
        np.random.seed(seed)
        eager = NUMERICAL[kernel]()
        lazy = [jv.lazy.array(array) for array in eager]
        np.random.seed(seed)
        result = kernel(*lazy)
        jv.mark_step()
        np.random.seed(seed)
        assert_same(real([result, lazy]), real([kernel(*eager), eager]))


CALLS = [
    *(lambda f, m, v, i, z: f(m), lambda f, m, v, i, z: f(z), lambda f, m, v, i, z: f([v, v])),
    *(lambda f, m, v, i, z: f(m, v), lambda f, m, v, i, z: f(v, i), lambda f, m, v, i, z: f(m, z)),
    *(
        lambda f, m, v, i, z: f(m, 1),
        lambda f, m, v, i, z: f(m, 0, 1),
        lambda f, m, v, i, z: f(i, i),
    ),
    *(lambda f, m, v, i, z: f(m, m.T), lambda f, m, v, i, z: f(m, m, out=m)),
    *(lambda f, m, v, i, z: f(m, axis=z), lambda f, m, v, i, z: f(v > 0, m, 0.5)),
    *(lambda f, m, v, i, z: f(m, (2, 8)), lambda f, m, v, i, z: f(v, (2, 4))),
    *(lambda f, m, v, i, z: f(m, "f2"), lambda f, m, v, i, z: f("ii->i", m)),
    *(lambda f, m, v, i, z: f(m, i, v), lambda f, m, v, i, z: f(v, i, 0)),
]
UFUNCS = ["add", "matmul", "modf", "maximum.reduce", "add.accumulate", "multiply.outer"]


def types_of(result):
    if isinstance(result, tuple | list):
        return [types_of(item) for item in result]
    return getattr(result, "shape", None), getattr(result, "dtype", None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", [*rules._RULES, *(f"numpy.{name}" for name in UFUNCS)])
def test_ops_that_wait(op):
    compared = 0
    for call in CALLS * 2:
        eager = [data(4, 4), data(4).astype("f4"), np.array([2, 0, 1, 3]), np.array(1)]
        lazy = [jv.lazy.array(array) for array in eager]
        try:
            expected = call(function_named(op), *eager)
        except Exception:
            continue
        actual = call(function_named(op), *lazy)
        assert types_of(actual) == types_of(expected)
        jv.mark_step()
        assert_same(real([actual, lazy]), real([expected, eager]))
        compared += 1
    assert compared
