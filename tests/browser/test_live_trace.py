"""`%%trace` in real JupyterLab, on a real kernel."""

import re

import pytest
from playwright.sync_api import expect

# The cell goes on by one step each time the test makes a file, so nothing hangs on timing.
STEPPING = """\
import pathlib, time
def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)
def inner(x):
    return np.tanh(np.sin(x) + 1.0) * np.cos(x)
def step(x, gate):
    x = inner(x)
    wait_for(gate)
    return np.exp(-x)
x = np.ones(3)"""


class Gates:
    def __init__(self, notebook):
        self.notebook = notebook
        notebook.run(STEPPING)
        self.cell = notebook.add(
            "%%trace t\n"
            "y = inner(x)\n"
            "for gate in range(3):\n"
            f"    y = step(y, f'{notebook.path.stem}-{{gate}}')"
        )

    def start(self):
        view = self.notebook.start(self.cell)
        expect(view.locator(".jv-node-count")).to_have_text("11 nodes")
        return view

    def open(self, *gates):
        for gate in gates:
            self.notebook.path.with_name(f"{self.notebook.path.stem}-{gate}").touch()


@pytest.mark.also_firefox
def test_the_graph_grows_while_the_cell_runs_and_keeps_the_users_place(notebook):
    gates = Gates(notebook)
    view = gates.start()
    prompt = notebook.cell(gates.cell).locator(".jp-InputPrompt")
    expect(view.get_by_label("Open scopes")).to_contain_text("step")

    view.get_by_role("button", name="Open inner").first.click()
    tanh = view.locator(".jv-box", has_text="tanh")
    tanh.click()
    view.get_by_role("button", name="Zoom in").click()
    expect(view.locator(".jv-marked")).to_contain_text("np.tanh(np.sin(x) + 1.0)")

    def place():
        corner, origin = tanh.bounding_box(), view.locator(".jv-viewport").bounding_box()
        return [corner["x"] - origin["x"], corner["y"] - origin["y"], corner["width"]]

    before = place()
    for gate, count in enumerate(["18 nodes", "25 nodes"]):
        gates.open(gate)
        expect(view.locator(".jv-node-count")).to_have_text(count)
        expect(prompt).to_contain_text("*")
    view.get_by_role("searchbox").focus()
    gates.open(2)
    notebook.finish()

    expect(view.locator(".jv-verdict")).to_have_text("Replays")
    expect(notebook.cell(gates.cell).locator(".jv-root")).to_have_count(1)
    expect(tanh).to_have_class(re.compile("jv-current"))
    expect(view.get_by_role("searchbox")).to_be_focused()
    assert place() == pytest.approx(before, abs=2)
    notebook.wait_until("[t.graph.nodes[n].op for n in jv.show(t).selection] == ['numpy.tanh']")


@pytest.mark.also_firefox
def test_open_search_click_and_select_both_ways(notebook):
    notebook.run(
        "import torch\nfrom tests.browser.programs import Stack\n"
        "model, x = Stack(), torch.ones(5, 3)\n"
        "model.head = torch.nn.Sequential()\nmodel.head.add_module('<b>x</b>', torch.nn.Tanh())"
    )
    view = notebook.run("%%trace t\nwith torch.no_grad():\n    y = model(x)")
    expect(view.locator(".jv-world")).to_contain_text("head")

    view.get_by_role("button", name="Open blocks.0–11").click()
    view.locator('.jv-box[data-scope="model.blocks.1"]').click()
    in_block = "t.to_frame().scope.str.match(r'model.blocks.1($|\\.)').pipe(lambda s: s[s].index)"
    notebook.wait_until(f"jv.show(t).selection == list({in_block})")

    view.get_by_role("searchbox").fill("<b>")
    view.get_by_role("option").first.click()
    expect(view.locator(".jv-box.jv-current")).to_contain_text("<b>x</b>")
    notebook.wait_until("jv.show(t).selection == [len(t.graph) - 1]")

    notebook.run(
        "relus = [node.id for node in t.graph if 'relu' in node.op]\n"
        "jv.show(t).selection = [relus[4]]"
    )
    expect(view.locator(".jv-box.jv-current .jv-name")).to_have_text("relu")
    expect(view.locator(".jv-crumbs")).to_contain_text("blocks.4")

    view.locator(".jv-box.jv-current").click()
    notebook.page.keyboard.press("ArrowDown")
    expect(view.locator(".jv-box.jv-current")).to_have_attribute(
        "data-scope", "model.blocks.4.down"
    )

    paper = "(root) => getComputedStyle(root).backgroundColor"
    light = view.evaluate(paper)
    notebook.set_theme("Dark")
    dark = view.evaluate(paper)
    notebook.set_theme("Light")
    assert (light, dark) == ("rgb(255, 255, 255)", "rgb(33, 33, 33)")
    assert all(url.startswith(("http://127.0.0.1", "blob:", "data:")) for url in notebook.page.urls)


@pytest.mark.also_firefox
def test_a_selected_node_shows_its_value(notebook):
    notebook.run("x = np.arange(2 * 30 * 20.0).reshape(2, 30, 20)")
    view = notebook.run("%%trace t\ny = -x\nz = x + 1")
    value = view.locator(".jv-value")

    view.locator(".jv-box", has_text="negative").click()
    expect(value).to_contain_text("-599.5 ± 346.4")
    expect(value.get_by_label("Histogram").locator("rect")).to_have_count(40)
    value.get_by_label("Heat map").click(position={"x": 2, "y": 2})
    expect(value.locator("td").nth(1)).to_have_text("-1")
    value.get_by_label("Axis 0").fill("1")
    expect(value.locator("td").nth(1)).to_have_text("-601")

    scoped = notebook.run(
        "def twice(x):\n    return x + 1 + x\njv.trace(lambda x: twice(x) - twice(x), x)"
    )
    scoped.locator('.jv-box[data-scope="twice"]').first.click()
    expect(scoped.locator(".jv-value")).to_contain_text("1200 ± 692.8")

    notebook.run("x += 1")
    view.locator(".jv-box", has_text="add").click()
    expect(value).to_contain_text("keep=")


def test_an_interrupt_keeps_the_graph_so_far(notebook):
    gates = Gates(notebook)
    view = gates.start()

    notebook.kernel("interrupt")
    notebook.finish()

    expect(view.get_by_role("alert")).to_contain_text("KeyboardInterrupt")
    expect(view.locator(".jv-box.jv-current")).to_have_attribute("data-node", "10")
    assert notebook.evaluate("type(x).__name__") == "ndarray"


def test_a_kernel_restart_in_mid_run_is_reported(notebook):
    view = Gates(notebook).start()

    notebook.kernel("restart")

    expect(view).to_contain_text("The kernel stopped")
    expect(view.locator(".jv-node-count")).to_have_text("11 nodes")


def test_a_page_reload_in_mid_run_recovers(notebook):
    gates = Gates(notebook)
    view = gates.start()
    notebook.save()

    notebook.page.reload()
    expect(notebook.cell(gates.cell)).to_be_visible()
    gates.open(0, 1, 2)

    expect(view.locator(".jv-node-count")).to_have_text("27 nodes")
    expect(view.locator(".jv-verdict")).to_have_text("Replays")


RERUN = """async (times) => {
    window.roots ??= [];
    for (let run = 0; run < times; run++) {
        await jupyterapp.commands.execute('notebook:run-cell');
        const root = document.querySelector('.jv-root');
        if (root) roots.push(new WeakRef(root));
    }
}"""
KERNEL_HOLDS = """\
import comm, gc, threading
def holds():
    gc.collect()
    kinds = [type(item).__name__ for item in gc.get_objects()]
    counts = [kinds.count(kind) for kind in ("Trace", "Node", "LiveView", "Layout", "GraphTable")]
    return [len(comm.get_comm_manager().comms), *counts]
x = np.ones(3)"""


def test_two_hundred_reruns_leak_nothing_and_the_code_is_sent_once(notebook):
    page = notebook.page
    devtools = page.context.new_cdp_session(page)
    notebook.run(KERNEL_HOLDS)
    view = notebook.run("%%trace\ny = np.sin(x)")
    expect(view.locator(".jv-verdict")).to_be_visible()
    before = notebook.evaluate("holds()")

    page.evaluate(RERUN, 200)

    expect(view.locator(".jv-verdict")).to_be_visible()
    notebook.wait_until("'jitviz-views' not in [thread.name for thread in threading.enumerate()]")
    assert notebook.evaluate("holds()") == before
    widgets = "__import__('ipywidgets').Widget.get_manager_state()['state'].values()"
    assert notebook.evaluate(f"sum(len(str(state)) > 20_000 for state in {widgets})") == 1
    assert page.evaluate("roots.length") > 20
    for _ in range(60):
        devtools.send("HeapProfiler.collectGarbage")
        living = page.evaluate("new Set(roots.map((root) => root.deref()).filter(Boolean)).size")
        if living <= 2:
            break
        page.wait_for_timeout(500)
    assert living <= 2


def test_a_trace_past_its_limit_says_so_while_the_cell_runs_on(notebook):
    notebook.run("import jitviz.capture.recorder\njitviz.capture.recorder.MAX_NODES = 10")
    gates = Gates(notebook)
    view = gates.start()

    expect(view.locator(".jv-notice")).to_contain_text("limit of 10 nodes")
    gates.open(0, 1, 2)
    notebook.finish()

    expect(view.locator(".jv-verdict")).to_have_text("Does not replay")
    expect(view.locator(".jv-node-count")).to_have_text("11 nodes")
    expected = "np.exp(-inner(np.exp(-inner(np.exp(-inner(inner(x)))))))"
    assert notebook.evaluate(f"type(y) is np.ndarray and np.array_equal(y, {expected})")
