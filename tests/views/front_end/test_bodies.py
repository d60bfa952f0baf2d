"""Loops and branches in pictures, and in what the views are sent."""

import re

import numpy as np
import pygraphviz

import jitviz as jv
from jitviz.views import feed_of
from tests.subgraphs.models import countdown, countdown_feed, merged

X, YES = np.float32([[4, 1]]), np.array(True)


def words_in(trace, folder, **options):
    trace.to_svg(folder / "t.svg", **options)
    return re.findall(r">([^<]+)</text>", (folder / "t.svg").read_text())


def test_a_picture_opens_branches_and_says_which_ran(tmp_path):
    words = words_in(jv.load(merged(), sample=(X, YES)), tmp_path, expand="block", layers=False)
    assert {"then_branch", "else_branch", "taken", "not taken", "MatMul", "Log"} <= {*words}
    assert "4 rounds" in words_in(jv.load(countdown(), sample=countdown_feed(9, 4)), tmp_path)


def test_dot_has_the_frames_ids_and_wires():
    trace = jv.load(countdown())
    frame, parsed = trace.to_frame(), pygraphviz.AGraph(string=trace.to_dot().source)
    names = ["x", "left", "onnx.Sub", "onnx.Sqrt", "onnx.Loop", "onnx.Neg"]
    chain = [f"n{frame.node[(frame.label == name) | (frame.op == name)].item()}" for name in names]
    assert all(map(parsed.has_edge, chain[:-1], chain[1:]))
    assert parsed.get_edge(chain[2], chain[1]).attr["label"].strip() == "next round"
    assert {*parsed.subgraphs()[0].nodes()} >= {*chain[1:5]}


def test_two_traces_side_by_side_point_into_the_body():
    first, second = (jv.load(merged(name), sample=(X - 3, ~YES)) for name in ("Relu", "Tanh"))
    data = feed_of(first, against=second).read()[0]
    relu, ids = first.to_frame().query("op == 'onnx.Relu'").node.item(), data["graphs"][0]["ids"]
    assert ids[data["changes"][0]["node"][0]] == relu
    assert relu in [ids[node] for node in data["values"]["divergence"]["suspects"][0]]


def test_zeroing_a_loop_names_the_views_nodes():
    feed = feed_of(jv.load(countdown(), sample=countdown_feed(9, 2)))
    ids = feed.read()[0]["graph"]["ids"]
    answer = feed.answer("zero", {"node": ids.index(2)})
    assert [(ids[node], error) for node, error in answer["errors"]] == [(3, 1.0)]
    assert dict(answer["results"]) == {"last": 1.0, "roots": 1.0}
