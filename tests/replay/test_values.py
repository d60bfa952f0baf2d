import math

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.capture import recorder
from jitviz.dialects.torch.dialect import pending_stats
from jitviz.dialects.torch.fingerprints import DeviceFingerprint
from tests.compare import assert_same, seed

both = pytest.mark.parametrize("xp", [np, torch])


def node_of(trace, op, nth=0):
    return [node.id for node in trace.graph if op in node.op][nth]


@both
def test_values_are_as_they_were_before_later_writes(xp):
    def fn(x):
        y = xp.exp(x)
        x[0] = 5
        y[:1] *= 0
        return xp.tanh(x + y)

    trace = jv.trace(fn, xp.zeros(2))
    assert_same(trace.value(0), xp.zeros(2))
    assert_same(trace.value(node_of(trace, "exp")), xp.ones(2))
    assert trace.value(node_of(trace, ".add")).tolist() == [5, 1]
    trace.value(0)[:] = 9
    assert_same(trace.value(len(trace.graph) - 1), trace.result)


@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize("draw", [lambda n: np.random.rand(n), torch.rand])
def test_random_values_are_the_drawn_ones_and_leave_the_stream_alone(draw, size):
    seed(0)
    trace = jv.trace(lambda: (draw(size), draw(size) + 1))
    seed(1)
    assert_same(trace.value(2), trace.result[1])
    following = draw(1)
    seed(1)
    assert_same(following, draw(1))


@pytest.mark.parametrize("change", [lambda p: p.detach().add_(1), lambda p: p.data.mul_(2)])
def test_a_changed_weight_is_named_and_keep_avoids_it(change):
    net, x = nn.Sequential(nn.Linear(200, 200), nn.Tanh()), torch.ones(1, 200)
    plain, kept = jv.trace(net, x), jv.trace(net, x, keep=["0"])
    change(net[0].weight)
    with pytest.raises(jv.ReplayError, match=r"(?s)0.weight has changed.*keep=\['1'\]"):
        plain.value(node_of(plain, "tanh"))
    assert_same(kept.value(node_of(kept, "tanh")), kept.result)


def test_a_glob_that_keeps_nothing_is_pointed_out():
    assert "matches no scope" in jv.trace(abs, np.ones(2), keep="encoder*").notices[0]


@pytest.mark.parametrize("budget", [2**20, 0])
def test_values_of_a_training_step(monkeypatch, budget):
    monkeypatch.setattr(recorder, "MAX_COPIED_WEIGHT_BYTES", budget)
    net = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    with jv.tracing() as trace:
        out = net(torch.ones(1, 2))
        out.sum().backward()
        optimizer.step()
    weight, grad = net.weight.clone(), net.weight.grad.clone()
    if not budget:
        with pytest.raises(jv.ReplayError, match="keep="):
            trace.value(node_of(trace, "addmm"))
        return
    assert_same(trace.value(node_of(trace, "addmm")), out)
    for node in trace.graph:
        trace.value(node.id)
    assert_same((net.weight.detach(), net.weight.grad), (weight, grad))


@both
def test_stats_give_the_finite_range_and_the_counts(xp):
    x = xp.asarray([-2.0, 3.0, math.nan, math.inf, -math.inf])
    frame = jv.trace(lambda x: (x[:2] > 0, x[2:], x[:0]), x, stats=True).to_frame()
    rows = frame[["min", "max", "nan", "inf"]].to_numpy()
    expected = [[-2, 3, 1, 2], [-2, 3, 0, 0], [0, 1, 0, 0], [np.nan, np.nan, 1, 2]]
    np.testing.assert_array_equal(rows, [*expected, [np.nan, np.nan, 0, 0]])


def test_stats_for_a_device_wait_until_they_are_fetched():
    fetch = pending_stats(torch.tensor([1.0, math.nan, -4.0]))
    assert fetch() == (-4, 1, 1, 0)
    assert callable(pending_stats(torch.ones(2, device="meta")))  # reading it would raise


def test_unknown_nodes_are_refused():
    with pytest.raises(jv.JitvizError, match="no node 9"):
        jv.trace(abs, np.ones(2)).value(9)


LAYOUTS = {
    "channels last": lambda: torch.randn(4, 3, 3, 3).to(memory_format=torch.channels_last),
    "large channels last": lambda: torch.randn(99, 99, 3, 3).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(300, 400).T,
    "with gaps": lambda: torch.randn(300, 800)[:, ::2],
    "bfloat16": lambda: torch.randn(600, 400).bfloat16().T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fused", [False, True])
def test_an_update_that_no_version_counts_is_noticed(layout, fused):
    weight = nn.Parameter(LAYOUTS[layout]())
    trace = jv.trace(lambda: weight * 2)
    assert_same(trace.value(1), trace.result.detach())
    if fused and layout != "with gaps":
        weight.grad = torch.ones_like(weight)
        torch.optim.AdamW([weight], lr=0.1, fused=True).step()
    else:
        weight.data -= 0.1
    with pytest.raises(jv.ReplayError, match="weight has changed"):
        trace.value(1)


@pytest.mark.parametrize("shape", [(2000, 64), (100, 3072), (90_000, 2), (1100, 1024)])
def test_an_update_of_one_row_is_noticed(shape):
    table = torch.zeros(shape)
    for row in np.random.default_rng(0).integers(len(table), size=5):
        trace = jv.trace(lambda: table[:2] * 2)
        table.data[row] -= 0.5
        with pytest.raises(jv.ReplayError, match="table has changed"):
            trace.value(1)


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_changed_sparse_weight_is_noticed(convert):
    weight = convert(torch.eye(3))
    trace = jv.trace(lambda x: weight @ x, torch.ones(3, 1))
    assert_same(trace.value(2), trace.result)
    weight.values().data.mul_(2)
    with pytest.raises(jv.ReplayError, match="weight has changed"):
        trace.value(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
def test_a_devices_fingerprint_shows_one_changed_element(dtype):
    weight = torch.ones(300, 400, dtype=dtype)
    before = DeviceFingerprint(weight)
    assert before == DeviceFingerprint(weight)
    weight[17, 23] = 3
    assert before != DeviceFingerprint(weight)
    DeviceFingerprint(weight.to("meta"))  # reading it would raise


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("other", [6, 5 + 1021])  # in the same row of its table, and column
def test_a_devices_fingerprint_shows_two_elements_that_changed_places(dtype, other):
    before, after = torch.zeros(4000, dtype=dtype), torch.zeros(4000, dtype=dtype)
    before[5] = after[other] = 1
    assert DeviceFingerprint(before) != DeviceFingerprint(after)
