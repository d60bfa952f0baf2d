"""Code and settings that change after the trace."""

import functools
import types

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same

SHIFT = 1.0


def zeroed(module, args, result):
    return result * 0


def shifted(x, by=2, *, floor=0.0):
    return (x + SHIFT) * by * shifted.gain + floor


shifted.gain = 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gelu = nn.Linear(2, 2), nn.Linear(2, 2), nn.GELU()
        self.second.weight = self.first.weight
        self.act, self.dtype, self.skipped = torch.relu, torch.float32, {"none"}
        self.scale = functools.partial(torch.mul, other=2)

    def helper(self, x):
        return shifted(x) * getattr(self, "boost", 1)

    def forward(self, x):
        x = self.helper(self.act(self.second(self.gelu(self.first(x)))))
        return self.scale(x.to(self.dtype)) * len(self.skipped)


def hook_on_all(net, patch):
    handle = nn.modules.module.register_module_forward_hook(zeroed)
    handle.remove()
    patch.setitem(nn.modules.module._global_forward_hooks, handle.id, zeroed)


CHANGES = {
    "forward hooks of module gelu": lambda net, _: net.gelu.register_forward_hook(zeroed),
    "forward hooks of module": lambda net, _: net.register_forward_pre_hook(lambda _, a: -a[0]),
    "hooks on all modules": hook_on_all,
    "gelu.forward": lambda net, _: setattr(net.gelu, "forward", torch.neg),
    "helper was absent": lambda net, _: setattr(net, "helper", types.MethodType(zeroed, net)),
    "GELU.forward": lambda _, patch: patch.setattr(nn.GELU, "forward", lambda self, x: x),
    "Block.helper": lambda _, patch: patch.setattr(Block, "helper", lambda self, x: x),
    "boost": lambda net, _: setattr(net, "boost", 2),
    "act": lambda net, _: setattr(net, "act", torch.tanh),
    "dtype": lambda net, _: setattr(net, "dtype", torch.float64),
    "skipped": lambda net, _: net.skipped.add("all"),
    "scale.keywords": lambda net, _: net.scale.keywords.update(other=3),
    "second.weight": lambda net, _: setattr(net.second, "weight", nn.Parameter(torch.eye(2))),
    "SHIFT": lambda _, patch: patch.setitem(globals(), "SHIFT", 2.0),
    "shifted.gain": lambda _, patch: patch.setattr(shifted, "gain", 3),
    "__defaults__": lambda _, patch: patch.setattr(shifted, "__defaults__", (3,)),
    "floor": lambda _, patch: patch.setitem(shifted.__kwdefaults__, "floor", 1.0),
    "code of shifted": lambda _, patch: patch.setattr(shifted, "__code__", zeroed.__code__),
}


@pytest.mark.parametrize("how", ["module", "closure", "argument", "block"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named(name, how, monkeypatch):
    net, x = Block(), torch.ones(2)
    args = {"argument": (net, x), "block": ()}.get(how, (x,))
    if how == "block":
        with jv.tracing() as trace:
            net(x)
    else:
        calls = {"module": net, "closure": lambda x: net(x), "argument": lambda net, x: net(x)}
        trace = jv.trace(calls[how], args)
    trace(*args)
    CHANGES[name](net, monkeypatch)
    with pytest.raises(jv.ReplayError, match=name.replace("module ", "module .*")):
        trace(*args)


def test_a_forward_that_was_patched_and_put_back_replays():
    net, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    trace, original = jv.trace(net, x), net[0].forward
    net[0].forward = nn.Linear(2, 2).forward
    with pytest.raises(jv.ReplayError, match="forward"):
        trace(x)
    net[0].forward = original
    assert_same(trace(-x), net(-x))


def test_hooks_must_be_those_that_were_traced():
    net, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    seen, gain = {}, [2.0]

    def hook(module, args, result):
        seen["out"] = module.out = result
        return result * gain[0]

    handle = net[0].register_forward_hook(hook)
    trace = jv.trace(net, x)
    seen.clear()
    assert_same(trace(-x), net(-x))
    gain[0] = 3.0
    with pytest.raises(jv.ReplayError, match=r"gain\[0\]"):
        trace(x)
    gain[0] = 2.0
    handle.remove()
    with pytest.raises(jv.ReplayError, match="hooks of module 0"):
        trace(x)
    net[0].register_forward_hook(hook)
    assert_same(trace(x), net(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.register_full_backward_hook(lambda *grads: None),
        lambda net: net.weight.register_hook(torch.neg),
        lambda net: net.bias.requires_grad_(False),
    ],
)
def test_what_changes_gradients_matters_only_to_a_backward_pass(change):
    net, x = nn.Linear(2, 2), torch.ones(2)

    def step(x):
        net.zero_grad()
        net(x).sum().backward()

    forward, training = jv.trace(net, x), jv.trace(step, x)
    change(net)
    assert_same(forward(x), net(x))
    with pytest.raises(jv.ReplayError, match="hooks"):
        training(x)


def test_a_call_that_adds_a_hook_each_time_refuses():
    net = nn.Identity()

    def doubling(x):
        net.register_forward_hook(lambda module, args, result: result * 2)
        return net(x)

    with pytest.raises(jv.ReplayError, match="hooks of module net"):
        jv.trace(doubling, torch.ones(2))(torch.ones(2))


def test_a_function_among_the_arguments_has_its_state_checked(monkeypatch):
    trace = jv.trace(lambda x, fn: fn(x), (np.ones(2), shifted))
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    with pytest.raises(jv.ReplayError, match="SHIFT"):
        trace(np.ones(2), shifted)


def test_what_only_other_methods_use_may_change():
    width, history = 2, []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.writer = nn.Linear(width, 2), object()

        def fit(self):
            history.append(width)

        def forward(self, x):
            return self.layer(x)

    net, x = Net(), torch.ones(2)
    trace = jv.trace(net, x)
    width, net.writer = 3, object()
    net.fit()
    assert_same(trace(x), net(x))
