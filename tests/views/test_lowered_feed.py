"""The kernel's half of the debug-handle view."""

import gzip
import json
import runpy
from base64 import b64decode
from xml.etree import ElementTree

import numpy as np
import pytest

import jitviz as jv
from jitviz.views import feed_of, stored

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
WEIGHT = np.random.default_rng(1).normal(scale=300, size=(8, 5)).astype(np.float32)


def layer(x, scope="norm"):
    hidden = x @ WEIGHT
    with jv.scope(scope):
        size = np.sqrt((hidden * hidden).mean(axis=-1, keepdims=True))
    return np.tanh(hidden / size)


def error_of(module):
    return np.linalg.norm(module(X) - layer(X)) / np.linalg.norm(layer(X))


def handles_in(low, scope):
    frame = low.debug_info.to_frame()
    handles = frame.handle[(frame.scope == scope) & (frame.fate == "kernel")].tolist()
    assert handles
    return handles


def verdict(feed, method=0):
    return feed.read()[0]["verdicts"][method]


@pytest.fixture
def low():
    return jv.lower(jv.trace(layer, X), "interpreter", precision="fp16")


@pytest.mark.front_end
def test_a_module_its_info_and_its_debugger_show_with_a_picture_and_data(shell, low):
    low.compare(X)
    for subject in (low, low.debug_info, low.debug(X)):
        bundle, _ = subject._repr_mimebundle_()
        data = json.loads(gzip.decompress(b64decode(bundle[stored.STORED_MIME]["data"])))
        (method,) = data["structure"]["methods"]
        assert method["kernels"]["name"] == low.kernels().kernel.tolist()
        assert method["handles"]["id"] == low.debug_info.to_frame().handle.tolist()
        assert data["verdicts"][0]["output"] == [pytest.approx(error_of(low), rel=1e-4)]
        assert "multiply" in bundle["image/svg+xml"] and bundle["text/plain"] == repr(subject)


@pytest.mark.front_end
def test_a_selection_is_of_handles(shell, low):
    view = jv.show(low)
    view.selection = low.debug_info.to_frame().handle.tail(2).tolist()
    with pytest.raises(jv.JitvizError, match="no handle 999"):
        view.selection = [0, 999]
    assert jv.show(low).selection == low.debug_info.to_frame().handle.tail(2).tolist()


def test_the_graphs_are_sent_once_for_each_lowering(low):
    feed = feed_of(low)
    _, cursor = feed.read()
    version = feed.version()
    frame = low.compare(X)
    assert feed.version() != version

    data, cursor = feed.read(cursor)
    assert "structure" not in data
    assert [row[0] for row in data["rows"] if row[3]] == frame.handle[frame.nonfinite].tolist()
    feed.answer("keep", {"handles": handles_in(low, "norm")})
    assert "structure" in feed.read(cursor)[0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_keeping_and_releasing_give_the_error_of_the_python_shown(low, count):
    low.compare(X)
    feed, norm = feed_of(low), handles_in(low, "norm")
    feed.answer("keep", {"handles": norm})
    feed.answer("keep", {"handles": norm[count:], "keep": False})

    variant = feed.read()[0]["variant"]
    again = eval(variant["python"])
    assert again.keep_fp32 == (("norm",) if count == len(norm) else tuple(norm[:count]))
    assert verdict(feed)["output"] == [pytest.approx(error_of(again), rel=1e-3)]
    assert verdict(feed)["before"] == [pytest.approx(error_of(low), rel=1e-3)]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [((0, 1, 2), '["layer.h.*.norm"]'), ((0, 2), '["layer.h.0.norm", "layer.h.2.norm"]')],
)
def test_the_same_scope_of_every_block_is_one_glob(blocks, expected):
    def program(x):
        return sum(layer(x, f"h.{block}.norm") for block in range(3))

    low = jv.lower(jv.trace(program, X), "interpreter", precision="fp16")
    feed = feed_of(low)
    feed.answer(
        "keep", {"handles": [h for b in blocks for h in handles_in(low, f"layer.h.{b}.norm")]}
    )
    assert feed.read()[0]["variant"]["python"].endswith(f"keep_fp32={expected})")


def test_a_scope_whose_name_is_a_glob_is_kept_by_handle():
    def program(x):
        return layer(x, "n*") + layer(x, "norm")

    low = jv.lower(jv.trace(program, X), "interpreter", precision="fp16")
    feed = feed_of(low)
    feed.answer("keep", {"handles": handles_in(low, "layer.n*")})
    assert feed.read()[0]["variant"]["kept"] == handles_in(low, "layer.n*")


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            'é = jv.lower(\n  tracé,  # why\n  keep_fp32=[2], calibration=[x], precision="int8")',
            'jv.lower(tracé, keep_fp32=[2, "norm"], calibration=[x], precision="int8")',
        ),
        (
            'é = jv.lower(tracé, **{"precision": "int8", "calibration": [x]})',
            'jv.lower(trace, calibration=samples, precision="int8", keep_fp32=["norm"])',
        ),
    ],
)
def test_the_python_is_the_users_own_call_where_that_can_be_read(tmp_path, call, expected):
    (tmp_path / "script.py").write_text(call, encoding="utf-8")
    given = {"jv": jv, "tracé": jv.trace(layer, X), "x": X}
    low = runpy.run_path(str(tmp_path / "script.py"), given)["é"]
    feed = feed_of(low)
    feed.answer("keep", {"handles": handles_in(low, "norm")})
    python = feed.read()[0]["variant"]["python"]
    assert python.replace('"norm", 2', '2, "norm"') == expected


def test_news_from_a_cell_brings_back_the_original_and_keeps_the_variant(low):
    low.compare(X)
    feed = feed_of(low)
    feed.answer("fit", {"tolerance": 1e-2})
    assert verdict(feed)["output"][0] <= 1e-2

    low.compare(X)
    assert verdict(feed)["output"][0] > 0.5 and not feed.read()[0]["variant"]["shown"]
    feed.answer("show", {"variant": True})
    assert verdict(feed)["output"][0] <= 1e-2


def test_a_debugger_follows_its_view_to_the_variant_and_back(low):
    debugger, square = low.debug(X), handles_in(low, "norm")[0]
    debugger.break_at(square)
    feed = feed_of(debugger)
    feed.answer("keep", {"handles": handles_in(low, "norm")})

    assert feed.answer("debug", {"action": "resume"})["reason"] == "breakpoint"
    assert feed.answer("value", {"handle": square})["lowered"] is None
    feed.answer("debug", {"action": "step"})
    values = feed.answer("value", {"handle": square})
    assert values["source"]["max"] == pytest.approx(((X @ WEIGHT) ** 2).max())
    assert values["lowered"]["inf"] == 0 and debugger.previous == (square,)
    assert np.isfinite(debugger.value(square)).all()

    debugger.step()
    place = debugger.current
    assert feed.read()[0]["variant"]["shown"] and feed_of(debugger).read()[0]["variant"]["shown"]
    feed.answer("show", {"variant": False})
    assert debugger.current == place and np.isinf(debugger.value(square)).any()


def test_keeping_on_the_before_side_adds_to_the_mend_and_each_change_can_be_undone(low):
    low.compare(X)
    feed, norm = feed_of(low), handles_in(low, "norm")

    def kept():
        return (feed.read()[0]["variant"] or {}).get("kept")

    feed.answer("keep", {"handles": norm[:1]})
    feed.answer("show", {"variant": False})
    feed.answer("keep", {"handles": norm[1:]})
    assert kept() == norm and verdict(feed)["output"][0] < 1e-2
    feed.answer("discard", {})
    for expected in (norm, norm[:1], None):
        feed.answer("undo", {})
        assert kept() == expected
    with pytest.raises(jv.JitvizError, match="nothing to undo"):
        feed.answer("undo", {})


SMALL = X / 1000  # nothing overflows on it


@pytest.mark.parametrize("together", [True, False])
def test_a_fit_is_of_every_sample_that_was_measured(low, together):
    buffer = X.copy()
    if together:
        low.compare_many([buffer, SMALL])
    else:
        low.compare(buffer)
        low.compare(SMALL)
    buffer[:] = SMALL
    feed = feed_of(low)
    assert (verdict(feed)["output"][0] > 0.5) == together
    feed.answer("fit", {"tolerance": 1e-2})

    assert error_of(eval(feed.read()[0]["variant"]["python"])) < 1e-2
    assert verdict(feed)["samples"]["judged"] == {"count": 2, "number": None}
    assert verdict(feed)["before"] == [pytest.approx(error_of(low), rel=1e-3)]


def test_samples_go_by_their_index_and_can_be_chosen_or_forgotten(low):
    low.compare(SMALL * 2)
    frame = low.compare_many([SMALL, X])
    feed = feed_of(low)
    first, worst, _ = verdict(feed)["samples"]["listed"]
    assert worst["number"] == frame["sample"].iloc[-1] == 1
    assert worst["output"] == [pytest.approx(error_of(low), rel=1e-3)]
    assert feed.answer("debug", {"action": "open"})["sample"]["number"] == 1

    feed.answer("use", {"sample": first["key"]})
    assert verdict(feed)["output"][0] < 1e-2
    assert feed.read()[0]["debugger"]["sample"]["number"] == 0
    feed.answer("forget", {})
    assert verdict(feed)["samples"]["listed"] == [first]


def test_of_too_many_samples_the_worst_stay_and_the_view_says_how_many(low, monkeypatch):
    monkeypatch.setattr("jitviz.lowering.core.findings.MOST_SAMPLES", 3)
    low.compare_many([SMALL, X, *(SMALL * scale for scale in range(2, 8))])
    feed = feed_of(low)
    feed.answer("fit", {"tolerance": 1e-2})
    samples = verdict(feed)["samples"]
    assert (samples["judged"]["count"], samples["count"]) == (3, 8)
    assert error_of(eval(feed.read()[0]["variant"]["python"])) < 1e-2


def test_a_sample_that_fails_in_the_debugger_does_not_stop_a_fit():
    low = jv.lower(jv.trace(lambda x, i: layer(x)[i], (X, np.array([0]))), precision="fp16")
    low.debug(X, np.array([99]))
    low.compare(X, np.array([1]))
    feed = feed_of(low)
    feed.answer("fit", {"tolerance": 1e-2})
    assert verdict(feed)["output"][0] < 1e-2


def test_each_method_has_its_own_verdict_and_times():
    class Pair:
        def forward(self, x):
            return layer(x)

        def embed(self, x):
            return x + 1

    low = jv.lower(jv.trace_module(Pair(), {"forward": X, "embed": X}), precision="fp16")
    handles = [method.compare(X).handle for method in (low, low.embed)]
    low.profile(X)
    low.embed.profile(X)
    feed = feed_of(low)
    data = feed.read()[0]
    assert verdict(feed, 0)["output"] == [pytest.approx(error_of(low), rel=1e-3)]
    assert verdict(feed, 1)["output"][0] < 1e-3
    assert sorted(row[0] for row in data["rows"]) == [*handles[0], *handles[1]]
    assert [name for name, _ in data["times"]] == low.kernels().kernel.tolist()
    assert "Pair.forward" in feed.picture()

    feed.answer("fit", {"tolerance": 1e-2, "method": "forward"})
    assert verdict(feed, 0)["output"][0] < 1e-2 and verdict(feed, 1)["output"][0] < 1e-3
    assert feed.stored()["method"] == "forward"


def test_a_fit_shows_each_handles_worst_error_on_any_sample():
    def normalise(x):
        squares = x * x
        return squares / squares.mean()

    good = np.linspace(0.5, 1, 8, dtype=np.float32)
    low = jv.lower(jv.trace(normalise, good), precision="fp16")
    low.fit_precision([good, good * 1000], 1e-5)
    assert np.isnan(low(good * 1000)).all()
    assert [error for _, error, *_ in feed_of(low).read()[0]["rows"]] == [np.inf] * 3


def test_the_picture_names_its_samples(low):
    low.compare_many([X, X / 1000])
    assert "on the worst of 2 samples" in feed_of(low).picture()
    low.compare(X / 1000)
    assert "on sample 1" in feed_of(low).picture()


def test_requests_that_cannot_be_met_say_why(low):
    feed = feed_of(low)
    with pytest.raises(jv.JitvizError, match="no sample"):
        feed.answer("profile", {})
    with pytest.raises(jv.JitvizError, match="start it first"):
        feed.answer("value", {"handle": 0})
    with pytest.raises(jv.JitvizError, match="no handle -1"):
        feed.answer("keep", {"handles": [-1]})
    low.compare(X)
    with pytest.raises(jv.JitvizError, match="cannot 'to_frame'"):
        feed.answer("debug", {"action": "to_frame"})


@pytest.mark.front_end
@pytest.mark.parametrize("measure", [None, "compare", "profile"])
def test_names_stay_text_in_the_picture(measure):
    name = "<b>&\x01"
    low = jv.lower(jv.trace(lambda x: layer(x, name), X), "interpreter", precision="fp16")
    if measure:
        getattr(low, measure)(X)
    assert "<b>&" in "".join(ElementTree.fromstring(feed_of(low).picture()).itertext())


def test_a_module_too_large_for_a_notebook_leaves_its_worst_kernels(low, monkeypatch):
    monkeypatch.setattr("jitviz.views.lowered.info_feed.MOST_STORED_HANDLES", 3)
    monkeypatch.setattr("jitviz.views.lowered.info_feed.OVERVIEW_KERNELS", 1)
    frame = low.compare(X)
    packed = stored.static_output(feed_of(low))[stored.STORED_MIME]["data"]
    (method,) = json.loads(gzip.decompress(b64decode(packed)))["structure"]["methods"]
    assert method["handles"]["id"] == [frame.handle[frame.own_error.idxmax()]]


@pytest.mark.front_end
def test_empty_debug_info_shows():
    assert stored.static_output(feed_of(jv.BackendDebugInfo())).keys() == {
        "text/plain",
        stored.STORED_MIME,
    }
