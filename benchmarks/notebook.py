"""Real JupyterLab for the benchmarks of views."""

import tempfile
from contextlib import contextmanager

from tests.browser.lab import chromium, jupyter_lab, new_page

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


@contextmanager
def open_notebook(setup):
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab(folder) as lab,
        chromium() as browser,
        new_page(browser) as page,
        lab.notebook(page, [setup]) as notebook,
    ):
        notebook.run(0)
        page.evaluate(WATCH)
        yield notebook


def time_first_picture(notebook, cell, selector=".jv-box"):
    """Milliseconds from running a cell until something matches `selector` in its output."""
    notebook.page.evaluate("(selector) => (window.picture = selector)", selector)
    return notebook.page.evaluate(FIRST_PICTURE, cell)
