import base64
import gzip
import json
import re
import sys

import ipywidgets
import numpy as np
import pytest

import jitviz as jv
from jitviz.views.stored import STORED_MIME
from tests.browser.programs import flat_chain, scoped_chain, traced_stack


@pytest.fixture(autouse=True)
def close_widgets():
    yield
    ipywidgets.Widget.close_all()


def stored_in(output):
    return json.loads(gzip.decompress(base64.b64decode(output[STORED_MIME]["data"])))


def test_a_trace_has_one_widget_and_so_one_selection():
    trace = jv.trace(np.sin, np.ones(2))
    jv.show(trace).selection = [np.int64(1)]

    assert isinstance(jv.show(trace), ipywidgets.Widget)
    assert jv.show(trace).selection == [1]


@pytest.mark.parametrize(("selection", "cause"), [([2], "no node 2"), (["x"], "integer ids")])
def test_a_bad_selection_is_refused(selection, cause):
    view = jv.show(jv.trace(np.sin, np.ones(2)))
    with pytest.raises(jv.JitvizError, match=cause):
        view.selection = selection
    assert view.selection == []


def test_what_cannot_be_shown_is_refused():
    trace = jv.trace(np.sin, np.ones(2))
    with pytest.raises(jv.JitvizError, match=r"no view of a ndarray.*jv\.trace"):
        jv.show(np.ones(2))
    with pytest.raises(jv.JitvizError, match="colour"):
        jv.show(trace, colour="red")
    with pytest.raises(jv.JitvizError, match="not a str"):
        jv.show(trace, against="other.jvt")


def test_an_output_holds_a_folded_picture_and_the_whole_graph():
    trace = traced_stack()
    output, _ = trace._repr_mimebundle_()

    assert "×12" in output["image/svg+xml"]
    assert len(stored_in(output)["graph"]["call"]) == len(trace.graph)


@pytest.mark.parametrize("make", [flat_chain, scoped_chain])
@pytest.mark.parametrize("size", [29_000, 40_000])
def test_an_output_stays_under_200_kb(make, size):
    output, _ = make(size)._repr_mimebundle_()

    assert len(json.dumps(output, indent=1)) < 200_000
    assert re.search(r"\d (ops|nodes\))</text>", output["image/svg+xml"])
    stored = stored_in(output)
    assert len(stored["graph"]["call"]) > size or "overview" in stored["notices"][0]


def tangle():
    def program(x):
        values = [x]
        for layer in "abcdefghijklmnopqrstuv":
            with jv.scope(layer * 50):
                values.append(np.tanh(sum(values)))
        return values[-1]

    return jv.show(jv.trace(program, np.ones(2)))


def random_literals():
    factors = np.random.default_rng(0).random(25_000).tolist()
    return jv.show(jv.trace(lambda x: [x * factor for factor in factors], np.ones(2)))


def large_diff():
    return jv.show(flat_chain(20_000), against=flat_chain(20_001))


@pytest.mark.parametrize("make", [tangle, random_literals, large_diff])
def test_what_packs_badly_still_has_a_picture_within_200_kb(make):
    output, _ = make()._repr_mimebundle_()

    assert len(json.dumps(output, indent=1)) < 200_000
    assert "</text>" in output["image/svg+xml"]


def test_a_view_shows_though_its_picture_cannot_be_drawn(monkeypatch):
    monkeypatch.setitem(sys.modules, "quickjs", None)
    output, _ = jv.trace(np.sin, np.ones(2))._repr_mimebundle_()

    assert STORED_MIME in output
    assert re.search("No picture could be drawn.*quickjs", output["text/plain"])


def test_a_closed_view_still_has_its_picture():
    view = jv.show(jv.trace(np.sin, np.ones(2)))
    view.close()
    assert set(view._repr_mimebundle_()[0]) == {"text/plain", "image/svg+xml", STORED_MIME}
