"""What the view says of replay, cost, NaN, errors and the backward pass."""

import contextlib
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import jitviz as jv
from jitviz.views import feed_of, stored
from tests.browser.programs import scoped_chain, traced_stack


def box(view, name):
    return view.locator(".jv-box").filter(has=view.page.locator(".jv-name", has_text=name))


def test_guards_escapes_and_constants_are_marked(show_offline):
    def program(x):
        if x.sum() > 0:
            x = x * np.array([1.0, 2.0])
        return x, x.tolist()

    view = show_offline(jv.trace(program, np.ones(2)))

    expect(view.locator(".jv-box[data-form=guard]")).to_contain_text(re.compile("= True.*guard"))
    expect(view.locator(".jv-box[data-form=escape]")).to_contain_text("escape")
    expect(view.locator(".jv-verdict")).to_have_text("Replays on the same data · 1 escape")
    view.locator(".jv-verdict").click()
    view.locator("section", has_text="Guards").get_by_role("button").click()
    expect(view.locator(".jv-marked")).to_contain_text("if x.sum() > 0:")


def test_a_baked_in_constant_shows_in_its_reader(show_offline):
    view = show_offline(jv.trace(lambda x: x * torch.tensor([1.0, 2.0, 3.0]), torch.ones(3)))
    expect(view.locator(".jv-baked")).to_have_text("constant3")
    expect(view.locator(".jv-verdict")).to_have_text("Replays")


def test_a_failed_trace_opens_at_the_op_that_raised(show_offline):
    def project(x):
        return np.tanh(x) @ x

    def program(x):
        return project(np.exp(x))

    with pytest.raises(ValueError, match="matmul"):
        jv.trace(program, np.ones((2, 3)))
    view = show_offline(jv.last_trace())

    expect(view.locator(".jv-box.jv-current")).to_contain_text(re.compile("matmul.*2×3, 2×3"))
    expect(view.get_by_role("alert")).to_contain_text("ValueError")
    expect(view.locator(".jv-marked")).to_contain_text("np.tanh(x) @ x")
    expect(view.locator(".jv-marked")).to_be_in_viewport()
    expect(view.locator(".jv-verdict")).to_have_text("Does not replay")


@pytest.mark.parametrize(
    ("measure", "hottest", "note"),
    [
        ("Time", "matmul", r"[\d.]+ m?s"),
        ("Memory", "tile", "11.5 MB"),
        ("FLOPs", "matmul", "3.46G"),
        ("Magnitude", "multiply", "1.2e9"),
    ],
)
def test_colour_by_a_measure(show_offline, measure, hottest, note):
    def program(x):
        wide = np.tile(x, (1200, 1))
        return np.matmul(wide, wide.T, dtype=np.float32)[0] * 1e6

    view = show_offline(jv.trace(program, np.ones(1200), stats=True))
    view.get_by_label("Colour by").select_option(label=measure)

    expect(box(view, hottest).locator(".jv-note")).to_have_text(re.compile(note))
    heat = "(box) => Number(box.style.getPropertyValue('--jv-heat'))"
    assert box(view, hottest).evaluate(heat) > box(view, "x").evaluate(heat)


def test_magnitude_needs_statistics(show_offline):
    view = show_offline(jv.trace(np.exp, np.ones(2)))
    expect(view.locator("option[value=magnitude]")).to_have_js_property("disabled", True)


def test_the_path_of_the_first_nan_is_drawn(show_offline):
    def program(x):
        return np.tanh(np.log(np.negative(x))).sum(), np.cos(x)

    with np.errstate(invalid="ignore"):
        trace = jv.trace(program, np.ones(3), stats=True)
    view = show_offline(trace)

    expect(view.get_by_role("alert")).to_contain_text("NaN starts in log")
    expect(view.locator(".jv-box.jv-on-path .jv-name")).to_have_text(
        ["log", "tanh", "sum", "result[0]"]
    )
    expect(view.locator(".jv-wire.jv-on-path")).to_have_count(3)
    expect(view.locator(".jv-birth")).to_have_attribute(
        "data-node", str(trace.first_nonfinite().node)
    )
    expect(view.locator(".jv-details")).to_contain_text("3 NaN")


def test_stages_and_the_jump_between_them(show_offline):
    view = show_offline(traced_stack(1, backward=True))
    current = view.locator(".jv-box.jv-current .jv-name")
    expect(view.locator("[data-form=backward]").first).to_be_attached()

    view.get_by_label("Stage").select_option("Forward")
    expect(view.locator("[data-form=backward]")).to_have_count(0)
    view.get_by_role("searchbox").fill("op:relu")
    view.get_by_role("option").first.click()
    expect(current).to_have_text("relu")

    backward = view.locator("section", has_text="Backward ops")
    backward.get_by_role("button", name="threshold_backward").click()
    expect(current).to_have_text("threshold_backward")
    expect(view.get_by_label("Stage")).to_have_value("Backward")
    expect(box(view, "relu")).to_have_count(0)
    expect(view.locator(".jv-marked")).to_contain_text("torch.relu(")

    view.locator("section", has_text="Forward op").get_by_role("button").click()
    expect(current).to_have_text("relu")


def test_a_graph_too_large_to_store_keeps_its_overview(page, tmp_path):
    output = stored.static_output(feed_of(scoped_chain(31_000)))
    path = tmp_path / "overview.html"
    path.write_text(stored.page_of(output[stored.STORED_MIME], "overview"), encoding="utf-8")

    page.goto(path.as_uri())

    expect(page.locator(".jv-notice")).to_contain_text("overview of 31,002 nodes")
    expect(page.locator(".jv-box .jv-name")).to_contain_text(["x", "×10", "cumsum"])


def test_a_call_that_raised_before_any_op_is_the_one_shown(show_offline):
    net = torch.nn.Linear(8, 3)

    def loss(x, target):
        with contextlib.suppress(RuntimeError):
            x @ x
        return torch.nn.functional.cross_entropy(net(x), target)

    with pytest.raises(ValueError, match="batch_size"):
        jv.trace(loss, (torch.ones(4, 8), torch.zeros(5, dtype=torch.long)))
    view = show_offline(jv.last_trace())

    expect(view.locator(".jv-box.jv-current")).to_contain_text(re.compile("cross_entropy.*4×3, 5"))
    expect(view.locator(".jv-marked")).to_contain_text("cross_entropy(net(x), target)")


def test_no_healthy_op_is_blamed_for_a_blocks_own_error(show_offline):
    with pytest.raises(KeyError), jv.tracing() as trace:
        np.ones(2) + 1
        raise KeyError("missing")
    view = show_offline(trace)

    expect(view.get_by_role("alert")).to_have_text("KeyError: 'missing'")
    expect(view.locator(".jv-box.jv-current")).to_have_count(0)


def test_a_nan_in_the_backward_pass_names_the_op_on_its_line(show_offline):
    trace = jv.trace(lambda x: x.sqrt() * 0, torch.zeros(2), backward=True, stats=True)
    expect(show_offline(trace).get_by_role("alert")).to_contain_text("for the gradient of sqrt")
