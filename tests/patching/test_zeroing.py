"""What the graph view is told of "Zero this", of attention and of patches."""

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.views.trace.feed import TraceFeed
from tests.compare import seed


def change(old, new):
    return float(np.linalg.norm(new - old) / np.linalg.norm(old))


def run_code(reply, trace):
    namespace = {"trace": trace}
    exec(reply["python"], namespace)
    return namespace["zeroed"]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(inplace=True))

    def forward(self, x):
        side = x.exp()
        for _ in range(2):
            x = x + self.block(x)
        return {"out": x, "side": side}


@pytest.mark.parametrize("options", [{}, {"keep": "*"}, {"backward": True}])
def test_the_errors_are_those_of_the_python_that_it_offers(options):
    seed(0)
    trace = jv.trace(Twice(), torch.randn(3, 4), **options)
    norm = next(node for node in trace.graph if "layer_norm" in node.op)
    requests = {"'block#0'": {"scope": norm.scope.parent.id}, f"{norm.id}: lambda": {}}
    for text, scope in requests.items():
        reply = TraceFeed(trace).answer("zero", {"node": norm.id, **scope})
        assert text in reply["python"]
        zeroed = run_code(reply, trace)
        moved = change(trace.result["out"].detach(), zeroed.result["out"])
        assert reply["results"] == [("out", pytest.approx(moved)), ("side", 0)]
        assert reply["skipsBackward"] == ("backward" in options)
        sums = [item for item in reply["errors"] if "add" in trace.graph.node(item[0]).op]
        assert len(sums) == 3
        for node, error in sums:
            assert error == pytest.approx(change(trace.value(node), zeroed.value(node)))


def test_a_flipped_guard_and_new_infinities_are_reported():
    def program(x):
        inverse = 1 / (x + 1)
        return x if inverse.max() < 5 else -x

    trace = jv.trace(program, np.ones(2))
    reply = TraceFeed(trace).answer("zero", {"node": 1})
    assert reply["errors"][0] == (2, np.inf)
    assert "inverse.max() < 5" in reply["refusal"]
    assert not reply["results"]


def test_the_feed_names_patches_and_attention_and_gives_each_head():
    seed(0)
    sample = tuple(torch.randn(3, 2, 4, 200, 8))
    trace = jv.trace(lambda *qkv: nn.functional.scaled_dot_product_attention(*qkv), sample)
    feed = TraceFeed(trace.patched({0: torch.neg}))
    run = feed.read()[0]["run"]
    assert (run["attention"], [node for node, _ in run["patched"]]) == ([3], [0])
    reply = feed.answer("attention", {"node": 3, "batch": 1, "head": 2})
    expected = (-sample[0] @ sample[1].mT / 8**0.5).softmax(-1)[1]
    assert reply["shape"] == (2, 4, 200, 200)
    np.testing.assert_allclose(np.max(reply["heads"], (1, 2)), expected.amax((1, 2)), atol=1e-4)
    assert reply["chosen"][0][0] == pytest.approx(float(expected[2, 0, 0]), abs=1e-4)
