"""The JupyterLab extension's "Go to source"."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import PANEL

MODEL = """

def model(x):  # größer
    x = np.sin(x)
    return np.tanh(x)
"""


def go_to_source(view, op):
    view.locator(".jv-box", has_text=op).click()
    view.get_by_role("button", name="Go to source").click()


def expect_selected(page, text):
    page.wait_for_function(
        "(text) => document.activeElement.matches('.cm-content') && `${getSelection()}` === text",
        arg=text,
    )


def active_cell(notebook):
    return notebook.page.evaluate(f"{PANEL}.content.activeCellIndex")


def edit(notebook, cell, text):
    script = f"([cell, text]) => {PANEL}.model.cells.get(cell).sharedModel.setSource(text)"
    notebook.page.evaluate(script, [cell, text])


@pytest.mark.also_firefox
def test_it_finds_the_cell_and_line_also_after_an_edit(notebook):
    page = notebook.page
    notebook.run(MODEL)
    notebook.run("x = np.ones(2)\n" * 40)
    view = notebook.run("\n%%trace t  --stats\n\nz = model(x)\ny = np.exp(z)")

    go_to_source(view, "exp")
    expect_selected(page, "y = np.exp(z)")
    assert active_cell(notebook) == 3

    go_to_source(view, "tanh")
    expect_selected(page, "return np.tanh(x)")
    assert active_cell(notebook) == 1
    expect(notebook.cell(1).get_by_text("return np.tanh(x)")).to_be_in_viewport()

    edit(notebook, 1, "# one\n# two\n# three" + MODEL)
    go_to_source(view, "sin")
    expect_selected(page, "x = np.sin(x)")
    expect(page.locator(".jp-toast-message")).to_have_count(0)


def test_it_finds_a_cell_under_another_magic_and_from_a_saved_trace(notebook):
    notebook.run(f"%%capture\n{MODEL}")
    notebook.run("jv.trace(model, np.ones(2)).save('from-cells.jvt')")
    notebook.command("docmanager:open", path="from-cells.jvt")

    go_to_source(notebook.page.locator(".jv-lab-tab"), "tanh")

    expect_selected(notebook.page, "return np.tanh(x)")
    assert active_cell(notebook) == 1


def test_it_finds_code_under_time_in_the_cell_that_holds_it(notebook):
    page = notebook.page
    notebook.run(f"%%time\n{MODEL}")
    notebook.run("%%time\n\n\ndef model_2(x):\n    return np.log(x)")
    view = notebook.run(
        "%%time\nx = np.ones(2)\n%time half = lambda x: np.sqrt(x)\n"
        "jv.trace(lambda x: np.exp(half(model(x))), x)"
    )

    for op, cell, line in [
        ("tanh", 1, "return np.tanh(x)"),
        ("sqrt", 3, "%time half = lambda x: np.sqrt(x)"),
        ("exp", 3, "jv.trace(lambda x: np.exp(half(model(x))), x)"),
    ]:
        go_to_source(view, op)
        expect_selected(page, line)
        assert active_cell(notebook) == cell
        expect(view.locator(".jv-marked")).to_contain_text(f"np.{op}(")
    expect(page.locator(".jp-toast-message")).to_have_count(0)


def test_it_finds_a_watched_cell_that_holds_a_line_magic(notebook):
    view = notebook.run(
        "%%watch\n%env WATCHED=1\nfor size in (2, 3):\n"
        "    y = np.sin(jv.lazy.array(np.ones(size)))\n    jv.mark_step()"
    )
    notebook.page.evaluate(f"{PANEL}.model.cells.get(1).executionCount = null")

    view.locator(".jv-trie-fork").click()
    view.get_by_title("Go to source").click()

    expect_selected(notebook.page, "y = np.sin(jv.lazy.array(np.ones(size)))")
    assert active_cell(notebook) == 1


def test_it_opens_a_librarys_file_at_the_line_from_the_lowered_view(notebook):
    view = notebook.run(
        "import torch\nfrom transformers.pytorch_utils import Conv1D\n"
        "jv.lower(jv.trace(Conv1D(2, 2), torch.ones(1, 2)))"
    )

    view.locator(".jv-handle", has_text="addmm").click()
    line = view.locator(".jv-line.jv-marked").first
    expect(line).to_contain_text("torch.addmm")
    view.get_by_role("button", name="Go to source").click()

    opened = notebook.page.locator(".cm-line:visible", has_text="torch.addmm")
    expect(opened).to_be_in_viewport()
    expect_selected(notebook.page, opened.inner_text().strip())


def test_it_opens_a_file_at_the_line(notebook, lab):
    (lab.files / "mon modèle").mkdir()
    source = "import numpy as np\n" + "# filler\n" * 200 + MODEL
    (lab.files / "mon modèle" / "net.py").write_text(source, encoding="utf-8")
    view = notebook.run(
        "import sys\nsys.path.append('mon modèle')\nimport net\njv.trace(net.model, np.ones(2))"
    )

    go_to_source(view, "tanh")

    expect_selected(notebook.page, "return np.tanh(x)")
    assert notebook.page.evaluate("jupyterapp.shell.currentWidget.context.path") == (
        "mon modèle/net.py"
    )
    expect(notebook.page.locator(".jp-FileEditor").get_by_text("np.tanh")).to_be_in_viewport()


def test_it_shows_a_copy_of_a_file_outside_the_server_and_of_a_deleted_cell(notebook, tmp_path):
    page = notebook.page
    (tmp_path / "outside.py").write_text("import numpy as np" + MODEL, encoding="utf-8")
    notebook.run("def deleted(x):\n    return np.exp(x)")
    page.evaluate(f"{PANEL}.model.sharedModel.deleteCell(1)")

    go_to_source(notebook.run("jv.trace(deleted, np.ones(2))"), "exp")
    expect_selected(page, "return np.exp(x)")
    assert page.evaluate("jupyterapp.shell.currentWidget.content.editor.getOption('readOnly')")

    view = notebook.run(
        f"import sys\nsys.path.append({str(tmp_path)!r})\n"
        "import outside\njv.trace(outside.model, np.ones(2))"
    )
    go_to_source(view, "tanh")
    expect_selected(page, "return np.tanh(x)")
    assert page.evaluate("jupyterapp.shell.currentWidget.title.label") == "outside.py"
