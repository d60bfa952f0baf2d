"""Comparing results with eager's, bit for bit."""

import dataclasses

import numpy as np
import torch

import jitviz as jv


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)


def assert_same(actual, expected):
    assert type(actual).__qualname__ == type(expected).__qualname__
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple | list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item)
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    elif hasattr(expected, "__dict__") and not callable(expected):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == expected


def check_against_eager(fn, make_inputs, *, may_refuse=False):
    """Trace `fn`, replay it on equal and on fresh inputs, and hold each to a plain call."""

    def call(function, number):
        seed(number)
        inputs = make_inputs()
        return function(*inputs), inputs

    def traced(*inputs):
        return jv.trace(fn, inputs).result

    assert_same(call(traced, 1), call(fn, 1))
    trace = jv.last_trace()
    trace.graph.verify()
    assert_same(call(trace, 1), call(fn, 1))
    try:
        replayed = call(trace, 2)
    except jv.ReplayError:
        if not may_refuse:
            raise
    else:
        assert_same(replayed, call(fn, 2))
    return trace
