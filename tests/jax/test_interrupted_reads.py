"""A signal that arrives while the traced code reads an array's buffer."""

import _thread
import signal
import sys
from functools import partial
from operator import call

import numpy as np
import pytest

import jitviz as jv
from tests.jax.support import numbers

# From 3.12 the hook is an ordinary method, and no C callback.
READS = [memoryview, np.asarray, np.frombuffer][: 3 if sys.version_info < (3, 12) else 1]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), TimeoutError("too long")])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("is_profiled", [False, True])
def test_the_handlers_exception_reaches_the_program(read, error, is_profiled):
    def handle(*_):
        raise error

    def function(x):
        if is_profiled:
            np.zeros(2)  # a stand-in for an array switches NumPy's profile hook on
        # Both are called from C, so the hook is the first Python code to meet the signal.
        list(map(call, [_thread.interrupt_main, partial(read, x)]))
        pytest.fail("the program went on")

    x = numbers(4)
    before = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.raises(type(error)) as raised:
            jv.trace(function, x)
    finally:
        signal.signal(signal.SIGINT, before)
    assert raised.value is error
    assert np.array_equal(np.frombuffer(x, x.dtype), x)


def test_a_profiler_goes_on_after_a_read():
    called = []

    def afterwards():
        pass

    def function(x):
        before = sys.getprofile()
        sys.setprofile(lambda frame, *_: called.append(frame.f_code))
        try:
            memoryview(x)
            afterwards()
        finally:
            sys.setprofile(before)

    jv.trace(function, numbers(4))
    assert afterwards.__code__ in called
