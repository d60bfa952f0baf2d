"""The program behind samples/. Run this module to write the samples of a new format version."""

import linecache
from pathlib import Path

import numpy as np

import jitviz as jv
from jitviz.ir import Stack
from jitviz.lite.manifest import FORMAT

FOLDER = Path(__file__).parent / "samples"
SOURCE = """\
def score(batch, total, *, scale=2.0):
    with jv.scope("lookup"):
        rows = np.take(TABLE, batch["ids"], axis=0)
    if rows.sum() > 0:
        total += rows.sum(axis=1) * scale
    return {"best": rows.max(), "rest": (total * 2, None)}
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


def lowered():
    traced = jv.trace(make_score(), arguments(1, 2))
    for node in traced.graph:
        frames = [frame for frame in node.stack or () if frame.file == "scoring.py"]
        node.stack = Stack(frames[0]) if frames else None
    for scope in traced.graph.scopes:
        scope.call_site = None
    return jv.lower(traced)


if __name__ == "__main__":
    lowered().save(FOLDER / f"v{FORMAT.version}.jvm")
