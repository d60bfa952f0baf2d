"""Random programs with views, writes and branches, held to eager NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitviz as jv
from tests.compare import assert_same, check_against_eager, seed

# Every variable is 3 x 3, so that any statement can follow any other.
STATEMENTS = [
    "{a} = {b} + {c}",
    "{a} = xp.tanh({b} @ {c})",
    "{a} = xp.where({b} > 0, {c}, -{b})",
    "{a} = {b}",
    "{a} = {b}.T",
    "{a} = {b}[:]",
    "{a} = {b}.reshape(9).reshape(3, 3)",
    "{a} = {b}[[2, 0, 1]]",
    "{a} = xp.zeros((3, 3), dtype={b}.dtype)",
    "{a} = xp.stack([{b}[0], {c}[:, 1], {a}.sum(0)])",
    "{a} *= 0.5",
    "{a} += {b} * 1",
    "{a}[{i}] = {b}[:, {j}] * 1",
    "{a}[{i}, {j}] -= {b}.mean()",
    "{a}[:, {i}:] *= 2",
    "{a}[{b} > 0] = 0.25",
    "{a}.reshape(-1)[{i}] = 1",
    "row = {a}[{i}]; row += 1",
    "xp.multiply({b} * 1, {c} * 1, out={a})",
]
BRANCHING = [
    "{a} = {b} + 1 if {c}[{i}, {j}] > 0 else {b}.T",
    "{a} = {b} * float({c}[{i}, {j}] > 0)",
    "{a} = {b} + len({c}[{c} > 0])",
    "{a} = {b} + sum({c}[{i}].tolist())",
]
VARIABLES, INDICES = st.sampled_from("xyz"), st.integers(0, 2)


def programs(templates):
    statement = st.builds(
        str.format,
        st.sampled_from(templates),
        a=VARIABLES,
        b=VARIABLES,
        c=VARIABLES,
        i=INDICES,
        j=INDICES,
    )
    return st.lists(statement, min_size=1, max_size=12)


def define(statements, xp):
    namespace = {"xp": xp}
    body = "\n    ".join(["z = x - y", *statements, "return x, y, z"])
    exec(f"def fn(x, y):\n    {body}", namespace)
    return namespace["fn"], lambda: tuple(xp.asarray(np.random.randn(3, 3)) for _ in "xy")


def check(statements, xp, path, may_refuse):
    fn, inputs = define(statements, xp)
    check_against_eager(fn, inputs, may_refuse=may_refuse).save(path)
    loaded = jv.load(path)
    for number in (1, 2):
        seed(number)
        expected_inputs = inputs()
        seed(number)
        actual_inputs = inputs()
        try:
            actual = loaded(*actual_inputs)
        except jv.ReplayError:
            assert may_refuse and number != 1
        else:
            assert_same(actual, fn(*expected_inputs))
        assert_same(actual_inputs, expected_inputs)


@pytest.mark.slow
@pytest.mark.parametrize("xp", [np, torch])
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(programs(STATEMENTS))
def test_straight_programs_replay(tmp_path_factory, xp, statements):
    check(statements, xp, tmp_path_factory.getbasetemp() / "generated.jvt", may_refuse=False)


@pytest.mark.slow
@pytest.mark.parametrize("xp", [np, torch])
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(programs(STATEMENTS + BRANCHING))
def test_branching_programs_are_right_or_refuse(tmp_path_factory, xp, statements):
    check(statements, xp, tmp_path_factory.getbasetemp() / "generated.jvt", may_refuse=True)


@pytest.mark.slow
@pytest.mark.parametrize("xp", [np, torch])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(programs(STATEMENTS + BRANCHING))
def test_recalled_values_equal_kept_ones(xp, statements):
    fn, inputs = define(statements, xp)
    traces = []
    for keep in ("*", ()):
        seed(0)
        traces.append(jv.trace(fn, inputs(), keep=keep))
    for node in traces[0].graph:
        assert_same(traces[1].value(node.id), traces[0].value(node.id))
