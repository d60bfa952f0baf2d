"""The view of 100,000 nodes against that of 1,000, in real JupyterLab."""

import tempfile
from statistics import median

from benchmarks.measure import report
from tests.browser.lab import chromium, jupyter_lab, new_page

ROUNDS = 5

# Each action is timed in the page, up to the frame that shows its result.
WATCH = """() => {
    window.painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    window.tasks = [];
    const note = (list) => tasks.push(...list.getEntries().map((task) => task.duration));
    new PerformanceObserver(note).observe({type: 'longtask'});
}"""
FIRST_PICTURE = """async (index) => {
    const cell = document.querySelectorAll('.jp-Notebook .jp-Cell')[index];
    jupyterapp.shell.currentWidget.content.activeCellIndex = index;
    await jupyterapp.commands.execute('notebook:clear-cell-output');
    await painted();
    const start = performance.now();
    jupyterapp.commands.execute('notebook:run-cell');
    while (!cell.querySelector(window.picture)) {
        if (performance.now() - start > 60_000) throw new Error(`no picture: ${cell.innerText}`);
        await painted();
    }
    await painted();
    return performance.now() - start;
}"""
OPEN = """async (root) => {
    await painted();
    const start = performance.now();
    root.querySelector('.jv-box .jv-toggle').click();
    await painted();
    return performance.now() - start;
}"""
SEARCH = """async (root) => {
    await painted();
    const input = root.querySelector('.jv-search input');
    const start = performance.now();
    input.value = 'tanh';
    input.dispatchEvent(new Event('input'));
    await painted();
    return performance.now() - start;
}"""


def time_first_picture(notebook, cell, selector=".jv-box"):
    """Milliseconds from running a cell until something matches `selector` in its output."""
    notebook.page.evaluate("(selector) => (window.picture = selector)", selector)
    return notebook.page.evaluate(FIRST_PICTURE, cell)


def measure(notebook, cell, program):
    notebook.run(f"t = {program}")
    times = []
    for _ in range(ROUNDS):
        # Every round starts with nothing encoded.
        notebook.evaluate("jv.show(t).close()")
        picture = time_first_picture(notebook, cell)
        view = notebook.cell(cell).locator(".jv-root")
        times.append((picture, view.evaluate(OPEN), view.evaluate(SEARCH)))
    return [median(column) for column in zip(*times, strict=True)]


def main():
    setup = "import jitviz as jv\nfrom tests.browser.programs import flat_chain, scoped_chain"
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab(folder) as lab,
        chromium() as browser,
        new_page(browser) as page,
        lab.notebook(page, [setup, "t"]) as notebook,
    ):
        notebook.run(0)
        page.evaluate(WATCH)
        for name, program in [("in scopes", "scoped_chain"), ("flat", "flat_chain")]:
            small = measure(notebook, 1, f"{program}(1_000)")
            page.evaluate("tasks.length = 0")
            large = measure(notebook, 1, f"{program}(100_000)")
            actions = [("first picture", 3), ("opening", 2), ("searching", 2)]
            for (action, limit), few, many in zip(actions, small, large, strict=True):
                what = f"{action}, 100,000 nodes {name} ({many:.0f} ms) over 1,000 ({few:.0f} ms)"
                report(what, many / few, at_most=limit)
            longest = page.evaluate("Math.max(0, ...tasks)")
            report(f"longest pause of the page, 100,000 nodes {name}", longest, unit=" ms")
