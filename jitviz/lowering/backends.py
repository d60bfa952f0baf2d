"""The back ends that come with jitviz."""

from importlib import import_module
from typing import Any

from jitviz.errors import UsageError, require
from jitviz.lowering.backend import Backend
from jitviz.lowering.interpreted import InterpreterBackend

BUILT_IN = ("onnxruntime", "interpreter")


def backend_named(name: str, providers: Any = None, threads: int | None = None) -> Backend:
    if name == "onnxruntime":
        for module in ("onnxruntime", "onnx", "onnx_ir", "onnxscript"):
            require(module, "onnx")
        return import_module("jitviz.lowering.ort.backend").OrtBackend(providers, threads)
    if name != "interpreter":
        raise UsageError(f"there is no back end {name!r}: choose {' or '.join(BUILT_IN)}")
    return InterpreterBackend()
