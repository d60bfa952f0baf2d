"""`jv.load`: our own files, and those of other tools."""

from typing import Any

from jitviz.capture import loading
from jitviz.container import FilePath


def load(path: FilePath, *, trust: bool = False) -> Any:
    """Open a file that `Trace.save` wrote."""
    return loading.load(path)
