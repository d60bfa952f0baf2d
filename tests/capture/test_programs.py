import pytest

import jitviz as jv
from tests.cases.programs import PROGRAMS
from tests.compare import assert_same, seed


def build(name):
    seed(0)
    return PROGRAMS[name]()


def inputs_of(program, number):
    seed(number)
    return program.inputs()


@pytest.mark.parametrize("name", PROGRAMS)
def test_tracing_changes_nothing_and_finds_the_scopes(name):
    plain = build(name)
    plain_inputs = inputs_of(plain, 1)
    expected = plain.fn(*plain_inputs[0], **plain_inputs[1])

    program = build(name)
    inputs = inputs_of(program, 1)
    trace = jv.trace(program.fn, *inputs)

    assert_same(trace.result, expected)
    assert_same(inputs, plain_inputs)
    trace.graph.verify()
    frame = trace.to_frame()
    assert set(program.scopes) <= set(frame[frame.kind == "op"].scope)
    assert len(frame) and frame.line.notna().all()


@pytest.mark.parametrize("input_seed", [1, 2, 3, 4])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if build(name).replays])
def test_replay_is_right_or_refuses(name, input_seed):
    program = build(name)
    trace = jv.trace(program.fn, *inputs_of(program, 1))
    plain_inputs, inputs = inputs_of(program, input_seed), inputs_of(program, input_seed)
    expected = program.fn(*plain_inputs[0], **plain_inputs[1])

    try:
        actual = trace(*inputs[0], **inputs[1])
    except jv.ReplayError:
        assert program.may_refuse and input_seed != 1
        assert_same(inputs, inputs_of(program, input_seed))
    else:
        assert_same(actual, expected)
        assert_same(inputs, plain_inputs)
