"""`jv.load`: our own files, and other tools' files and objects."""

import os
import sys
from inspect import signature
from pkgutil import resolve_name
from typing import Any, NamedTuple

from jitviz.dialects import LIBRARIES
from jitviz.errors import FormatError, UsageError, require
from jitviz.importers.detect import FileKind, kind_of_file
from jitviz.ir.tree import class_name


class _Loader(NamedTuple):
    function: str
    needs: tuple[str, str] | None = None  # a module, and the extra that brings it
    unpickles: bool = False


_TORCH = ("torch", "torch")
_LOADERS = {
    FileKind.TRACE: _Loader("jitviz.traces.loading:load"),
    FileKind.MODULE: _Loader("jitviz.lite:load"),
    FileKind.DEBUG: _Loader("jitviz.lowering.debug.file:read"),
    FileKind.ONNX: _Loader("jitviz.importers.onnx:load", ("onnx", "onnx")),
    FileKind.EXPORTED: _Loader("jitviz.importers.torch.exported:load", _TORCH, True),
    FileKind.TORCHSCRIPT: _Loader("jitviz.importers.torch.script:load", _TORCH, True),
    FileKind.MOBILE: _Loader("jitviz.importers.mobile:load", None, True),
    FileKind.ETRECORD: _Loader("jitviz.importers.torch.etrecord:load", ("executorch",) * 2, True),
    FileKind.TRIE: _Loader("jitviz.importers.trie_dump:load"),
}
# By the module and name of a class.
_CONVERTERS = {
    ("onnx", "ModelProto"): "jitviz.importers.onnx:from_model",
    ("torch.export", "ExportedProgram"): "jitviz.importers.torch.exported:from_program",
    ("torch.jit", "ScriptModule"): "jitviz.importers.torch.script:from_module",
    ("torch.jit", "ScriptFunction"): "jitviz.importers.torch.script:from_function",
    ("torch.onnx", "ONNXProgram"): "jitviz.importers.onnx:from_program",
}


def load(path: object, *, trust: bool = False, **options: object) -> Any:
    """Open a file of jitviz or of another tool, or such a tool's live object.

    A .jvt, ONNX or torch.export file or a jaxpr gives a `Trace`, TorchScript a `Module`, a trie
    dump a `TrieCache`, and debug info (.jvdebug, a lite-interpreter archive, an ETRecord) a
    `BackendDebugInfo`. A format that holds pickles, which can run any code, needs `trust`.

    ONNX and torch.export take `sample=`, an input to run for values and statistics. ONNX takes
    `weights=False`, and an ETRecord takes `etdump=`, the path of a run's timings. A .jvt or .pt2
    file takes `device=`, where its tensors are to go. With no such device, they go to the CPU.

    >>> jv.trace(np.square, np.ones(2)).save("square.jvt")
    >>> jv.load("square.jvt")(np.array([2.0, 3.0]))
    array([4., 9.])
    """
    if not isinstance(path, str | os.PathLike):
        what = f"a {type(path).__name__}"
        for (module, name), converter in _CONVERTERS.items():
            if isinstance(path, getattr(sys.modules.get(module), name, ())):
                return _call(converter, path, what, options)
        for library in LIBRARIES.values():
            if converter := library.programs.get(class_name(type(path)), ""):
                return _call(
                    "jitviz.importers.imported:from_graph", (converter, path), what, options
                )
        raise UsageError(
            "jv.load takes a path, an ExportedProgram, TorchScript, an ONNX model or a jaxpr, "
            f"not {what}. To see a model or function, trace it: jv.trace(model, sample)."
        )
    kind = kind_of_file(path)
    loader = _LOADERS[kind]
    if loader.unpickles and not trust:
        raise FormatError(
            f"{os.fspath(path)} is {kind.value}. It holds pickles, so opening it can run any code. "
            "If you trust where it came from, pass trust=True."
        )
    if loader.needs:
        require(*loader.needs)
    return _call(loader.function, path, kind.value, options)


def _call(name: str, source: object, what: str, options: dict[str, object]) -> object:
    function = resolve_name(name)
    for option in options.keys() - signature(function).parameters.keys():
        raise UsageError(f"{option}= does not apply to {what}")
    return function(source, **options)
