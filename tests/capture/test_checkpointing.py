"""Checkpointing repeats forward ops in the backward pass. They keep their layers' scopes."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jitviz as jv


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.attention, self.norm = nn.MultiheadAttention(4, 2), nn.LayerNorm(4)

    def forward(self, x):
        x = self.mlp(x)
        return self.norm(x + self.attention(x, x, x)[0]).sin()


class Recompute(torch.autograd.Function):
    """Checkpointing as libraries write it for themselves."""

    @staticmethod
    def forward(context, block, x):
        context.block, context.x = block, x
        return block(x)

    @staticmethod
    def backward(context, grad):
        x = context.x.detach().requires_grad_()
        with torch.enable_grad():
            context.block(x).backward(grad)
        return None, x.grad


def nested(block, x):
    return checkpoint(partial(checkpoint, block, use_reentrant=True), x, use_reentrant=True)


def step_with(call):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = call(block, x)
            return x

    net = Net()
    return jv.trace(lambda x: net(x).sum().backward(), torch.randn(3, 2, 4, requires_grad=True))


def arithmetic_of(trace, stage):
    names = ("mm", "tanh", "softmax", "layer_norm", "sin", "cos")
    nodes = [node for node in trace.graph if node.stage == stage]
    return Counter((n.scope.path, n.op) for n in nodes if any(name in n.op for name in names))


@pytest.fixture
def whole_repeats():
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        yield


@pytest.mark.usefixtures("whole_repeats")
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("call", "repeats"),
    [
        (partial(checkpoint, use_reentrant=True), 1),
        (partial(checkpoint, use_reentrant=False), 1),
        (Recompute.apply, 1),
        (nested, 2),
    ],
)
def test_the_backward_pass_has_the_plain_ones_scopes_and_the_forward_ones_again(call, repeats):
    plain, trace = step_with(lambda block, x: block(x)), step_with(call)

    expected = sum([arithmetic_of(trace, 0)] * repeats, arithmetic_of(plain, 1))
    assert arithmetic_of(trace, 1) == expected
    nodes = trace.graph.nodes
    forwards = [nodes[node.forward] for node in nodes if node.op == "aten.tanh_backward.default"]
    assert {(node.op, node.stage) for node in forwards} == {("aten.tanh.default", 0)}


def test_a_function_that_sets_off_a_repeat_keeps_its_own_forward_op():
    def block(x):
        early = x.exp()
        return early, (x * 2).tanh()

    def step(x):
        checkpoint(block, x, use_reentrant=False)[0].sum().backward()

    nodes = jv.trace(step, torch.ones(2, requires_grad=True)).graph.nodes
    products = [node for node in nodes if node.stage and node.op == "aten.mul.Tensor"]
    assert [nodes[node.forward].op for node in products] == ["aten.mul.Tensor", "aten.exp.default"]


def test_a_checkpoint_that_repeats_for_an_inner_one_keeps_its_layers(whole_repeats):
    again = partial(checkpoint, use_reentrant=False)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)))

    def step(x):
        hidden = again(lambda x: again(net[1], net[0](x)), x)
        net[3](net[2](hidden)).sum().backward()

    trace = jv.trace(step, torch.randn(2, 4, requires_grad=True))
    repeats = [n.scope.path for n in trace.graph if n.stage and n.op == "aten.tanh.default"]
    assert repeats == ["net.0.1", "net.1.1", "net.1.1"]
