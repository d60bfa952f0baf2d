"""The lowered view opens on the answer, on a laptop and in a narrow tab."""

import torch
from playwright.sync_api import expect
from transformers.models.t5.modeling_t5 import T5LayerNorm

import jitviz as jv
from tests.browser.test_lowered_view import PROGRAM, button, part

LAPTOP = {"width": 1366, "height": 768}
WHOLLY = {"ratio": 0.99}
CHOSEN_ROW = '.jv-handle[aria-selected="true"]'
FILLER = "    hidden = np.negative(hidden)\n" * 40
SCOPE = "a.long.path.to.the.culprit." * 3 + "norm"
LONG = PROGRAM.replace('    with jv.scope("norm")', f'{FILLER}    with jv.scope("{SCOPE}")')

CUT_OFF = """(root) => [...root.querySelectorAll(".jv-toolbar > *, .jv-bar > *, .jv-amount")]
    .filter((part) => part.scrollWidth > part.clientWidth + 1
        || part.getBoundingClientRect().right > root.getBoundingClientRect().right)
    .map((part) => part.textContent)"""


def test_the_first_view_on_a_page_shows_the_blamed_line_and_row(notebook):
    notebook.page.set_viewport_size(LAPTOP)
    notebook.run(LONG)
    view = notebook.run("low.compare(x, weight)\nlow")
    expect(view.locator(".jv-output")).to_be_visible()

    def expect_the_answer():
        view.evaluate("root => root.scrollIntoView()")
        expect(view).to_be_in_viewport(**WHOLLY)
        expect(view.locator(".jv-line.jv-marked")).to_contain_text("hidden * hidden")
        for answer in (".jv-line.jv-marked", CHOSEN_ROW, ".jv-words .jv-link >> nth=-1"):
            expect(view.locator(answer)).to_be_in_viewport(**WHOLLY)
        assert view.evaluate(CUT_OFF) == []

    expect_the_answer()
    button(view, "Keep in fp32").click()
    expect(button(view, "Undo")).to_be_enabled()
    button(view, "Debug").click()
    expect(button(view, "Resume")).to_be_visible()
    view.locator('.jv-line[data-line="44"]').click()
    expect_the_answer()

    notebook.page.set_viewport_size(LAPTOP | {"width": 840})
    expect(part(view, "Lowered graph")).to_be_hidden()
    expect_the_answer()
    button(view, "Lowered").click()
    expect(part(view, "Lowered graph").locator(".jv-box.jv-current")).to_be_in_viewport()


def test_a_fault_in_a_librarys_model_has_the_users_line_beside_it(show_offline, page):
    page.set_viewport_size(LAPTOP)
    norm = T5LayerNorm(4)
    x = torch.full((1, 4), 300.0)

    def program(x):
        return norm(x) + 1

    low = jv.lower(jv.trace(program, x), "interpreter", precision="fp16")
    low.compare(x)
    view = show_offline(low)

    expect(view.locator(".jv-line.jv-marked")).to_contain_text("pow(2)")
    expect(view.locator(".jv-your-line")).to_contain_text("return norm(x) + 1")
    view.locator(".jv-your-line").click()
    expect(view.locator(".jv-line.jv-marked")).to_contain_text("return norm(x) + 1")
