"""`jv.load`: our own files, and other tools' files and objects."""

import os
import sys
from inspect import signature
from pkgutil import resolve_name
from typing import Any, NamedTuple

from jitviz.errors import FormatError, UsageError, require
from jitviz.importers.detect import FileKind, kind_of_file


class _Reader(NamedTuple):
    function: str
    needs: tuple[str, str] | None = None  # a module, and the extra that brings it
    unpickles: bool = False


_TORCH = ("torch", "torch")
_READERS = {
    FileKind.TRACE: _Reader("jitviz.capture.loading:load"),
    FileKind.MODULE: _Reader("jitviz.lite:load"),
    FileKind.DEBUG: _Reader("jitviz.lowering.debug_file:read"),
    FileKind.ONNX: _Reader("jitviz.importers.onnx:load", ("onnx", "onnx")),
    FileKind.EXPORTED: _Reader("jitviz.importers.torch.exported:load", _TORCH, True),
    FileKind.TORCHSCRIPT: _Reader("jitviz.importers.torch.script:load", _TORCH, True),
    FileKind.MOBILE: _Reader("jitviz.importers.mobile:load", None, True),
    FileKind.ETRECORD: _Reader("jitviz.importers.torch.etrecord:load", ("executorch",) * 2, True),
    FileKind.TRIE: _Reader("jitviz.importers.trie_dump:load"),
}
# By the module and name of a class.
_CONVERTERS = {
    ("onnx", "ModelProto"): "jitviz.importers.onnx:from_model",
    ("torch.export", "ExportedProgram"): "jitviz.importers.torch.exported:from_program",
    ("torch.jit", "ScriptModule"): "jitviz.importers.torch.script:from_module",
    ("torch.jit", "ScriptFunction"): "jitviz.importers.torch.script:from_function",
    ("torch.onnx", "ONNXProgram"): "jitviz.importers.onnx:from_program",
}


def load(path: Any, *, trust: bool = False, **options: Any) -> Any:
    """Open a file of jitviz or of another tool, or such a tool's live object.

    A .jvt, ONNX or torch.export file gives a `Trace`, TorchScript a `Module`, a trie dump a
    `TrieCache`, and debug info (.jvdebug, a lite-interpreter archive, an ETRecord) a
    `BackendDebugInfo`. A format that holds pickles, which can run any code, needs `trust`.

    ONNX and torch.export take `sample=`, an input to run for values and statistics. ONNX takes
    `weights=False`, and an ETRecord takes `etdump=`, the path of a run's timings.
    """
    if not isinstance(path, str | os.PathLike):
        return _call(_converter_of(path), path, f"a {type(path).__name__}", options)
    kind = kind_of_file(path)
    reader = _READERS[kind]
    if reader.unpickles and not trust:
        raise FormatError(
            f"{os.fspath(path)} is {kind.value}. It holds pickles, so opening it can run any code. "
            "If you trust where it came from, pass trust=True."
        )
    if reader.needs:
        require(*reader.needs)
    return _call(reader.function, path, kind.value, options)


def _converter_of(obj: Any) -> str:
    for (module, name), converter in _CONVERTERS.items():
        if isinstance(obj, getattr(sys.modules.get(module), name, ())):
            return converter
    raise UsageError(
        f"jv.load takes a path, an ExportedProgram, TorchScript or an ONNX model, not a "
        f"{type(obj).__name__}. To see a model or function, trace it: jv.trace(model, sample)."
    )


def _call(name: str, source: Any, what: str, options: dict[str, Any]) -> Any:
    function = resolve_name(name)
    for option in options.keys() - signature(function).parameters.keys():
        raise UsageError(f"{option}= does not apply to {what}")
    return function(source, **options)
