"""The back ends that come with jitviz."""

from importlib import import_module
from types import ModuleType

from jitviz.errors import UsageError, require
from jitviz.lite.engine import Providers
from jitviz.lowering.core.backend import Backend
from jitviz.lowering.core.lowering import Lowering
from jitviz.lowering.interpreter.backend import InterpreterBackend

BUILT_IN = ("onnxruntime", "interpreter")


def backend_named(
    name: str, providers: Providers | None = None, threads: int | None = None
) -> Backend:
    if name == "onnxruntime":
        for module in ("onnxruntime", "onnx", "onnx_ir", "onnxscript"):
            require(module, "onnx")
        return import_module("jitviz.lowering.ort.backend").OrtBackend(providers, threads)
    if name != "interpreter":
        raise UsageError(f"there is no back end {name!r}: choose {' or '.join(BUILT_IN)}")
    return InterpreterBackend()


def exporter_of(lowering: Lowering, purpose: str) -> ModuleType:
    """The module that writes .jvm and ONNX files. `purpose` words the refusal."""
    if (backend := lowering.backend) != "onnxruntime":
        fault = f"a module on the {backend} back end cannot {purpose}"
        raise UsageError(f"{fault}: lower it for onnxruntime")
    return import_module("jitviz.lowering.ort.export.files")
