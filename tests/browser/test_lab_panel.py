"""The JupyterLab extension's side panel, tabs and commands."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import PANEL

STATUS = f"{PANEL}.sessionContext.session.kernel.status"

# The cell waits in `outer.inner` until the test makes a file.
GATED = """\
import pathlib, time
def inner(x, gate):
    x = np.sin(x)
    while not pathlib.Path(gate).exists():
        time.sleep(0.02)
    return x
def outer(x, gate):
    return np.cos(inner(x, gate))
x = np.ones(3)"""

ONE_OF_EACH = """\
def double(x):
    return np.tanh(x) * 2
t = jv.trace(double, np.ones(3, np.float32))
with jv.watch() as w:
    for _ in w.each(range(3)):
        float(np.exp(jv.lazy.array(np.ones(4))).sum())
class Net:
    def forward(self, x):
        return -x
net = jv.trace_module(Net(), {'forward': np.ones(3)})
low = jv.lower(t)
cluster = jv.rpc.connect(workers=1, threads=1, timeout=120)
cluster.deploy(t)(np.ones(3, np.float32));"""


def open_panel(page):
    page.locator(".jp-SideBar").get_by_title("jitviz").click()
    return page.locator("#jitviz-panel")


def row(panel, name):
    title = panel.page.locator(".jv-title", has_text=re.compile(f"^{re.escape(name)}$"))
    return panel.locator(".jv-lab-row", has=title)


def shown_tab(page):
    return page.locator(".jv-lab-tab:visible")


def run_from_palette(page, label):
    page.keyboard.press("ControlOrMeta+Shift+C")
    page.locator(".lm-CommandPalette-input").fill(label)
    page.locator(".lm-CommandPalette-item", has_text=label).click()


@pytest.mark.also_firefox
def test_the_panel_and_a_tab_answer_while_a_cell_runs(notebook):
    page, name = notebook.page, notebook.path.stem
    notebook.run(GATED)
    cell = notebook.add(
        f"%%trace t\nwith jv.scope('<b>first</b>'):\n    y = outer(x, '{name}-0')\n"
        f"y = inner(y, '{name}-1')"
    )
    notebook.start(cell)

    panel = open_panel(page)
    running = row(panel, "t")
    scopes = running.locator(".jv-lab-scopes .jv-mono")
    expect(scopes).to_have_text(["<b>first</b>", "outer", "inner"])
    expect(running).to_contain_text("2 nodes")
    running.click()
    count = shown_tab(page).locator(".jv-node-count")
    expect(count).to_have_text("2 nodes")

    notebook.path.with_name(f"{name}-0").touch()
    expect(scopes).to_have_text(["inner"])
    expect(running).to_contain_text("4 nodes")
    expect(count).to_have_text("4 nodes")
    expect(notebook.cell(cell).locator(".jp-InputPrompt")).to_contain_text("*")
    assert page.evaluate(STATUS) == "busy"

    notebook.path.with_name(f"{name}-1").touch()
    notebook.finish()
    expect(row(panel, "t")).to_contain_text(f"{notebook.evaluate('len(t.graph)')} nodes")
    expect(panel.locator(".jv-live")).to_have_count(0)
    expect(shown_tab(page).locator(".jv-verdict")).to_have_text("Replays")
    page.wait_for_function(f"{STATUS} === 'idle'")


def test_polling_leaves_the_running_cell_alone(notebook):
    panel, gate = open_panel(notebook.page), f"{notebook.path.stem}-gate"
    notebook.run(GATED + "\nimport matplotlib.pyplot as plt\nplt.close(plt.figure())")
    cell = notebook.add(
        f"plt.plot([1, 2])\nt = jv.trace(outer, (x, '{gate}'))\nlines = len(plt.gca().lines)"
    )
    notebook.start(cell)
    row(panel, "outer").click()
    expect(shown_tab(notebook.page).locator(".jv-node-count")).to_be_visible()
    notebook.path.with_name(gate).touch()
    notebook.finish()

    assert notebook.evaluate("lines") == 1
    assert ["image/png" in output["data"] for output in notebook.outputs(cell)] == [True]


def test_every_kind_of_object_is_listed_and_opens_as_a_tab(notebook):
    page, panel = notebook.page, open_panel(notebook.page)
    expect(panel).to_contain_text("Nothing is traced yet")
    notebook.run(ONE_OF_EACH)

    kernels = notebook.evaluate("len(low.kernels())")
    for group, name, counter, kind in [
        ("Traces", "t", "3 nodes", "trace"),
        ("Tries", "w", "3 steps", "trie"),
        ("Modules", "net", "forward", "module"),
        ("Lowered modules", "low", f"{kernels} kernels", "lowered"),
        ("Clusters", "cluster", "1 worker", "cluster"),
    ]:
        entry = row(panel.get_by_role("region", name=group), name)
        expect(entry).to_contain_text(counter)
        entry.click()
        view = shown_tab(page).locator(f".jv-root[data-kind={kind}]")
        expect(view.locator(".jv-toolbar").first).to_be_visible()
        expect(view.get_by_text("jitviz cannot show this")).to_have_count(0)
    expect(notebook.cell(0)).to_be_visible()
    expect(panel.locator(".jv-lab-row .jv-title")).to_have_text(["t", "w", "net", "low", "cluster"])

    panel.get_by_text("Trie counters").click()
    cached = notebook.evaluate("jv.lazy.counters()['CachedCompile']")
    expect(panel.get_by_text(f"CachedCompile{cached}", exact=True)).to_be_visible()
    notebook.run("cluster.close()")
    expect(row(panel, "cluster")).to_contain_text("closed")


def test_the_panel_keeps_nothing_alive(notebook):
    panel = open_panel(notebook.page)
    notebook.run("runs = {'old': jv.trace(np.sin, np.ones(2)), 7: jv.trace(np.cos, np.ones(2))}")
    expect(row(panel, "runs[7]")).to_be_visible()
    row(panel, "runs['old']").click()
    expect(shown_tab(notebook.page)).to_contain_text("sin")

    notebook.run("import gc, weakref\nold = weakref.ref(runs.pop('old'))")
    notebook.page.locator(".lm-TabBar-tab", has_text="runs['old']").click(button="middle")

    notebook.wait_until("gc.collect() >= 0 and old() is None")
    expect(panel.locator(".jv-lab-row")).to_have_count(1)


def test_a_tab_lets_go_of_a_deleted_variable_and_follows_its_next_object(notebook):
    panel, tab = open_panel(notebook.page), shown_tab(notebook.page)
    notebook.run("t = jv.trace(np.sin, np.ones(2))\nt")
    row(panel, "t").click()
    expect(tab.locator(".jv-world")).to_contain_text("sin")

    notebook.run("del t")
    expect(tab).to_have_text("The kernel has no t to show. Run the cell that makes it.")
    notebook.run("t = jv.trace(np.tanh, np.ones(2))")
    expect(tab.locator(".jv-world")).to_contain_text("tanh")


@pytest.mark.parametrize("head", ["%%watch w\nif True:", "with jv.watch() as w:"])
def test_a_cell_that_runs_again_replaces_its_watch_in_the_panel(notebook, head):
    panel = open_panel(notebook.page)
    notebook.run("runs, kept = iter(range(1, 5)), []")
    cell = notebook.add(
        f"{head}\n    for _ in w.each(range(next(runs))):\n        -jv.lazy.array(1.0)\n"
        "kept = kept or [w]\nw"
    )
    for _ in range(4):
        notebook.run(cell)

    expect(row(panel, "w")).to_contain_text("4 steps")
    expect(panel.locator(".jv-lab-row .jv-title")).to_have_text(["w", "kept[0]"])


def test_the_panel_and_tabs_follow_a_restart(notebook):
    page, panel = notebook.page, open_panel(notebook.page)
    notebook.run("t = jv.trace(np.sin, np.ones(2))\nlost = jv.trace(np.exp, np.ones(2))")
    row(panel, "t").click()
    expect(shown_tab(page).locator(".jv-world")).to_contain_text("sin")

    notebook.kernel("restart")
    expect(panel).to_contain_text("Nothing is traced yet")
    expect(shown_tab(page)).to_contain_text("The kernel has no t")
    notebook.run(0)
    notebook.run("t = jv.trace(np.tanh, np.ones(2))")
    expect(panel.locator(".jv-lab-row .jv-title")).to_have_text(["t"])
    expect(shown_tab(page).locator(".jv-world")).to_contain_text("tanh")

    notebook.kernel("shutdown")
    expect(panel).to_contain_text("no running kernel")
    expect(shown_tab(page).locator(".jv-world")).to_contain_text("tanh")


def test_the_panel_follows_the_active_notebook(notebook):
    page, panel = notebook.page, open_panel(notebook.page)
    notebook.run("first = jv.trace(np.sin, np.ones(2))")
    names = panel.locator(".jv-lab-row .jv-title")
    expect(names).to_have_text(["first"])

    page.evaluate(
        """async (code) => {
            const args = {kernelName: 'python3'};
            window.other = await jupyterapp.commands.execute('notebook:create-new', args);
            await other.sessionContext.ready;
            await other.sessionContext.session.kernel.requestExecute({code}).done;
        }""",
        "import numpy, jitviz\nsecond = jitviz.trace(numpy.cos, numpy.ones(2))",
    )
    expect(names).to_have_text(["second"])
    page.locator(".lm-DockPanel-tabBar").get_by_text(notebook.path.name).click()
    expect(names).to_have_text(["first"])
    expect(panel).to_contain_text(notebook.path.name)
    page.evaluate("other.sessionContext.shutdown()")


def test_a_tab_shares_the_widgets_selection_and_shows_values(notebook):
    page = notebook.page
    view = notebook.run("t = jv.trace(lambda x: np.cumsum(-x), np.arange(4.0))\nt")
    run_from_palette(page, "Open the Newest jitviz Trace as a Tab")
    tab = shown_tab(page)

    tab.locator(".jv-box", has_text="negative").click()
    expect(tab.locator(".jv-value")).to_contain_text("-1.5")
    expect(view.locator(".jv-box.jv-current")).to_have_text("negative")
    notebook.run("jv.show(t).selection = [2]")
    expect(tab.locator(".jv-box.jv-current")).to_contain_text("cumsum")


def test_an_output_opens_as_a_tab_that_follows_its_cell(notebook):
    notebook.run("ops = iter([np.sin, np.tanh])")
    cell = notebook.add("jv.trace(next(ops), np.ones(2))")
    notebook.run(cell)

    notebook.cell(cell).get_by_role("button", name="Open as tab").click()
    tab = shown_tab(notebook.page)
    expect(tab.locator(".jv-world")).to_contain_text("sin")
    assert tab.bounding_box()["x"] > notebook.cell(cell).bounding_box()["x"] + 200
    notebook.run(cell)
    expect(tab.locator(".jv-world")).to_contain_text("tanh")


def test_the_layout_comes_back_after_a_reload(notebook, lab):
    page = notebook.page
    run_from_palette(page, "Show the jitviz Panel")
    notebook.run("t = jv.trace(np.sin, np.ones(2))\njv.trace(np.tanh, np.ones(2)).save('kept.jvt')")
    notebook.run("jv.trace(np.exp, np.ones(2))")
    notebook.save()
    run_from_palette(page, "Open the Cell's jitviz View as a Tab")
    notebook.command("docmanager:open", path="kept.jvt")
    row(page.locator("#jitviz-panel"), "t").click()
    workspace = re.search(r"workspaces/(\w+)", page.url)[1]
    page.evaluate(
        """(workspace) => setInterval(async () => {
            const {data} = await jupyterapp.serviceManager.workspaces.fetch(workspace);
            window.saved = data['layout-restorer:data']?.main.current ?? '';
        }, 200)""",
        workspace,
    )
    page.wait_for_function("""window.saved?.includes('"t"')""")
    page.goto(f"{lab.address}/lab/workspaces/{workspace}")

    expect(row(page.locator("#jitviz-panel"), "t")).to_be_visible()
    for label, op in [("t", "sin"), ("View of [3]", "exp"), ("kept.jvt", "tanh")]:
        page.locator(".lm-DockPanel-tabBar").get_by_text(label, exact=True).click()
        expect(shown_tab(page).locator(".jv-box", has_text=op)).to_be_visible()
