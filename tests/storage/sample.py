"""The program behind samples/. Run this module to write the sample of a new format version."""

import linecache
from pathlib import Path

import numpy as np
import torch

import jitviz as jv
from jitviz.traces.file_format import FORMAT, LIFETIMES_VERSION

FOLDER = Path(__file__).parent / "samples"
SOURCE = """\
def step(x, table, rng, *, scale=2.0):
    with jv.scope("shift"):
        table["row"][1:] += np.arange(2, dtype=np.float32)
    noise = rng.random(3, dtype=np.float32)
    hidden = (x @ WEIGHT).to(torch.float64) * scale
    if hidden.sum() > -100:
        hidden = hidden + torch.from_numpy(table["row"] + noise)
    return {"hidden": hidden, "dtype": x.dtype, "rows": (1, None)}
"""


def make_step():
    """From text, so that no path of the machine that wrote a sample is in it."""
    linecache.cache["model.py"] = (len(SOURCE), None, SOURCE.splitlines(True), "model.py")
    weight = torch.arange(6.0).reshape(3, 2).T
    names = {"jv": jv, "np": np, "torch": torch, "WEIGHT": weight, "__name__": "model"}
    exec(compile(SOURCE, "model.py", "exec"), names)
    return names["step"]


def arguments(start=0.0):
    table = {"row": np.full(3, start, np.float32)}
    return torch.full((2, 2), start + 1), table, np.random.default_rng(5)


def trace():
    traced = jv.trace(make_step(), arguments(), stats=True, keep="shift")
    for node in traced.graph:
        while node.stack and node.stack.frame.file != "model.py":
            node.stack = node.stack.caller
        if node.stack:
            node.stack = type(node.stack)(node.stack.frame)
    for scope in traced.graph.scopes:
        scope.call_site = None
    return traced


if __name__ == "__main__":
    for name in (f"v{FORMAT.version}.jvt", f"lifetimes-v{LIFETIMES_VERSION}.jvt"):
        if not (FOLDER / name).exists():
            trace().save(FOLDER / name)
