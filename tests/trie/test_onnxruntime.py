import numpy as np
import pytest

import jitviz as jv
from benchmarks.lazy_onnx import block, weights
from tests.trie import test_lazy, test_lazy_properties


@pytest.fixture(autouse=True)
def on_onnxruntime(cache):
    jv.lazy.set_backend("onnxruntime")
    yield
    jv.lazy.set_backend("numpy")


def runs():
    counters = jv.lazy.counters()
    return np.array([counters.get("BackendRuns", 0), counters.get("BackendFallbacks", 0)])


def assert_close(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_transformer_block_runs_there_whole(cache):
    eager, before = weights(16), runs()
    lazy = [jv.lazy.array(weight) for weight in eager]
    for step in range(3):
        x = test_lazy.data(6, 16, seed=step).astype("f4")
        y = block(jv.lazy.array(x), *lazy, heads=2)
        last = cache.current.ir_node
        jv.mark_step()
        assert_close(np.asarray(y), block(x, *eager, heads=2))
    assert list(runs() - before) == [3, 0]
    (plan,) = last.plans.values()
    assert len(plan.offload._compiled[2].instructions) == 1


def test_floats_may_change_and_weights_be_written():
    def step(w, x, rate):
        w -= rate * (x.T @ np.tanh(x @ w))
        return w[0]

    w, x = test_lazy.data(3, 3).astype("f4"), test_lazy.data(5, 3).astype("f4")
    lazy_w, lazy_x, before = jv.lazy.array(w), jv.lazy.array(x), runs()
    for rate in (0.1, 0.1, 0.2, 0.3):
        row = step(lazy_w, lazy_x, rate)
        jv.mark_step()
        assert_close(np.array(row), step(w, x, rate))
    assert np.shares_memory(np.asarray(row), np.asarray(lazy_w))
    assert list(runs() - before) == [4, 0]


def test_numpy_takes_over_at_an_op_that_is_refused():
    x, before = test_lazy.data(4), runs()
    y = abs(np.tanh(jv.lazy.array(x)) * 1j) + 1
    assert_close(np.asarray(y), abs(np.tanh(x) * 1j) + 1)
    assert list(runs() - before) == [1, 0]


def test_an_error_still_names_its_line():
    y = np.take(jv.lazy.array([1.0]), jv.lazy.array([5])) + 1
    with pytest.raises(IndexError, match=r"np\.take\(jv"):
        np.asarray(y)


@pytest.mark.parametrize("program", test_lazy.PROGRAMS, ids=lambda program: program.__name__)
def test_agrees_with_eager(program):
    if program is test_lazy.copies:  # it compares digits
        program = lambda x, y: test_lazy.copies(x, y)[0]  # noqa: E731
    inputs = [test_lazy.data(4, 4), test_lazy.data(4, 4, seed=1)]
    lazy = program(*map(jv.lazy.array, inputs))
    jv.mark_step()
    assert_close(test_lazy.real(lazy), test_lazy.real(program(*inputs)))


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_agree_with_eager(seed):
    random = np.random.default_rng(seed)
    ops = test_lazy_properties.OPS
    program = [(ops[random.integers(len(ops))], *random.integers(4, size=3)) for _ in range(6)]
    eager = list(map(np.array, random.normal(size=(4, 4, 4))))
    lazy = list(map(jv.lazy.array, eager))
    with np.errstate(all="ignore"):
        for number in (0.5, 2.0, 3.0):
            for registers in (eager, lazy):
                test_lazy_properties.run(program, registers, number)
            jv.mark_step()
            assert_close(test_lazy.real(lazy), eager)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(jv.JitvizError, match='"numpy" or "onnxruntime"'):
        jv.lazy.set_backend("xla")
