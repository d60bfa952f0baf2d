import re

import numpy as np
from playwright.sync_api import expect

import jitviz as jv
from jitviz.views import feed_of, stored
from tests.cases import ports


def test_a_port_opens_at_its_fault(notebook):
    view = notebook.run(
        "from tests.cases import ports\n"
        "model, ids = ports.transformer()\n"
        "port = ports.transformer_port(ports.weights_of(model), 'epsilon')\n"
        "first, second = jv.trace(model, ids), jv.trace(port, ids.numpy())\n"
        "frame, view = first.compare(second), jv.show(first, against=second)\nview"
    )
    line = ports.line_of("transformer", "epsilon")
    fault = view.locator(".jv-lines").last.locator(f'.jv-marked[data-line="{line}"]')
    count, keys = notebook.evaluate("len(frame)"), notebook.page.keyboard
    expect(view.get_by_role("status")).to_contain_text("The runs part at one place")
    expect(fault).to_be_visible()
    expect(view.locator(".jv-half").first.locator(".jv-box.jv-current")).to_contain_text(
        "layer_norm"
    )
    expect(view.locator("canvas.jv-heat")).to_have_count(3)

    plot = view.get_by_role("img", name="Error along the run")
    end = {"x": plot.bounding_box()["width"] - 2, "y": 10}
    plot.hover(position=end)
    expect(view.locator(".jv-hovered")).to_contain_text(re.compile("in head and add in linear"))
    plot.click(position=end)
    notebook.wait_until("view.selection == [frame.node.iloc[-1]]")
    expect(view.locator(".jv-lines > .jv-pair")).to_contain_text(["2×10×50"] * 2)

    keys.press("p")
    expect(view.locator(".jv-errors-head")).to_contain_text(f"Pair {count - 1} of {count}")
    keys.press("d")
    expect(fault).to_be_visible()
    notebook.wait_until("first.first_divergence(second).node in view.selection")
    expect(view.locator(".jv-maps-head")).to_contain_text("differs")

    view.locator("canvas.jv-heat").last.click()
    expect(view.locator(".jv-numbers")).to_have_count(3)

    notebook.evaluate("setattr(view, 'selection', [0])")
    expect(view.locator(".jv-maps")).to_contain_text(re.compile("agrees.*All elements are equal"))


def test_without_a_kernel_all_but_the_values_show_and_text_stays_text(show_offline):
    def program(x):
        with jv.scope("<img src=x>"):
            return np.tanh(np.sin(x)) + 1

    trace = jv.trace(program, np.linspace(0, 1, 20))
    view = show_offline(trace, against=trace.patched({2: np.zeros_like}))

    expect(view.get_by_role("status")).to_contain_text("numpy.tanh in <img src=x>")
    expect(view.locator("img")).to_have_count(0)
    expect(view.locator(".jv-box.jv-current")).to_contain_text(["100%", "patched · 100%"])
    expect(view.locator(".jv-marked")).to_contain_text(["np.tanh(np.sin(x))"] * 2)
    expect(view.locator(".jv-maps")).to_contain_text("need a running kernel")

    view.locator(".jv-half").last.locator(".jv-box", has_text="sin").click()
    expect(view.locator(".jv-box.jv-current")).to_contain_text(["sin", "sin"])
    expect(view.locator(".jv-maps-head")).to_contain_text("agrees")

    view.get_by_role("button", name="Structure").click()
    expect(view.locator(".jv-changes")).to_contain_text("patched")
    expect(view.locator(".jv-errors")).to_be_hidden()
    expect(view.get_by_role("status")).to_be_visible()


def test_values_that_were_not_compared_never_look_like_agreement(show_offline):
    x = np.ones(3)
    first, second = (jv.trace(np.sin, x, stats=True) for _ in range(2))
    x += 1

    view = show_offline(first, against=second)

    expect(view.locator(".jv-notice").first).to_contain_text(re.compile("not compared.*changed"))
    expect(view.locator(".jv-totals")).to_have_text("Same structure")
    expect(view.locator(".jv-outcome")).to_be_hidden()


def test_an_overview_opens(page, tmp_path):
    def program(x):
        for _ in range(400):
            x = np.roll(x, 1) * 1.001
        return x

    trace = jv.trace(program, np.linspace(1, 2, 9))
    feed = feed_of(trace, against=trace.patched({500: np.negative}))
    path = tmp_path / "overview.html"
    path.write_text(stored.page_of(stored.pack(feed.kind, feed.overview()), ""), encoding="utf-8")

    page.goto(path.as_uri())

    expect(page.locator(".jv-notice")).to_contain_text("only an overview")
    expect(page.locator(".jv-parting")).to_contain_text("first divergence")
    expect(page.locator(".jv-marked")).to_contain_text(["np.roll(x, 1)"] * 2)
    expect(page.get_by_role("button", name="Structure")).to_be_hidden()
    assert not page.errors
