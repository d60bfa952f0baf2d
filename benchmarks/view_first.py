"""From running a cell to GPT-2's interactive graph in real JupyterLab, beside torchvista."""

from statistics import median

from benchmarks.measure import report
from benchmarks.notebook import open_notebook, time_first_picture

ROUNDS = 5

SETUP = """\
import torch
import torchvista
from benchmarks import models
%load_ext jitviz
gpt2, ids = models.load("GPT-2"), models.sample("GPT-2")
torch.set_grad_enabled(False)
gpt2(ids);
"""
# Each cell, and what its output has once the whole graph is drawn.
CELLS = {
    "gpt2(ids); print('done')": ".jp-OutputArea-output",
    "%%trace\ngpt2(ids);": ".jv-verdict",
    "torchvista.trace_model(gpt2, ids)": '[class^="node-label"]',
}


def main():
    with open_notebook(SETUP) as notebook:
        cells = {notebook.add(code): drawn for code, drawn in CELLS.items()}
        rounds = [
            [time_first_picture(notebook, cell, drawn) for cell, drawn in cells.items()]
            for _ in range(ROUNDS)
        ]
    eager, own, peer = map(median, zip(*rounds, strict=True))
    what = f"cell to GPT-2's graph ({own:.0f} ms) over torchvista ({peer:.0f} ms)"
    report(what, own / peer, at_most=0.5)
    report(f"floor: the cell with no tracer ({eager:.0f} ms) over torchvista", eager / peer)
