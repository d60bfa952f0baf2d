"""A replay refuses if what the call looped over is in another order by now."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same


@pytest.mark.parametrize("hooked", [False, True])
def test_a_layer_that_is_put_back_at_the_end(hooked):
    block = nn.Sequential(OrderedDict(act=nn.ReLU(), dense=nn.Linear(2, 2)))
    if hooked:
        block.register_forward_hook(lambda *args: None)
    model, x = nn.Sequential(block), -torch.ones(2)
    t = jv.trace(model, x)
    block.act = nn.ReLU()
    assert_same(t(x), model(x))
    del block.act
    block.act = nn.ReLU()
    with pytest.raises(jv.ReplayError, match="the order of 0 was"):
        t(x)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_the_order_of_a_dict_matters_only_to_a_loop(kind):
    scales, x = kind(a=2.0, b=3.0), np.ones(2)

    def looping(x):
        for scale in scales.values():
            x = x * scale + 1
        return x

    def indexing(x):
        return x * scales["a"] + scales["b"]

    looped, indexed = jv.trace(looping, x), jv.trace(indexing, x)
    assert_same(looped(x), looping(x))
    scales["a"] = scales.pop("a")
    assert_same(indexed(x), indexing(x))
    with pytest.raises(jv.ReplayError, match="the order of scales"):
        looped(x)


def test_a_long_table_is_named_by_its_hash():
    names = dict.fromkeys(range(1000), "x")
    t = jv.trace(lambda x: x * len(names[5]), np.ones(2))
    names[5] = "abc"
    with pytest.raises(jv.ReplayError, match="the hash of names was"):
        t(np.ones(2))


def test_a_container_class_that_loops_in_another_way(monkeypatch):
    model, x = nn.Sequential(nn.ReLU(), nn.Linear(2, 2)), -torch.ones(2)
    t = jv.trace(model, x)
    monkeypatch.setattr(nn.Sequential, "__iter__", lambda self: reversed([*self.children()]))
    with pytest.raises(jv.ReplayError, match=r"Sequential\.__iter__ was"):
        t(x)
