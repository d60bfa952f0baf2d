"""A training step with autocast, checkpoints, dropout and a loss on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import jitviz as jv
from tests.compare import assert_same


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 8))


def forward(net, x, reentrant=False):
    with torch.autocast(x.device.type, torch.float16):
        for _ in range(2):
            x = checkpoint(net, x, use_reentrant=reentrant)
    assert x.dtype is torch.float16
    return x.float().cpu()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_trace_its_values_and_its_replay_have_the_programs_bits(net, reentrant, tmp_path):
    def step(x):
        x = x.detach().requires_grad_()
        net.zero_grad()
        functional.dropout(forward(net, x, reentrant)).square().sum().backward()
        return x.grad, net[0].weight.grad.clone(), torch.rand(2)

    def seeded(run, *args):
        torch.manual_seed(1)
        return run(*args)

    x = torch.randn(4, 8)
    expected, doubled = seeded(step, x), seeded(step, x * 2)
    trace = seeded(jv.trace, step, x)
    gradient = trace.graph.outputs[0].node
    assert_same(trace.result, expected)
    assert_same(trace.value(gradient), expected[0])
    assert_same(seeded(trace, x * 2), doubled)

    trace.save(tmp_path / "t.jvt")
    moved = jv.load(tmp_path / "t.jvt", device="cpu").value(gradient)
    torch.testing.assert_close(moved, expected[0].cpu(), rtol=2e-2, atol=2e-3)


def test_a_watch_stops_before_the_update_and_blames_the_op_on_the_cpu(net):
    optimiser = torch.optim.AdamW(net.parameters())
    with pytest.raises(jv.NonFiniteError, match="sqrt") as raised, jv.watch(nonfinite="raise"):
        for factor in (1, 1, 0, 1):
            before = [weight.detach().clone() for weight in net.parameters()]
            optimiser.zero_grad()
            ((forward(net, torch.randn(4, 8)).abs() + 1) * factor).sqrt().sum().backward()
            optimiser.step()
    assert raised.value.step == 2
    assert_same([weight.detach() for weight in net.parameters()], before)
    assert torch.autograd.is_multithreading_enabled()
