"""What a live view adds to a cell, and how soon GPT-2's graph shows, in real JupyterLab."""

import tempfile
from statistics import median

from benchmarks.measure import report
from benchmarks.view_size import WATCH, time_first_picture
from tests.browser.lab import chromium, jupyter_lab, new_page

ROUNDS = 5

SETUP = """\
import gc
import time
import numpy as np
import torch
import torchvista
from transformers import AutoModelForCausalLM
import jitviz as jv
from jitviz.capture.cell import CellTracing
%load_ext jitviz
gpt2 = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
ids = torch.arange(64)[None]
small, large = np.ones(8), np.ones(100_000)

# The kernel's CPU time, on all its threads, from a cell's start to its end.
marks = []
for event in ("pre_run_cell", "post_run_cell"):
    get_ipython().events.register(event, lambda _: marks.append(time.process_time()))

def without_view(code):
    with CellTracing(code, globals()):
        exec(code, globals())
"""
CELLS = {
    "GPT-2 generating 20 tokens": "gpt2.generate(ids, max_new_tokens=20, pad_token_id=0);",
    "20,000 NumPy ops on 100,000 elements": "y = large\nfor _ in range(10_000): y = np.tanh(y + 1)",
    "100,000 NumPy ops on 8 elements": "y = small\nfor _ in range(50_000): y = np.tanh(y + 1)",
}


def cell_time(notebook, cell):
    notebook.evaluate("gc.collect()")
    notebook.run(cell)
    return notebook.evaluate("marks[-1] - marks[-2]")


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab(folder) as lab,
        chromium() as browser,
        new_page(browser) as page,
        lab.notebook(page, [SETUP]) as notebook,
    ):
        notebook.run(0)
        page.evaluate(WATCH)
        for name, code in CELLS.items():
            cells = notebook.add(f"%%trace\n{code}"), notebook.add(f"without_view({code!r})")
            rounds = [[cell_time(notebook, cell) for cell in cells] for _ in range(3)]
            live, unseen = map(min, zip(*rounds, strict=True))
            report(f"live view over none: {name} ({unseen:.1f} s)", live / unseen, at_most=1.1)

        ours = notebook.add("%%trace\nwith torch.no_grad():\n    gpt2(ids);")
        theirs = notebook.add("with torch.no_grad():\n    torchvista.trace_model(gpt2, ids)")
        # Ours counts once the whole graph is there, not at its first node.
        pictures = {ours: ".jv-verdict", theirs: '[class^="node-label"]'}
        rounds = [
            [time_first_picture(notebook, cell, picture) for cell, picture in pictures.items()]
            for _ in range(ROUNDS)
        ]
        own, peer = map(median, zip(*rounds, strict=True))
        what = f"cell to GPT-2's graph ({own:.0f} ms) over torchvista ({peer:.0f} ms)"
        report(what, own / peer, at_most=0.5)
