"""The program behind samples/. Run this module to write the samples of a new format version."""

import linecache
from pathlib import Path

import numpy as np

import jitviz as jv
from jitviz.ir import Stack
from jitviz.lite.manifest import FORMAT
from jitviz.lowering.debug.info import table_of

FOLDER = Path(__file__).parent / "samples"
SOURCE = """\
def score(batch, total, *, scale=2.0):
    with jv.scope("lookup"):
        rows = np.take(TABLE, batch["ids"], axis=0)
    if rows.sum() > 0:
        total += rows.sum(axis=1) * scale
    return {"best": rows.max(), "rest": (total * 2, None)}
"""
POOL = """\
def pool(x):
    if x.shape[1] > 4:
        x = x[:, ::2]
    return x.sum(1) / x.shape[1]
"""


def make_score():
    """From text, so that no path of the machine that wrote a sample is in it."""
    linecache.cache["scoring.py"] = (len(SOURCE), None, SOURCE.splitlines(True), "scoring.py")
    table = np.arange(-6, 294, dtype=np.float32).reshape(50, 6)
    names = {"jv": jv, "np": np, "TABLE": table, "__name__": "scoring"}
    exec(compile(SOURCE, "scoring.py", "exec"), names)
    return names["score"]


def arguments(*ids):
    return {"ids": np.array(ids)}, np.ones(2, np.float32)


def make_pool():
    linecache.cache["pooling.py"] = (len(POOL), None, POOL.splitlines(True), "pooling.py")
    names = {"__name__": "pooling"}
    exec(compile(POOL, "pooling.py", "exec"), names)
    return names["pool"]


def keep_only_lines_of(path, graph):
    for node in graph:
        frames = [frame for frame in node.stack or () if frame.file == path]
        node.stack = Stack(frames[0]) if frames else None
    for scope in graph.scopes:
        scope.call_site = None


def lowered():
    traced = jv.trace(make_score(), arguments(1, 2))
    keep_only_lines_of("scoring.py", traced.graph)
    return jv.lower(traced)


def lowered_for_any_size():
    import torch

    traced = jv.trace(make_pool(), torch.ones(1, 3))
    low = jv.lower(traced, dynamic={"x": {0: "batch", 1: "length"}})
    keep_only_lines_of("pooling.py", table_of(low.debug_info).graphs["forward"])
    return low


if __name__ == "__main__":
    lowered().save(FOLDER / f"v{FORMAT.version}.jvm")
    lowered_for_any_size().save(FOLDER / f"v{FORMAT.version}-dynamic.jvm")
