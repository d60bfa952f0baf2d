"""Inspecting leaves what one eager call leaves, and measuring leaves nothing."""

from collections import Counter, deque

import numpy as np
import pytest
import torch

import jitviz as jv
from tests.compiled.programs import randn


def new_data():
    average = torch.zeros(3)

    def run(x):
        average.data = average.data + 1
        return x * average

    return run, randn(3), average.tolist


def gradient_of_an_input():
    def run(x):
        (x.requires_grad_() * 2).sum().backward()

    x = randn(3)
    return run, x, lambda: x.grad.tolist()


def new_shape():
    x = randn(3)
    return lambda x: x.unsqueeze_(0) + 1, x, lambda: x.shape


def running_total():
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(3)

    def state():
        return torch.autograd.grad(total.sum(), weight, retain_graph=True)[0].tolist()

    return lambda x: total.add_(weight + x).sum(), randn(3), state


def long_containers():
    counts, recent, array = Counter(range(300)), deque(range(300)), np.zeros(2)

    def run(x):
        counts[0] += 1
        recent.append(1)
        array[0] += 1
        return x + 1

    return run, randn(3), lambda: (dict(counts), list(recent), array.tolist())


def write_to_an_activation():
    weight = torch.ones(3, requires_grad=True)
    hidden = weight + 1

    def state():
        (gradient,) = torch.autograd.grad(hidden.sum(), weight, retain_graph=True)
        return hidden.tolist(), gradient.tolist()

    return lambda hidden: hidden.mul_(2) + 1, hidden, state


def backward_through_an_activation():
    weight = torch.ones(3, requires_grad=True)
    return lambda hidden: (hidden * 2).sum().backward(), weight.tanh(), lambda: weight.grad.tolist()


@pytest.mark.parametrize(
    "make",
    [
        new_data,
        gradient_of_an_input,
        new_shape,
        running_total,
        long_containers,
        write_to_an_activation,
        backward_through_an_activation,
    ],
)
@pytest.mark.filterwarnings("ignore:torch.compile (has )?built")
def test_a_call_takes_effect_once(make):
    run, x, expected = make()
    run(x)
    run, x, state = make()

    c = jv.inspect_compiled(run, x, backend="eager")
    assert state() == expected()
    assert c.compare(randn(3) if make is new_shape else x).attrs["output_error"] == 0
    assert state() == expected()


@pytest.mark.parametrize("deed", ["backward", "writes"])
def test_a_history_that_is_no_argument_is_refused_and_left_whole(deed):
    weight = torch.zeros(3, requires_grad=True)
    hidden = weight.tanh()[:]

    def run(x):
        return (hidden * x).sum().backward() if deed == "backward" else hidden.mul_(x)

    with pytest.raises(ValueError, match=f"{deed}.*computed before the call"):
        jv.inspect_compiled(run, randn(3), backend="eager")
    hidden.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]
