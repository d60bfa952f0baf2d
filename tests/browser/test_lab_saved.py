"""Views with no kernel: reopened notebooks, and files opened from the file browser."""

import base64
import gzip
import json
import re
import shutil

import nbformat
import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import jitviz as jv
from jitviz.views import feed_of, stored
from tests.browser.lab import PANEL, ROOT
from tests.browser.test_lab_panel import run_from_palette
from tests.browser.test_lab_source import MODEL, expect_selected, go_to_source

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def home(lab, page, request):
    """JupyterLab with its file browser in a new folder, which this gives."""
    folder = lab.files / re.sub(r"\W", "_", request.node.name)
    folder.mkdir()
    page.goto(f"{lab.address}/lab/workspaces/{folder.name}/tree/{folder.name}?token={lab.token}")
    expect(page.locator(".jp-BreadCrumbs")).to_contain_text(folder.name)
    page.evaluate("jupyterapp.restored.then(() => null)")
    return folder


def double_click(page, name):
    page.evaluate("jupyterapp.commands.execute('filebrowser:refresh').then(() => null)")
    page.locator(".jp-DirListing-item", has_text=name).dblclick()
    return page.locator(".jv-lab-tab:visible")


def open_without_kernel(page, path):
    page.evaluate(
        """(path) => jupyterapp.commands.execute('docmanager:open', {
            path, kernelPreference: {shouldStart: false, canStart: false},
        }).then((panel) => panel.context.ready)""",
        path,
    )
    return page.locator(".jp-Cell .jv-root:not(.jv-lab-notice)")


def explore(view):
    view.get_by_role("button", name="Fold model").click()
    expect(view.locator(".jv-box", has_text="tanh")).to_have_count(0)
    view.get_by_role("searchbox").fill("tanh")
    view.get_by_role("option").first.click()
    expect(view.locator(".jv-box.jv-current")).to_have_text("tanh")
    expect(view.locator(".jv-marked")).to_contain_text("return np.tanh(x)")


@pytest.mark.parametrize("trusted", [True, False])
def test_save_shut_down_reopen_and_explore(notebook, lab, trusted):
    page = notebook.page
    notebook.run(MODEL + "x = np.ones(2)")
    expect(notebook.run("%%trace\ny = -model(x)").locator(".jv-verdict")).to_be_visible()
    notebook.save()
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    page.evaluate(f"{PANEL}.dispose()")
    if not trusted:  # any change breaks the signature
        document = json.loads(notebook.path.read_text(encoding="utf-8"))
        document["metadata"]["from"] = "elsewhere"
        notebook.path.write_text(json.dumps(document))

    page.goto(f"{lab.address}/lab/workspaces/{notebook.path.stem}")
    page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
    view = open_without_kernel(page, notebook.path.name)

    explore(view)
    go_to_source(view, "sin")
    expect_selected(page, "x = np.sin(x)")
    assert page.evaluate(f"{PANEL}.model.cells.get(2).trusted") == trusted
    assert notebook.path.name not in [session["path"] for session in lab.api("sessions")]


def test_a_large_view_that_completes_after_its_cell_is_saved_whole(notebook):
    notebook.run("import numpy as np\nx = np.ones(2)")
    expect(notebook.run("%%trace\ny = -x").locator(".jv-verdict")).to_be_visible()
    notebook.save()  # so the kernel knows that the extension asks for outputs

    view = notebook.run("%%trace\ny = x\nfor _ in range(4000): y = np.sin(y)")
    notebook.save()

    outputs = json.loads(notebook.path.read_text(encoding="utf-8"))["cells"][-1]["outputs"]
    packed = base64.b64decode(outputs[0]["data"][stored.STORED_MIME]["data"])
    saved = json.loads(gzip.decompress(packed))
    assert (saved["run"]["running"], len(saved["graph"]["call"])) == (False, 4001)
    expect(view.locator(".jv-verdict")).to_be_visible()


@pytest.mark.also_firefox
def test_an_output_stays_usable_when_its_kernel_is_shut_down(notebook):
    notebook.run(MODEL + "x = np.ones(2)")
    view = notebook.run("%%trace\ny = -model(x)")
    expect(view.locator(".jv-verdict")).to_be_visible()

    notebook.kernel("shutdown")

    explore(view)


def test_what_a_notebook_stores_never_runs(home, page):
    script = "<img src=x onerror='window.ran = true'>"
    with jv.tracing() as trace, jv.scope(script):
        np.sin(trace.input(np.ones(2)))
    good = feed_of(trace).read()[0]
    handlers = {"onmouseover": "window.ran = true", "style": "display: block; height: 300px"}
    outputs = [
        stored.pack("trace", good),
        stored.pack("trace", good | {"notices": [handlers, "shown"]}),
        stored.pack(script, good),
        stored.pack("trace", good) | {"data": script},
        stored.pack("trace", good) | {"version": 99},
    ]
    widget = {WIDGET_MIME: {"model_id": "gone", "version_major": 2}}
    document = nbformat.v4.new_notebook()
    for output in outputs:
        shown = nbformat.v4.new_output("display_data", {stored.STORED_MIME: output} | widget)
        document.cells.append(nbformat.v4.new_code_cell("", outputs=[shown]))
    nbformat.write(document, home / "hostile.ipynb")

    open_without_kernel(page, f"{home.name}/hostile.ipynb")

    texts = ["<img src=x", "shown", "no view of kind", "damaged", "upgrade jitviz"]
    for index, text in enumerate(texts):
        expect(page.locator(".jp-Cell").nth(index)).to_contain_text(text)
    expect(page.locator(".jp-Cell :is(img[src=x], [onmouseover])")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_a_double_click_opens_a_trace_and_reload_reads_it_again(home, page, lab):
    (home / "net.py").write_text("import numpy as np" + MODEL, encoding="utf-8")
    namespace = {}
    exec(compile((home / "net.py").read_bytes(), str(home / "net.py"), "exec"), namespace)
    path = home / "run #1 é.JVT"
    jv.trace(lambda x: -namespace["model"](x), np.ones(2)).save(path)
    before, kernels = path.read_bytes(), lab.api("kernels")

    view = double_click(page, path.name)
    explore(view)
    page.keyboard.press("ControlOrMeta+S")
    assert path.read_bytes() == before
    assert not list(home.glob(".ipynb_checkpoints/*"))
    assert lab.api("kernels") == kernels

    jv.trace(lambda x: namespace["model"](x).cumsum(), np.ones(2)).save(path)
    page.evaluate("jupyterapp.commands.execute('docmanager:reload').then(() => null)")
    expect(view.locator(".jv-world")).to_contain_text("cumsum")
    go_to_source(view, "tanh")
    expect_selected(page, "return np.tanh(x)")


def test_a_double_click_opens_an_onnx_model_without_its_weights(home, page):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        net (float[batch, 300] x) => (float[batch, 300] y) { z = Mul(x, w)  y = Softmax(z) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, "float32"), "w"))
    onnx.save(model, home / "model.onnx", save_as_external_data=True, location="weights")
    (home / "weights").unlink()

    view = double_click(page, "model.onnx")

    view.locator(".jv-box", has_text="Softmax").click()
    expect(view.locator(".jv-side")).to_contain_text("batch")


@pytest.mark.also_firefox
def test_the_palette_opens_a_file_of_any_name(home, page):
    shutil.copy(ROOT / "tests/importers/lazy/steady.dot", home / "dump.txt")

    run_from_palette(page, "Open a Trace or ONNX File")
    page.locator(".jp-Dialog input").fill(f"{home.name}/dump.txt")
    page.keyboard.press("Enter")

    expect(page.locator(".jv-lab-tab .jv-root[data-kind=trie]")).to_contain_text("aten")


def test_a_mistyped_path_is_told(home, page):
    run_from_palette(page, "Open a Trace or ONNX File")
    page.locator(".jp-Dialog input").fill("modle.onnx")
    page.keyboard.press("Enter")

    expect(page.locator(".jp-Dialog")).to_contain_text("Cannot open modle.onnx. There is no such")


def test_a_bad_file_is_refused_with_its_cause(home, page):
    jv.trace(np.sin, np.ones(2)).save(home / "cut.jvt")
    (home / "cut.jvt").write_bytes((home / "cut.jvt").read_bytes()[:-20])
    (home / "pointer.onnx").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    )
    (home / "empty.onnx").touch()

    for name, cause in [
        ("cut.jvt", "truncated"),
        ("pointer.onnx", "LFS"),
        ("empty.onnx", "is empty"),
    ]:
        alert = double_click(page, name).get_by_role("alert")
        expect(alert).to_contain_text(cause)
        expect(alert).to_contain_text(f"{home.name}/{name}")
