"""The interpreter's hooks, and runs that pause."""

import weakref

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.runtime.interpreter import Hooks, Interpreter


def start(trace, *arrays, hooks=()):
    inputs = [node.outputs[0] for node in trace.graph.inputs]
    return Interpreter(trace.graph).start(dict(zip(inputs, arrays, strict=True)), *hooks)


def output_of(trace, op):
    return next(node.outputs[0] for node in trace.graph if op in node.op)


def test_earlier_hooks_enclose_later_ones():
    x, events = np.ones(2), []

    def hooks(name):
        def around(step, arrays, evaluate):
            events.append(f"{name} around")
            evaluate(step, arrays)

        return Hooks(
            before=lambda node, arrays: events.append(f"{name} before {len(arrays)}"),
            around=around,
            substitute=lambda value, array: events.append(f"{name} substitute") or array,
            after=lambda node, arrays: events.append(f"{name} after {len(arrays)}"),
        )

    start(jv.trace(np.exp, x), x, hooks=[hooks("a"), hooks("b")]).finish()
    assert events == [
        *("a before 1", "a around", "b before 1", "b around"),
        *("b substitute", "b after 2", "a substitute", "a after 2"),
    ]


def test_two_libraries_go_in_step_and_leave_the_callers_settings_alone():
    x = np.linspace(-1, 1, 5)
    ours = start(jv.trace(lambda x: np.tanh(np.exp(x)) * 2, x), x)
    tensor = torch.tensor(x)
    theirs = start(jv.trace(lambda x: x.exp().tanh() * 2, tensor), tensor.requires_grad_())
    settings, seen = np.geterr(), 0
    for first, second in zip(ours, theirs, strict=True):
        assert torch.is_grad_enabled() and np.geterr() == settings
        made = theirs.arrays[second.outputs[0]]
        assert not made.requires_grad
        np.testing.assert_allclose(ours.arrays[first.outputs[0]], made.numpy())
        seen += 1
    assert seen == 3


def test_a_paused_run_holds_only_what_is_still_read():
    def chain(x):
        for _ in range(6):
            x = np.sin(x)
        return x

    x, made = np.ones(3), []
    run = start(jv.trace(chain, x), x)
    for node in run:
        made.append(weakref.ref(run.arrays[node.outputs[0]]))
        assert sum(array() is not None for array in made) <= 2
    assert len(made) == 6


def test_a_substitute_takes_the_strides_that_later_views_need():
    x = torch.arange(6.0).reshape(2, 3)
    trace = jv.trace(lambda x: x.t().exp().t().view(6), x)
    target, patch = output_of(trace, "exp"), torch.arange(6.0).reshape(3, 2)
    hooks = Hooks(substitute=lambda value, array: patch if value is target else array)
    found = start(trace, x, hooks=[hooks]).finish()[trace.graph.result]
    assert torch.equal(found, patch.t().reshape(6))


@pytest.mark.parametrize("library", [np, torch])
def test_a_substitute_for_written_memory_shows_through_its_views(library):
    def program(x):
        y = x * 2
        head = y[:2]
        y += 1
        return head * 1

    x = library.ones(3)
    trace = jv.trace(program, x)
    run = start(trace, x)
    write = next(node for node in trace.graph if node.writes)
    run.run_through(write.id)
    run.substitute(write.outputs[0], library.zeros(3))
    assert run.finish()[trace.graph.result].tolist() == [0, 0]
    assert x.tolist() == [1, 1, 1]
