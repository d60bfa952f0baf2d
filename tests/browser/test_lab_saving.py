"""A saved notebook keeps what was on screen, and not what a view showed first."""

import json

import pytest
from playwright.sync_api import expect

from jitviz.views.stored import STORED_MIME
from tests.browser.lab import PANEL
from tests.browser.test_cluster_view import CONNECT
from tests.browser.test_lab_saved import open_without_kernel
from tests.browser.test_lowered_view import PROGRAM, button, shown_error
from tests.views.front_end.test_widget import stored_in

GATED_LOOP = """%%watch w
import os, time
for step in w.each(range(7)):
    np.tanh(jv.lazy.array(np.ones(4)))
    while step == 3 and not os.path.exists(gate):
        time.sleep(0.02)
"""


def saved_output(notebook, cell):
    (output,) = json.loads(notebook.path.read_text(encoding="utf-8"))["cells"][cell]["outputs"]
    return output["data"]


def reopen_with_no_kernel(notebook, lab):
    page = notebook.page
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    page.goto(f"{lab.address}/lab/workspaces/{notebook.path.stem}")
    page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
    return open_without_kernel(page, notebook.path.name)


def test_views_keep_what_later_cells_did(notebook, lab):
    notebook.run(CONNECT)
    notebook.run("display(jv.TrieCache.get())")
    notebook.run(PROGRAM + "low")
    pictures = [notebook.outputs(cell)[0]["data"].get("image/svg+xml") for cell in (1, 2, 3)]
    notebook.run(
        "remote.map([(table, np.array([n, 2])) for n in range(9)])\n"
        "remote.submit((table, np.array([1, 99]))).exception()\n"
        "for _ in range(5):\n    -jv.lazy.array(1.0)\n    jv.mark_step()\n"
        "low.compare(x, weight);"
    )
    error = notebook.evaluate("error_of(low)")
    notebook.save()

    for cell, first in enumerate(pictures, 1):
        assert "".join(saved_output(notebook, cell)["image/svg+xml"]) != first
    views = reopen_with_no_kernel(notebook, lab)
    expect(views.nth(0).get_by_role("button", name="9 done")).to_be_visible()
    expect(views.nth(0).get_by_role("button", name="1 failed")).to_be_visible()
    expect(views.nth(1).locator("[data-counter=hits]")).to_have_text("4 hits")
    assert shown_error(views.nth(2)) == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("is_kernel_gone", [False, True])
def test_a_debugger_is_saved_where_its_buttons_left_it(notebook, lab, is_kernel_gone):
    page = notebook.page
    view = notebook.run(PROGRAM + "debugger = low.debug(x, weight)\ndebugger")
    first = notebook.outputs(1)[0]["data"][STORED_MIME]["data"]
    notebook.save()
    view.get_by_role("button", name="Breakpoint at line 5").click()
    button(view, "Resume").click()
    next_line = view.locator(".jv-line.jv-next .jv-line-number")
    expect(next_line).to_have_text("5")

    if is_kernel_gone:
        stored = f"{PANEL}.model.cells.get(1).outputs.get(0).data['{STORED_MIME}'].data"
        page.wait_for_function(f"(first) => {stored} !== first && {PANEL}.model.dirty", arg=first)
        page.wait_for_timeout(1000)
        notebook.kernel("shutdown")
    with page.expect_response(
        lambda reply: reply.request.method == "PUT" and notebook.path.name in reply.url
    ):
        page.keyboard.press("ControlOrMeta+S")

    view = reopen_with_no_kernel(notebook, lab)
    expect(view.locator(".jv-line.jv-next .jv-line-number")).to_have_text("5")


@pytest.mark.parametrize("is_output_saved", [True, False])
def test_a_watch_survives_a_reload_of_the_page(notebook, lab, is_output_saved):
    page, gate = notebook.page, notebook.path.with_suffix(".gate")
    notebook.run(f"gate = {gate.name!r}")
    cell = notebook.add(GATED_LOOP)
    notebook.save()
    steps = notebook.start(cell).locator("[data-counter=steps]")
    expect(steps).to_have_text("3 steps")
    if is_output_saved:
        notebook.save()
        assert stored_in(saved_output(notebook, cell))["watch"]["steps"] == 3

    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"{lab.address}/lab/workspaces/{gate.stem}-2/tree/{notebook.path.name}")
    expect(steps).to_have_text("3 steps")
    gate.touch()
    expect(steps).to_have_text("7 steps")
    notebook.save()

    assert "6 hits" in "".join(saved_output(notebook, cell)["image/svg+xml"])
    view = reopen_with_no_kernel(notebook, lab)
    expect(view.locator("[data-counter=steps]")).to_have_text("7 steps")
    expect(view.locator(".jv-live")).to_have_count(0)
