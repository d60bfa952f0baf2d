"""The views in marimo, Voilà and nbconvert's HTML, and under VS Code's and Colab's colours."""

import re
from importlib.resources import files
from textwrap import indent

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

import jitviz as jv
from tests.browser.hosts import COPIES, cut_off_internet, run, serving

TRACE = """import numpy as np
import jitviz as jv

def total(x):
    return np.cumsum(-x)  # </script> <b>stays text</b>

t = jv.trace(total, np.arange(4.0))
"""


def box(view, name):
    return view.locator(".jv-box", has_text=name)


def expect_line(view):
    box(view, "negative").click()
    expect(view.locator(".jv-marked")).to_contain_text("-x)  # </script> <b>stays text</b>")
    expect(box(view, "negative")).to_have_css("position", "absolute")  # so it has its styles


def expect_live(view):
    expect_line(view)
    expect(view.locator(".jv-value")).to_contain_text("-1.5")


def expect_saved(view):
    expect_line(view)
    expect(view.locator(".jv-value")).to_have_count(0)  # which would wait for ever


def is_dark(view):
    """Whether it has light text on a dark ground. Fails if the two are alike."""
    paper, ink = view.evaluate(
        """(root) => ["backgroundColor", "color"].map((name) => {
            const pen = document.createElement("canvas").getContext("2d");
            pen.fillStyle = getComputedStyle(root)[name];
            pen.fillRect(0, 0, 1, 1);
            return pen.getImageData(0, 0, 1, 1).data[1];
        })"""
    )
    assert abs(paper - ink) > 128
    return paper < ink


@pytest.fixture
def marimo_file(tmp_path):
    cells = {
        "": TRACE + "return jv, t",
        "mo": "again = mo.ui.run_button(label='Again')\nagain\nreturn (again,)",
        "again, t": "again.value\nt",
        "jv, mo, t": "view = mo.ui.anywidget(jv.show(t))\nview\nreturn (view,)",
        "mo, view": "mo.md(f'Selected: {view.selection}')",
        " ": "import marimo as mo\nreturn (mo,)",
    }
    text = "".join(
        f"@app.cell\ndef _({names}):\n{indent(code, '    ')}\n\n" for names, code in cells.items()
    )
    (tmp_path / "app.py").write_text(f"import marimo\n\napp = marimo.App()\n\n{text}")
    settings = "[display]\ntheme = 'dark'\n[runtime]\nauto_instantiate = true\n"
    (tmp_path / ".marimo.toml").write_text(settings)
    return "app.py"


def test_marimo_has_live_views_that_outlast_reruns_and_a_reload(page, tmp_path, marimo_file):
    cut_off_internet(page)
    with serving(tmp_path, f"marimo edit {marimo_file} --headless --no-token") as address:
        page.goto(address)
        views = page.locator(".jv-root")
        expect(views).to_have_count(2)
        first, second = views.all()
        expect_live(second)
        expect(page.get_by_text("Selected: [1]")).to_be_visible()
        expect(first.locator(".jv-box.jv-current")).to_contain_text("negative")
        expect(second).not_to_contain_text("__marimo__")
        assert is_dark(first)

        old = first.element_handle()
        page.get_by_role("button", name="Again").click()
        page.wait_for_function("(old) => !old.isConnected", arg=old)
        box(first, "cumsum").click()
        expect(first.locator(".jv-value")).to_contain_text("-6")
        expect_live(second)

        page.reload()
        expect_live(first)


def test_marimos_export_has_the_saved_view(page, tmp_path, marimo_file):
    run(tmp_path, f"marimo export html {marimo_file} -o app.html")
    front_end = files("marimo") / "_static"
    cut_off_internet(page)
    page.route(
        re.compile("@marimo-team/frontend"),
        lambda route: route.fulfill(
            path=front_end / route.request.url.partition("/dist/")[2],
            headers={"Access-Control-Allow-Origin": "*"},
        ),
    )
    page.goto((tmp_path / "app.html").as_uri())

    expect_saved(page.locator(".jv-root").first)


def write_notebook(path, *cells):
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(document, path)


CELLS = (f"{TRACE}%load_ext jitviz\nt", "%%trace\ny = np.tanh(np.ones(2))")


def test_voila_has_live_views_that_other_widgets_follow(page, tmp_path):
    follower = (
        "import ipywidgets\nlabel = ipywidgets.Label()\n"
        "ipywidgets.dlink((jv.show(t), 'selection'), (label, 'value'), 'Selected: {}'.format)\n"
        "label"
    )
    write_notebook(tmp_path / "app.ipynb", *CELLS, follower)
    cut_off_internet(page)
    with serving(tmp_path, "voila app.ipynb --no-browser --Voila.ip=127.0.0.1 --theme=dark") as url:
        page.goto(url)
        views = page.locator(".jv-root")
        expect_live(views.first)
        expect(page.get_by_text("Selected: [1]")).to_be_visible()
        box(views.nth(1), "tanh").click()
        expect(views.nth(1).locator(".jv-value")).to_contain_text("0.76")
        assert is_dark(views.first)


@pytest.fixture(scope="package")
def exported(tmp_path_factory):
    """A folder with a notebook that has run, with the widgets' state in it."""
    folder = tmp_path_factory.mktemp("exported")
    write_notebook(folder / "run.ipynb", *CELLS)
    run(folder, "nbconvert run.ipynb --execute --inplace")
    return folder


def test_nbconverts_html_shows_the_widgets_and_does_not_wait_for_a_kernel(page, exported):
    run(exported, "nbconvert run.ipynb --to html --output widgets")
    cut_off_internet(page, COPIES)
    page.goto((exported / "widgets.html").as_uri())

    expect_saved(page.locator(".jv-root").first)
    expect(box(page.locator(".jv-root").nth(1), "tanh")).to_be_visible()


def test_without_the_widgets_state_it_shows_pictures(page, exported):
    document = nbformat.read(exported / "run.ipynb", 4)
    del document.metadata["widgets"]  # as JupyterLab saves it
    nbformat.write(document, exported / "plain.ipynb")
    run(exported, "nbconvert plain.ipynb --to html")
    cut_off_internet(page)
    page.goto((exported / "plain.html").as_uri())

    widths = page.locator(".jp-RenderedSVG img").evaluate_all("(all) => all.map((i) => i.width)")
    assert len(widths) == 2 and min(widths) > 50


@pytest.mark.also_firefox
def test_our_exporter_needs_no_internet(page, exported):
    run(exported, "nbconvert run.ipynb --to html_jitviz --theme dark --output whole")
    cut_off_internet(page)
    page.goto((exported / "whole.html").as_uri())

    views = page.locator(".jv-root")
    expect_saved(views.first)
    expect(box(views.nth(1), "tanh")).to_be_visible()
    assert is_dark(views.first)
    assert not [url for url in page.urls if url.startswith("http") and "widget" in url]


# Both load ipywidgets' style sheet, which defines Jupyter's light colours whatever their theme.
@pytest.mark.parametrize(
    "variables",
    [
        "--vscode-editor-background: #1f1f1f; --vscode-editor-foreground: #ccc",
        "--colab-primary-surface-color: #383838; --colab-primary-text-color: #d5d5d5",
    ],
    ids=["vscode", "colab"],
)
def test_a_hosts_own_dark_colours_win_over_jupyters_light_ones(show_offline, page, variables):
    view = show_offline(jv.trace(np.sin, np.ones(2)))
    assert not is_dark(view)

    light = "--jp-layout-color1: white; --jp-ui-font-color0: black"
    page.add_style_tag(content=f":root {{ {light}; {variables} }}")

    assert is_dark(view)
