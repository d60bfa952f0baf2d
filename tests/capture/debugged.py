"""A program for debuggers and coverage tools to run. As a script, it writes what it found."""

import json
import sys
import weakref
from pathlib import Path

import numpy as np

import jitviz as jv


def scale(x, pause):
    pause()
    y = x + 1
    pause()
    for _ in range(2):
        y = y * 2  # breakpoint
    return y - 1


def layer(x, pause):
    x = np.sin(x)
    x = scale(x, pause)
    return np.cos(x)


def temporary(x):
    local = np.exp(x)
    return weakref.ref(local)


def program(x, pause):
    for _ in range(2):
        x = layer(x, pause)
    for _ in range(2):
        x = scale(x, pause)
    return -x, temporary(x)() is None


def observe(pause=lambda: None):
    """Each op's call and line, and whether a finished call's locals were freed."""
    trace = jv.trace(lambda x: program(x, pause), np.ones(2))
    ops = [node for node in trace.graph if node.kind == "op"]
    return [[node.scope.id, node.scope.path, node.site.line] for node in ops], trace.result[1]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(observe()))
