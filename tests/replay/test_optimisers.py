"""A training step replays as later steps."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

import jitviz as jv
from jitviz.dialects.torch.capture import step_numbers
from tests.compare import assert_same
from tests.releases import RELEASE

OPTIMISERS = [
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.Adagrad, optim.NAdam, optim.RMSprop),
    partial(optim.Adam, lr=np.float64(0.1), amsgrad=True, weight_decay=0.1, maximize=True),
    partial(optim.SGD, lr=0.1, momentum=0.9),
]


def trainer(make, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimiser = make(net.parameters(), **options)

    def step(x):
        optimiser.zero_grad()
        loss = net(x).square().mean()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return net, optimiser, step


def refuses_by_release(trace, *args):
    """Before 2.9, no number that Python worked out from the step count can be followed."""
    reads_count = "torch.step_count" in trace.to_frame().op.tolist()
    if reads_count:
        assert RELEASE < (2, 9)
        with pytest.raises(jv.ReplayError, match=r"needs a trace made on PyTorch 2\.9 or later"):
            trace(*args)
    return reads_count


def batches(count):
    return torch.randn(
        count, 5, 3, generator=torch.Generator(torch.get_default_device()).manual_seed(1)
    )


@pytest.mark.parametrize("options", [{}, {"foreach": True}])
@pytest.mark.parametrize("make", OPTIMISERS)
def test_replayed_steps_train_as_eager_ones_do(make, options):
    net, optimiser, step = trainer(make, **options)
    twin, twins_optimiser, twins_step = trainer(make, **options)
    first, second, *rest = batches(6)
    step(first)
    trace = jv.trace(step, second, stats=True)
    trace.graph.verify()
    if refuses_by_release(trace, first):
        return
    expected = [twins_step(x) for x in (first, second, *rest)]
    assert_same([trace.result, *map(trace, rest)], expected[1:])
    assert_same(net.state_dict(), twin.state_dict())
    assert_same(optimiser.state_dict(), twins_optimiser.state_dict())


@pytest.mark.parametrize(
    "make",
    [optim.Adam, partial(optim.Adam, fused=True), partial(optim.SGD, lr=0.1, momentum=0.9)],
)
def test_a_saved_step_goes_on_training(make, tmp_path):
    _, optimiser, step = trainer(make)
    first, second, *rest = batches(5)
    step(first)
    trace = jv.trace(step, second)
    trace.save(tmp_path / "step.jvt")
    loaded = jv.load(tmp_path / "step.jvt")
    for node in trace.graph:
        trace.value(node.id)
    if refuses_by_release(loaded, first):
        return
    assert_same([loaded(x) for x in rest], [step(x) for x in rest])
    optimiser.param_groups[0]["lr"] = 0.5
    with pytest.raises(jv.ReplayError, match="lr"):
        trace(first)


def test_a_release_that_cannot_follow_the_step_count_says_so(monkeypatch):
    monkeypatch.setattr(step_numbers, "_may_stand_for_floats", lambda: False)
    (_, _, step), x = trainer(optim.Adam), batches(1)[0]
    step(x)
    with pytest.raises(jv.ReplayError, match=r"this optimiser needs .* PyTorch 2\.9 or later"):
        jv.trace(step, x)(x)


def test_a_block_replays_a_step_of_adam():
    (net, optimiser, step), x = trainer(optim.Adam), batches(1)[0]
    twin, _, twins_step = trainer(optim.Adam)
    step(x)
    with jv.tracing() as trace:
        optimiser.zero_grad()
        net(x).square().mean().backward()
        optimiser.step()
    if refuses_by_release(trace):
        return
    trace()
    for _ in range(3):
        twins_step(x)
    assert_same(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("options", [{}, {"foreach": True}])
@pytest.mark.parametrize(
    "make", [optim.RAdam, optim.ASGD, lambda p, **_: optim.Adam(p, lr=torch.tensor(0.1))]
)
def test_a_step_that_python_branches_on_is_right_or_refuses(make, options):
    net, _, step = trainer(make, **options)
    twin, _, twins_step = trainer(make, **options)
    first, *rest = batches(9)
    for call in (step, twins_step, twins_step):
        call(first)
    trace = jv.trace(step, first)
    for x in rest:
        before = copy.deepcopy(net.state_dict())
        try:
            trace(x)
        except jv.ReplayError:
            assert_same(net.state_dict(), before)
            trace = jv.trace(step, x)
        twins_step(x)
        assert_same(net.state_dict(), twin.state_dict())
