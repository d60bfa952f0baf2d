import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        self.norm, self.skip, self.unused = nn.BatchNorm1d(3), nn.Identity(), nn.Tanh()

    def forward(self, x):
        self.unused(x)
        for layer in self.layers:
            x = self.norm(layer(self.skip(x)))
        return x


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net(), torch.randn(4, 3)


@pytest.mark.parametrize("backward", [False, True])
def test_calls_are_numbered_and_running_statistics_are_no_result(net, backward):
    model, x = net
    trace = jv.trace(model, x, backward=backward)
    with torch.no_grad():
        first = nn.functional.batch_norm(model.layers[0](x), None, None, training=True)
    assert_same(trace.value("norm#0"), first)
    for path in ("norm#1", "", "#0"):
        assert_same(trace.value(path), trace.result.detach())
    assert_same(trace.value("layers.0#0"), trace.value("layers.0"))
    assert_same(trace.value("layers.1.bias"), model.layers[1].bias.detach())
    assert_same(trace.value("x"), x)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("norm", "called 2 times: choose one of 'norm#0' to 'norm#1'"),
        ("norm#2", "no call 'norm#2'"),
        ("layers.0#1", "called only once"),
        ("nrom", "Did you mean 'norm'"),
        ("layer.1", "Did you mean 'layers.1'"),
        ("layers", "never called itself. It holds 'layers.0', 'layers.1'"),
        ("skip", "returns its input"),
        ("unused", "makes no value that is read outside it or returned"),
        (10_000, "no node 10000"),
        (1.5, "no node 1.5"),
    ],
)
def test_a_bad_target_says_why(net, target, message):
    trace = jv.trace(*net)
    for ask in (trace.value, lambda name: trace.patched({name: torch.neg})):
        with pytest.raises(ValueError, match=message):
            ask(target)


def test_numpy_functions_are_targets_and_the_last_value_of_a_pair_counts():
    def pair(x):
        scratch = x * 2
        first, second = scratch + 1, scratch - 1
        np.sum(second)
        return second, first

    def program(x):
        second, first = pair(x)
        return first * second

    x = np.arange(3.0)
    trace = jv.trace(program, x)
    (path,) = set(trace.to_frame().scope) - {""}
    assert_same(trace.value(path), x * 2 - 1)
    assert_same(trace.patched({path: np.ones(3)}).result, x * 2 + 1)
