import gzip
import json
from base64 import b64decode

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.views import feed_of, stored
from tests.cases import ports


def against_port(fault, **options):
    model, ids = ports.transformer()
    with torch.no_grad():
        trace = jv.trace(model, ids)
    port = jv.trace(ports.transformer_port(ports.weights_of(model), fault), ids.numpy())
    return trace, port, feed_of(trace, against=port, **options)


def saved(feed):
    packed = stored.static_output(feed)[stored.STORED_MIME]["data"]
    return json.loads(gzip.decompress(b64decode(packed)))


def test_a_saved_view_has_the_pairs_of_compare_and_the_faults_line():
    trace, port, feed = against_port("epsilon")
    frame, values = trace.compare(port), saved(feed)["values"]

    assert values["outcome"] == "differ"
    assert np.cumsum(values["steps"], 1).tolist() == [list(frame.node), list(frame.other_node)]
    np.testing.assert_allclose(values["errors"], frame.error, rtol=6e-3)
    assert values["differs"] == list(~frame.agrees)
    suspects = values["divergence"]["suspects"][1]
    assert ports.line_of("transformer", "epsilon") in ports.suspect_lines(port, suspects)
    assert feed.summary().startswith(values["verdict"][0])


@pytest.mark.parametrize(("fault", "rtol"), [(None, 1e-4), ("epsilon", 0.1)])
def test_runs_agree_within_the_tolerance(fault, rtol):
    values = against_port(fault, rtol=rtol)[2].read()[0]["values"]

    assert (values["outcome"], values["divergence"], values["rtol"]) == ("agree", None, rtol)


def test_a_pair_opens_on_the_slice_of_its_largest_difference():
    x = np.random.default_rng(0).normal(size=(3, 4, 5))
    bump = np.zeros_like(x)
    bump[2, 1, 3] = 0.5
    trace = jv.trace(np.tanh, x)
    feed = feed_of(trace, against=trace.patched({1: lambda value: value + bump}))

    reply = feed.on_pair(1)

    assert reply["largest"] == {"at": [2, 1, 3], "difference": "0.5"}
    expected = np.stack([np.tanh(x), np.tanh(x) + bump, bump])
    np.testing.assert_allclose([plane["heat"] for plane in reply["slices"]], expected[:, 2])
    turned = feed.on_pair(1, index=[0, 1, 0], axes=[2, 0])["slices"]
    np.testing.assert_allclose([plane["heat"] for plane in turned], expected[:, :, 1].mT)
    with pytest.raises(jv.JitvizError, match="no pair 2"):
        feed.on_pair(2)


def test_only_a_nan_of_one_side_is_a_difference():
    trace = jv.trace(np.negative, np.array([np.nan, np.inf, 1, 2]))
    other = trace.patched({1: np.array([np.nan, -np.inf, np.nan, -2])})
    feed = feed_of(trace, against=other)

    np.testing.assert_array_equal(feed.on_pair(1)["slices"][2]["heat"], [[0, 0, np.nan, 0]])
    assert saved(feed)["values"]["errors"][-1] is None


def test_values_of_other_sizes_have_no_difference():
    x = np.arange(12.0).reshape(3, 4)
    feed = feed_of(jv.trace(lambda x: x.sum(0), x), against=jv.trace(lambda x: x.sum(1), x))

    reply = feed.on_pair(feed.read()[0]["values"]["divergence"]["pair"])

    assert [plane["heat"] for plane in reply["slices"]] == [[[12, 15, 18, 21]], [[6, 22, 38]]]


def test_without_values_the_structure_is_shown_with_the_reason():
    x = np.ones(3)
    trace, other = jv.trace(np.sin, x), jv.trace(np.cos, x)
    x += 1
    feed = feed_of(trace, against=other)
    data = saved(feed)

    assert data["values"] is None
    assert data["changes"]
    assert "not compared" in data["noValues"]
    assert "has changed since it was traced" in feed.summary()


def test_options_for_two_traces_are_refused_for_one():
    with pytest.raises(jv.JitvizError, match="against=other"):
        feed_of(jv.trace(np.sin, np.ones(2)), rtol=0.1)


def test_an_overview_keeps_the_divergence_and_its_line():
    def program(x):
        for _ in range(400):
            x = np.roll(x, 1)
            x = x * 1.001
        return x

    trace = jv.trace(program, np.linspace(1, 2, 9))
    feed = feed_of(trace, against=trace.patched({500: lambda value: value * 2}))

    overview = feed.overview()

    values, graph = overview["values"], overview["graphs"][1]
    pair = values["divergence"]["pair"]
    assert len(values["errors"]) < len(trace.graph) * 0.6
    assert values["errors"][pair - 1 : pair + 1] == [0, 1]
    box = np.cumsum(values["steps"][1])[pair]
    assert overview["sides"][1]["patched"] == [box]
    assert graph["frames"][graph["stack"][box]]["line"] == trace.graph.node(500).site.line
