"""`jv.load`: our own files, and those of other tools."""

from importlib import import_module
from typing import Any

from jitviz.capture import loading
from jitviz.container import FilePath


def load(path: FilePath, *, trust: bool = False, **options: Any) -> Any:
    """Open a file that `Trace.save` wrote, or an ONNX model."""
    if str(path).lower().endswith(".onnx"):
        return import_module("jitviz.importers.onnx").load(path, **options)
    return loading.load(path)
