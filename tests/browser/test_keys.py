"""A view keeps its keys and its focus: none of them reaches the notebook."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import PANEL
from tests.browser.programs import traced_stack
from tests.browser.test_lowered_view import PROGRAM, button

VIEWS = {
    "traced": [
        ".jv-side [role=tab] >> text=Scopes",
        ".jv-side >> text=norm",
        ".jv-box >> text=tanh",
        ".jv-side .jv-heading",
        ".jv-side .jv-pair",
    ],
    "low": [".jv-handle >> nth=1", ".jv-line >> nth=1", ".jv-column-head b"],
    "w": [".jv-trie-finding", ".jv-trie-back", ".jv-trie-run", ".jv-trie-ops td", ".jv-notice"],
    "net": [".jv-methods button", ".jv-hierarchy button", ".jv-members .jv-heading"],
    "jv.show(traced, against=jv.trace(np.sin, x))": [".jv-sentences", ".jv-errors .jv-button"],
}

OTHERS = """
with jv.watch() as w:
    for size in w.each([2, 2, 3]):
        -jv.lazy.array(np.ones(size))
class Net:
    def forward(self, x):
        return -x
net = jv.trace_module(Net(), {'forward': np.ones(3)})
"""


def notebook_state(page):
    cells = f"[...{PANEL}.model.cells].map((cell) => [cell.type, cell.executionCount])"
    return page.evaluate(f"[{cells}, {PANEL}.content.activeCellIndex]")


@pytest.mark.also_firefox
def test_a_press_that_redraws_its_own_row_leaves_the_focus_in_the_view(show_offline):
    view = show_offline(traced_stack(2))
    view.get_by_role("tab", name="Scopes").click()
    view.locator(".jv-scope", has_text="embed").click()

    expect(view.locator(".jv-box.jv-current")).to_contain_text("embed")
    assert view.evaluate("(view) => view.contains(document.activeElement)")


def test_after_a_click_in_a_view_no_key_reaches_the_notebook(notebook):
    page = notebook.page
    notebook.run(PROGRAM + OTHERS)
    for shown, targets in VIEWS.items():
        cell = notebook.add(shown)
        view = notebook.run(cell)
        for target in targets:
            notebook.cell(cell).locator(".cm-content").click()
            view.locator(f"{target} >> visible=true").first.click()
            before = notebook_state(page)
            for key in ["0", "0", "b", "m", "Shift+Enter", "ControlOrMeta+Enter", "a"]:
                page.keyboard.press(key)
            notebook.evaluate("1")  # a cell that was started has ended by now

            assert notebook_state(page) == before, (shown, target)
            assert view.evaluate("(view) => view.contains(document.activeElement)"), (shown, target)
            expect(page.locator(".jp-Dialog")).to_have_count(0)


def test_a_control_has_the_focus_again_after_a_redraw(notebook):
    page = notebook.page
    view = notebook.run(PROGRAM + "debugger = low.debug(x, weight)\ndebugger")
    seen = [notebook.evaluate("list(debugger.current)")]
    button(view, "Step").focus()
    for _ in range(2):
        page.keyboard.press("Enter")
        notebook.wait_until(f"list(debugger.current) not in {seen}")
        seen.append(notebook.evaluate("list(debugger.current)"))
        expect(button(view, "Step")).to_be_focused()

    view = notebook.run(OTHERS + "net")
    view.get_by_role("tab", name="forward").click()
    expect(view.get_by_role("tab", name="forward")).to_be_focused()
    view.locator(".jv-trace .jv-node-count").click()
    page.keyboard.press("/")
    expect(view.get_by_role("searchbox")).to_be_focused()


def test_the_applications_own_keys_still_work_and_a_click_outside_gives_the_rest_back(notebook):
    page = notebook.page
    view = notebook.run("jv.trace(np.sin, np.ones(2))")
    view.locator(".jv-box", has_text="sin").click()
    page.keyboard.press("ControlOrMeta+Shift+C")
    expect(page.locator(".lm-CommandPalette-input")).to_be_focused()
    page.keyboard.press("Escape")

    view.locator(".jv-box", has_text="sin").click()
    notebook.cell(1).locator(".jp-InputPrompt").click()
    page.keyboard.press("b")
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(3)
