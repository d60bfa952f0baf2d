"""Attention for each head, "Zero this", and the marks of a patched trace."""

import numpy as np
from playwright.sync_api import expect

import jitviz as jv

MODEL = """
def attend(x):
    powers = np.exp(x @ x.swapaxes(-1, -2))
    return powers / powers.sum(-1, keepdims=True) @ x

def model(x):
    return x + attend(x)

x = np.ones((1, 3, 4, 2))
x[0, 2, 0] = 9
t = jv.trace(model, x)
view = jv.show(t)
view.selection = [node.id for node in t.graph if node.scope.path == "attend"]
view
"""


def test_attention_is_drawn_and_zeroing_shows_what_moves(notebook):
    view = notebook.run(MODEL)
    weights = view.get_by_role("img", name="Attention weights")
    expect(view.locator(".jv-thumbnails canvas")).to_have_count(3)
    weights.hover(position={"x": 3, "y": 3})
    expect(view.locator(".jv-readout")).to_have_text("Query 0, key 0: 0.25")
    view.get_by_label("Head 2").click()
    expect(view.get_by_label("Head 2")).to_have_attribute("aria-pressed", "true")
    weights.hover(position={"x": 4, "y": 4})
    expect(view.locator(".jv-readout")).to_have_text("Query 0, key 0: 1")

    view.get_by_role("button", name="Zero this").click()
    moved = notebook.evaluate("float(np.linalg.norm(attend(x)) / np.linalg.norm(model(x)))")
    banner = view.locator(".jv-zeroing")
    expect(banner).to_contain_text(f"With 'attend' zeroed, result moves by {moved:.0%}")
    expect(view.locator(".jv-patched .jv-note")).to_have_text("zeroed")
    expect(view.locator(".jv-note", has_text=f"{moved:.0%}")).to_have_count(2)
    view.locator(".jv-status").scroll_into_view_if_needed()
    expect(view.locator(".jv-note", has_text=f"{moved:.0%}").first).to_be_in_viewport()
    code = banner.get_by_label("Python").inner_text()
    banner.get_by_role("button", name="Clear").click()
    expect(view.locator(".jv-patched, .jv-painted")).to_have_count(0)

    patched = notebook.run(f"{code}\nzeroed")
    expect(patched.locator(".jv-patches")).to_have_text("Patched: 'attend'")
    assert notebook.evaluate("bool((zeroed.result == x).all())")


def test_a_page_marks_patches_and_offers_no_zeroing(show_offline):
    view = show_offline(jv.trace(lambda x: np.exp(x) + 1, np.ones(2)).patched({1: np.negative}))
    view.locator(".jv-patches").get_by_role("button").click()
    expect(view.locator(".jv-details")).to_contain_text("numpy.exp")
    expect(view.locator(".jv-patched .jv-note")).to_have_text("patched")
    expect(view.get_by_role("button", name="Zero this")).to_have_count(0)
