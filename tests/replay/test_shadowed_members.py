"""Python looks for `layer.weight` on the layer and its class before it asks the registries."""

import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same

X = torch.arange(8.0).view(2, 4)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.rand(4, 4)), []

    def forward(self, x):
        return x @ self.weight + sum(self.parameters()).sum()


@pytest.fixture(params=[lambda: nn.Linear(4, 4), Own], ids=["stock", "own"])
def net(request):
    torch.manual_seed(0)
    return nn.Sequential(request.param(), nn.Tanh())


@pytest.fixture(params=["layer", "class"])
def hide(request, net, monkeypatch):
    def put(weight):
        if request.param == "layer":
            monkeypatch.setitem(vars(net[0]), "weight", weight)
        else:
            monkeypatch.setattr(type(net[0]), "weight", weight, raising=False)

    return put


@pytest.mark.parametrize("has_replayed", [False, True])
def test_a_weight_that_is_hidden_after_the_trace_is_refused(net, hide, has_replayed, monkeypatch):
    trace = jv.trace(net, X)
    if has_replayed:
        trace(X)
    hide(torch.eye(4))
    with pytest.raises(jv.ReplayError, match=r"0\.weight is now hidden"):
        trace(X)
    monkeypatch.undo()
    assert_same(trace(-X), net(-X))


def test_a_weight_that_comes_out_of_hiding_is_refused(net, hide, monkeypatch):
    hide(torch.eye(4))
    trace = jv.trace(net, X)
    assert_same(trace(-X), net(-X))
    monkeypatch.undo()
    with pytest.raises(jv.ReplayError, match="state has changed"):
        trace(X)


def test_both_weights_of_one_name_are_followed(net):
    vars(net[0])["weight"] = torch.eye(4)
    trace = jv.trace(net, X / 9)
    vars(net[0])["weight"] = -torch.eye(4)
    net[0]._parameters["weight"] = nn.Parameter(torch.full((4, 4), 0.01))
    assert_same(trace(X / 9), net(X / 9))


def test_another_weight_on_the_class_is_refused(net, monkeypatch):
    monkeypatch.setattr(type(net[0]), "weight", torch.eye(4), raising=False)
    trace = jv.trace(net, X)
    monkeypatch.setattr(type(net[0]), "weight", -torch.eye(4))
    with pytest.raises(jv.ReplayError, match=r"0\.weight was"):
        trace(X)


def test_a_hidden_submodule_is_refused():
    layer = nn.TransformerEncoderLayer(4, 1, 4).eval()
    trace = jv.trace(layer, X)
    vars(layer)["linear1"] = nn.Linear(4, 4).eval()
    with pytest.raises(jv.ReplayError, match="linear1"):
        trace(X)
