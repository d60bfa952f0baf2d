"""Random programs, run lazily and eagerly over many steps, with a trie that keeps evicting."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jitviz as jv

REGISTERS = 4


def add_in_place(a, b, number):
    a += b
    return a


def assign(a, b, number):
    a[..., 1:] = b[..., :-1] * number
    return b


def assign_where(a, b, number):
    a[b > 0] = number
    return a


def write_what_was_read(a, b, number):
    before = a + b
    np.asarray(a)[..., 0] = number
    return before


def change_a_plain_operand(a, b, number):
    plain = np.full(a.shape, number)
    result = a * plain
    plain += 1
    return result


OPS = [
    *(add_in_place, assign, assign_where, write_what_was_read, change_a_plain_operand),
    lambda a, b, number: a + b,
    lambda a, b, number: b - a,
    lambda a, b, number: np.tanh(a * number + b) * b,
    lambda a, b, number: number - a,
    lambda a, b, number: a**number,
    lambda a, b, number: a.T,
    lambda a, b, number: a[::-1],
    lambda a, b, number: a.reshape(-1).reshape(a.shape),
    lambda a, b, number: a.astype(np.float32, copy=False),
    lambda a, b, number: (a > b) * number,
    lambda a, b, number: a @ b,
    lambda a, b, number: a - b.mean(axis=0),
    lambda a, b, number: a * b.max(),
    lambda a, b, number: a + a[a > b].size,
    lambda a, b, number: a if b.sum() > 0 else -a,
    lambda a, b, number: np.maximum(a, b, out=b),
    lambda a, b, number: np.concatenate(np.split(a, 2)[::-1]),
    lambda a, b, number: np.where(a > 0, b, number),
]

register = st.integers(0, REGISTERS - 1)
instruction = st.tuples(st.sampled_from(OPS), register, register, register)
programs = st.lists(st.lists(instruction, min_size=1, max_size=6), min_size=1, max_size=3)
number = st.sampled_from([0.5, 2.0, -0.0, 2, 1, 1.0, True, np.float32(3)])
schedule = st.lists(st.tuples(st.integers(0, 2), number), min_size=4, max_size=14)


def run(program, registers, number):
    for op, first, second, target in program:
        try:
            registers[target] = op(registers[first], registers[second], number)
        except TypeError:  # a cast that NumPy refuses
            registers[target] = registers[first] * 0.25


@pytest.mark.filterwarnings("ignore:jitviz")
@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(programs, schedule, st.sampled_from([2, 64]), st.sampled_from([5, 20, 1000]))
def test_lazy_equals_eager(cache, programs, schedule, size, limit):
    cache.limit = limit
    eager = list(map(np.array, np.random.default_rng(0).normal(size=(REGISTERS, size, size))))
    lazy = list(map(jv.lazy.array, eager))
    with np.errstate(all="ignore"):
        for choice, number in schedule:
            program = programs[choice % len(programs)]
            run(program, eager, number)
            run(program, lazy, number)
            jv.mark_step()
            assert len(cache) <= limit
            for actual, expected in zip(lazy, eager, strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
