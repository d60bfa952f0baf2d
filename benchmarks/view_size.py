"""The view of 100,000 nodes against that of 1,000, in real JupyterLab."""

from statistics import median

from benchmarks.measure import report
from benchmarks.notebook import open_notebook, time_first_picture

ROUNDS = 5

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
    with open_notebook(setup) as notebook:
        page, cell = notebook.page, notebook.add("t")
        for name, program in [("in scopes", "scoped_chain"), ("flat", "flat_chain")]:
            small = measure(notebook, cell, f"{program}(1_000)")
            page.evaluate("tasks.length = 0")
            large = measure(notebook, cell, f"{program}(100_000)")
            actions = [("first picture", 3), ("opening", 2), ("searching", 2)]
            for (action, limit), few, many in zip(actions, small, large, strict=True):
                what = f"{action}, 100,000 nodes {name} ({many:.0f} ms) over 1,000 ({few:.0f} ms)"
                report(what, many / few, at_most=limit)
            longest = page.evaluate("Math.max(0, ...tasks)")
            report(f"longest pause of the page, 100,000 nodes {name}", longest, unit=" ms")
