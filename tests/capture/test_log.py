"""A trace keeps a flat log, and its nodes are the same whenever they are first read."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jitviz as jv
from jitviz.ir import Node
from jitviz.ir.packing import pack, pack_dict, pack_rows

X = torch.linspace(-1, 1, 8).reshape(2, 4)


@pytest.fixture
def net():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(True)) for _ in range(20))
    return nn.Sequential(*blocks).eval()


def test_a_trace_builds_no_node_for_its_ops(net, monkeypatch):
    built = []
    monkeypatch.setattr("jitviz.ir.log.Node", lambda *row: built.append(row) or Node(*row))
    trace = jv.trace(net, X)
    assert len(trace.graph) > 150
    assert len(built) < 5  # it looks at its input and its result
    assert len(trace.to_frame()) == len(trace.graph) <= len(built)


def test_a_packed_log_gives_the_nodes_of_one_that_was_read_at_once(net):
    def run(x, read):
        x = net(x)
        if read:
            assert len(jv.last_trace().graph.nodes) > 150
        return x

    early, late = (jv.trace(run, (X, read)) for read in (True, False))
    late.graph.verify()
    assert late.to_frame().drop(columns="time_us").equals(early.to_frame().drop(columns="time_us"))
    assert late.graph.layouts == early.graph.layouts


def test_an_unread_trace_replays_and_sees_a_changed_weight(net):
    first, second = jv.trace(net, X), jv.trace(net, X)
    assert torch.equal(first(X * 2), net(X * 2))
    net[3][0].weight.data[0, 0] += 1
    with pytest.raises(jv.ReplayError, match=r"3\.0\.weight has changed"):
        second.value(len(second.graph) - 1)


def test_threads_that_read_at_once_get_the_same_nodes():
    def chain(x):
        for _ in range(2000):
            x = x + 1
        return x

    graph, found = jv.trace(chain, np.ones(2)).graph, []
    threads = [threading.Thread(target=lambda: found.append(graph.nodes[-1])) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [graph.nodes[2000]] * 4
    graph.verify()


ATOMS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.floats()
ITEMS = ATOMS | st.tuples(ATOMS, ATOMS) | st.just(()) | st.builds(object) | st.lists(ATOMS)
COLUMNS = st.one_of(
    *map(st.lists, (ITEMS, st.integers(), st.text(), st.lists(ITEMS, max_size=3).map(tuple))),
    st.integers(250, 300).map(lambda length: [object() for _ in range(length)]),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(COLUMNS)
def test_packing_loses_nothing(column):
    assert repr(list(pack(column)())) == repr(column)
    pairs = list(enumerate(column))
    assert repr(list(pack_rows(pairs)())) == repr(list(pack_dict(dict(pairs))())) == repr(pairs)
