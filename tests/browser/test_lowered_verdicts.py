"""What the lowered view says of a module must be true of it."""

import pytest
from playwright.sync_api import expect

import jitviz as jv
from tests.browser.test_lowered_view import PROGRAM, button, expect_lines, part, row, shown_error
from tests.views.test_lowered_feed import X, error_of, layer


class Pair:
    def forward(self, x):
        return layer(x)

    def embed(self, x):
        return x + 1


def test_each_method_has_its_own_badge(show_offline):
    low = jv.lower(jv.trace_module(Pair(), {"forward": X, "embed": X}), precision="fp16")
    low.compare(X)
    low.embed.compare(X)

    view = show_offline(low)
    expect(view.get_by_label("Method")).to_have_value("embed")
    assert shown_error(view) < 1e-3
    view.get_by_role("button", name="forward: off by").click()

    expect(view.get_by_label("Method")).to_have_value("forward")
    assert shown_error(view) == pytest.approx(error_of(low), rel=0.06)
    expect(view.locator(".jv-verdict")).to_contain_text("first comes from multiply")


TWO_METHODS = """
class Pair:
    def forward(self, x):
        for _ in range(4):
            x = np.abs(x + 1)
        return x / np.sqrt(np.mean(x * x))

    def embed(self, x):
        return x + 1

x = np.full(4, 900, np.float32)
low = jv.lower(jv.trace_module(Pair(), {"forward": x, "embed": x}), precision="fp16")
low.embed.compare(x)
low.compare(x)
low
"""


def test_a_mend_stays_on_its_method_and_another_method_opens_in_sight(notebook):
    view = notebook.run(TWO_METHODS)
    menu = view.get_by_label("Method")
    button(view, "Fit to").click()
    expect(view.locator(".jv-output.jv-good")).to_be_visible()
    expect(view.locator(".jv-activity")).to_be_hidden()
    expect(menu).to_have_value("forward")

    row(view, notebook.evaluate("low.kernels().handles[8][0]")).click()
    menu.select_option("embed")
    view.scroll_into_view_if_needed()
    expect(part(view, "Traced graph").get_by_text("add", exact=True)).to_be_in_viewport()


def test_a_fit_mends_every_sample_and_the_view_says_which_is_in_use(notebook):
    notebook.run(PROGRAM)
    view = notebook.run("low.compare_many([(x, weight), (x / 1000, weight)])\nlow")
    verdict, menu = view.locator(".jv-verdict"), view.get_by_label("Sample")
    expect(menu.locator(":checked")).to_have_text("All 2 samples")
    assert shown_error(view) == pytest.approx(notebook.evaluate("error_of(low)"), rel=0.06)

    menu.select_option(index=2)
    expect(verdict).to_contain_text("on sample 1")
    expect(verdict.locator(".jv-output.jv-good")).to_be_visible()
    expect(verdict.locator(".jv-bad")).to_contain_text("Sample 0: off by")

    button(view, "Fit to").click()
    expect(button(view, "After")).to_have_attribute("aria-pressed", "true")
    expect(verdict).to_contain_text("worst of 2 samples")
    code = view.locator(".jv-python code").inner_text()
    assert notebook.evaluate(f"error_of({code})") <= 0.01


def test_a_mend_grows_from_either_side_and_the_debugger_follows_it(notebook, lab):
    notebook.run(PROGRAM)
    view = notebook.run("d = low.debug(x, weight)\nd")
    square, mean = notebook.evaluate("[handles(4)[0], handles(5)[0]]")
    code = view.locator(".jv-python code")
    for handle, kept in [(square, f"[{square}]"), (mean, f"[{square}, {mean}]")]:
        row(view, handle).click()
        button(view, "Keep in fp32").click()
        expect(code).to_contain_text(kept)
        button(view, "Before").click()
        expect(code).to_be_hidden()
    button(view, "Undo").click()
    expect(code).to_contain_text(f"[{square}]")

    button(view, "Step").click()
    expect_lines(view, [4], "jv-next")
    assert notebook.evaluate("list(d.current) == handles(4)")
    notebook.run("d.step();")
    expect_lines(view, [5], "jv-next")
    expect(code).to_be_visible()
    assert notebook.evaluate(f"bool(np.isfinite(d.value({square})).all())")

    gate = lab.files / f"{notebook.path.stem}.gate"
    waiting = f"import os, time\nwhile not os.path.exists({gate.name!r}): time.sleep(0.05)"
    notebook.start(notebook.add(waiting))
    expect(notebook.page.locator(".jp-InputPrompt").last).to_contain_text("*")
    button(view, "Resume").click()
    expect(view.locator(".jv-activity")).to_contain_text("Waiting for the running cell")
    gate.touch()
    expect(view.get_by_role("status")).to_have_text("Finished")
    expect(view.locator(".jv-activity")).to_be_hidden()


FUSED = """
x = np.ones((3, 8), np.float32)
weight, bias = np.full((8, 5), 0.1, np.float32), np.ones(5, np.float32)
low = jv.lower(jv.trace(lambda x: x @ weight + bias, x))
d = low.debug(x)
d.resume()
d
"""


def test_a_value_that_was_fused_away_claims_no_error(notebook):
    view = notebook.run(FUSED)
    product, total = notebook.evaluate("low.kernels().handles[0]")
    values = part(view, "Selection").locator(".jv-values")
    row(view, total).click()
    expect(values).to_contain_text("off by")
    row(view, product).click()
    expect(values).to_contain_text("Fused away")
    expect(values).not_to_contain_text("off by")


def test_a_kernel_that_fails_shows_its_line(notebook):
    view = notebook.run(
        "def look_up(table, ids):\n"
        "    doubled = table * 2\n"
        "    return doubled[ids]\n"
        "low = jv.lower(jv.trace(look_up, (np.ones(3), np.array([1]))))\n"
        "low.debug(np.ones(3), np.array([9]))"
    )
    button(view, "Resume").click()
    expect(view.get_by_role("alert").locator("summary")).to_contain_text("doubled[ids]  <--- HERE")
    expect(view.get_by_role("status")).to_contain_text("Failed in")
    expect_lines(view, [3])
