"""State outside the arguments that no node holds."""

import itertools
import random
import sys
import types

import numpy as np
import pytest
import scipy.stats

import jitviz as jv
from tests.compare import assert_same, check_against_eager


def program(state, line):
    namespace = {"np": np, "state": state}
    exec("def fn(x):\n    " + line.replace("; ", "\n    "), namespace)
    return namespace["fn"]


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (lambda: np.zeros(2), "state[:] += 1; return x * state"),
        (lambda: np.zeros(2), "state[:] = state + x; return state * 2"),
        (lambda: np.zeros(2), "total = state; total += 1; return x * total"),
        (lambda: {"w": np.ones(2)}, "state['w'] = state['w'] * 2; return x * state['w']"),
        (itertools.count, "return x + next(state)"),
        (lambda: (n for n in range(9)), "return x + next(state)"),
        (random.Random, "return x + state.random()"),
        (set, "state.add(len(state)); return x * len(state)"),
        (lambda: type("Counter", (), {"n": 0}), "state.n += 1; return x * state.n"),
    ],
)
def test_state_that_the_call_reads_and_changes_is_refused(make, line):
    trace = jv.trace(program(make(), line), np.ones(2))
    with pytest.raises(jv.ReplayError, match=r"changes state|changed: state"):
        trace(np.ones(2))


@pytest.mark.parametrize(
    "line",
    [
        "state[:] = x; return state + 1",
        "state.fill(0); state[0] += x[0]; return state + 1",
        "np.add(x, 1, out=state); return state + 1",
        "np.copyto(state, x); return state + 1",
        "buffer = state; buffer[...] = x; return buffer + 1",
    ],
)
def test_a_scratch_buffer_is_no_state(line):
    check_against_eager(program(np.zeros(2), line), lambda: (np.random.randn(2),), may_refuse=True)


def test_settings_on_classes_and_modules_are_checked_if_they_are_read(monkeypatch):
    config = types.ModuleType("config")
    vars(config).update(__file__=__file__, SHIFT=1, UNUSED=1)
    monkeypatch.setitem(sys.modules, "config", config)

    class Base:
        scale, instances = 2, 0

    class Model(Base):
        def __call__(self, x):
            return x * self.scale + config.SHIFT

    trace = jv.trace(Model(), np.ones(1))
    Base.instances = config.UNUSED = 7
    assert_same(trace(np.ones(1)), np.array([3.0]))
    for owner, name in ((Base, "scale"), (config, "SHIFT")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, 5)
            with pytest.raises(jv.ReplayError, match=f"{name} was . when traced, and is 5"):
                trace(np.ones(1))


def test_a_librarys_draws_replay_only_from_the_same_seed():
    np.random.seed(0)
    trace = jv.trace(lambda x: x + scipy.stats.norm.rvs(size=2), np.ones(2))
    with pytest.raises(jv.ReplayError, match="a library drew"):
        trace(np.ones(2))
    np.random.seed(0)
    assert_same(trace(np.ones(2)), trace.result)


def test_the_global_generator_may_be_of_another_kind():
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        assert_same(jv.trace(np.sin, np.ones(2))(np.zeros(2)), np.zeros(2))
        trace = jv.trace(lambda x: x + scipy.stats.norm.rvs(size=2), np.ones(2))
        with pytest.raises(jv.ReplayError, match="a library drew"):
            trace(np.ones(2))
    finally:
        np.random.set_bit_generator(original)
