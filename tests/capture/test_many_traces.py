"""Python 3.13 keeps calling a stale `__getitem__` of a class that has changed 1,000 times."""

import os

import numpy as np
import pytest

import jitviz as jv
from jitviz.capture.cell import CellTracing
from jitviz.capture.patches import Cleanup
from jitviz.capture.python_state import environment
from jitviz.dialects.numpy.capture import creation


def wear_out(patch, use):
    """Put a patch on and off as 1,100 traces would, and let Python specialise `use`."""
    for _ in range(1100):
        use()
        cleanup = Cleanup()
        patch.use(cleanup)
        cleanup.close()
    for _ in range(5000):
        use()


def test_the_environment_is_still_watched(monkeypatch):
    def scaled(x):
        return x * int(os.getenv("SCALED_BY", "1"))

    wear_out(environment.patch, lambda: os.getenv("SCALED_BY"))
    trace = jv.trace(scaled, np.ones(2))
    monkeypatch.setenv("SCALED_BY", "2")
    with pytest.raises(jv.ReplayError, match="SCALED_BY"):
        trace(np.ones(2))
    assert type(os.environ) is os._Environ


def test_what_a_cell_reads_from_an_archive_is_still_traced(tmp_path):
    def total():
        return archive["w"].sum()

    np.savez(tmp_path / "w.npz", w=np.arange(2.0))
    with np.load(tmp_path / "w.npz") as archive:
        wear_out(creation.patch, total)
        with CellTracing("total()", {"total": total}) as trace:
            total()
    assert [node.kind for node in trace.graph] == ["input", "op"]
