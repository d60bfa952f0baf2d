"""Our reader of DOT and our picture of a trie, with Graphviz as the oracle."""

from itertools import combinations
from xml.etree import ElementTree

import pygraphviz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitviz as jv
from jitviz.importers import dot
from jitviz.trie.cache import cache_from_rows, dot_of
from jitviz.views import feed_of
from tests.importers.test_load import LAZY

NAMES = st.text('ab \\"<&>[]{};,=#/*-é', min_size=1, max_size=8).filter(str.strip)
TREES = st.lists(st.tuples(st.integers(0, 99), NAMES), max_size=8).map(
    lambda nodes: [(at + 1, parent % (at + 1), op, at) for at, (parent, op) in enumerate(nodes)]
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(TREES)
def test_a_dump_reads_the_same_after_graphviz_rewrote_it(rows):
    text = dot_of(cache_from_rows(rows))
    for source in (text, pygraphviz.AGraph(string=text).to_string()):
        graph = dot.parse(source)
        assert sorted(graph.edges) == sorted((str(row[1]), str(row[0])) for row in rows)
        assert all(graph.labels[str(at)] == f"{op}, {hits} hits" for at, _, op, hits in rows)


def test_settings_and_comments_are_passed_over():
    text = 'strict DiGraph "x" { rankdir=LR; node [shape=box] /* 5 */ 0->1->"2" [label=e] // 6\n'
    graph = dot.parse(text + '1 [color=red, width=.5][label="a\\\nb"]; }')
    assert graph == dot.Digraph({"0": "", "1": "ab", "2": ""}, [("0", "1"), ("1", "2")])


@pytest.mark.parametrize("ending", ["", "0 ->", '1[label="a', "1[label]}", "{ 1 }}", "0 -- 1}"])
def test_bad_syntax_is_placed(ending):
    with pytest.raises(ValueError, match="line 2"):
        dot.parse("digraph {\n0 " + ending)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(TREES)
def test_the_picture_is_a_tree_of_boxes_that_do_not_touch(rows):
    root = ElementTree.fromstring(feed_of(cache_from_rows(rows)).picture())
    sides = ("x", "y", "width", "height")
    boxes = [[float(box.get(side)) for side in sides] for box in root.findall("{*}rect[@x]")]
    boxes = [(x, y, x + width, y + height) for x, y, width, height in boxes]
    assert len(root.findall("{*}path")) == max(len(boxes) - 1, 0)
    assert all(box[2] < float(root.get("width")) for box in boxes)
    assert all(box[3] < float(root.get("height")) for box in boxes)
    for one, other in combinations(boxes, 2):
        assert any(one[at + 2] < other[at] or other[at + 2] < one[at] for at in (0, 1))


def test_the_picture_names_each_branch():
    picture = feed_of(jv.load(LAZY / "alternating_branch.dot")).picture()
    texts = " ".join(ElementTree.fromstring(picture).itertext())
    assert all(word in texts for word in ("start", "tanh", "relu", "5 hits"))
