from xml.etree import ElementTree

import graphviz
import numpy as np
import pygraphviz
import pytest

import jitviz as jv
from tests.browser.programs import flat_chain, scoped_chain, traced_stack


def texts_in(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def test_dot_has_every_op_and_wire():
    def inner(x):
        return np.sin(x) * x

    trace = jv.trace(lambda x: inner(inner(x)) + x, np.ones((2, 3)))
    dot = trace.to_dot()

    assert isinstance(dot, graphviz.Digraph)
    parsed = pygraphviz.AGraph(string=dot.source)
    wires = {(f"n{source}", f"n{node.id}") for node in trace.graph for source in node.inputs}
    assert set(parsed.edges()) == wires | {("n5", "result0")}
    assert {edge.attr["label"].strip() for edge in parsed.edges()} == {"2×3"}
    assert [cluster.nodes() for cluster in parsed.subgraphs()] == [["n1", "n2"], ["n3", "n4"]]


def test_weights_are_drawn_inside_their_op(draw):
    picture = draw(traced_stack(1), layers=False, plumbing=True)
    assert "addmm up · Linear weight 32×8 bias 32" in picture.texts
    assert "t" not in picture.texts


@pytest.mark.parametrize("name", ["<b>x</b>", 'a"b', "\\N\\", "&amp;", "]; {", "層", "<!-- x -->"])
def test_names_stay_text(tmp_path, name):
    def program(x):
        with jv.scope(name):
            return np.sin(np.cos(x))

    jv.trace(program, np.ones(2)).to_svg(tmp_path / "graph.svg")
    assert name in texts_in(tmp_path / "graph.svg")


@pytest.mark.parametrize("make", [flat_chain, scoped_chain])
def test_a_large_graphs_picture_is_folded(tmp_path, make):
    make(5000).to_svg(tmp_path / "graph.svg")
    assert 3 <= len(texts_in(tmp_path / "graph.svg")) < 1000


def test_an_empty_trace_exports(tmp_path):
    trace = jv.trace(lambda: None)
    trace.to_svg(tmp_path / "graph.svg")
    assert texts_in(tmp_path / "graph.svg") == []


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises((jv.JitvizError, OSError), match="absent"):
        jv.trace(np.sin, np.ones(1)).to_html(tmp_path / "absent" / "page.html")
