"""What kind of file something is, by its content. Its name only helps to word a refusal."""

import os
import re
import zipfile
from enum import Enum
from pathlib import PurePath
from typing import BinaryIO

from jitviz import container
from jitviz.errors import FormatError


class FileKind(Enum):
    TRACE = "a jitviz trace"
    MODULE = "a lowered module"
    DEBUG = "a debug file"
    ONNX = "an ONNX model"
    EXPORTED = "a torch.export program"
    TORCHSCRIPT = "a TorchScript module"
    MOBILE = "a TorchScript module with debug info"
    ETRECORD = "an ExecuTorch ETRecord"
    TRIE = "a trie dump"


_OWN = {"jvt": FileKind.TRACE, "jvm": FileKind.MODULE, "jvdebug": FileKind.DEBUG}
# By a file in the archive, the most particular first.
_ARCHIVES = {
    "ETRECORD_V0": FileKind.ETRECORD,
    "archive_format": FileKind.EXPORTED,
    "serialized_exported_program.json": FileKind.EXPORTED,
    "callstack_debug_map.pkl": FileKind.MOBILE,
    "constants.pkl": FileKind.TORCHSCRIPT,
}
_NO_GRAPH = "Build the model, and trace it: jv.trace(model, sample)."
_CHECKPOINT = (
    f"a pickle, such as a checkpoint from torch.save. It holds no graph, so trust=True would not "
    f"help. {_NO_GRAPH}"
)
# Files that are taken for models, by how they start.
_UNREADABLE = {
    rb"....ET\d\d": "an ExecuTorch program, which has no source in it. Open its ETRecord.",
    rb".{8}ED\d\d": "an ETDump. Open it with its ETRecord: jv.load(etrecord, etdump=path).",
    rb"....PTMF": "a lite-interpreter flatbuffer. Save it without _use_flatbuffer to open it.",
    rb"....TFL3": "a LiteRT (TensorFlow Lite) model, which jitviz does not read.",
    rb"....ORTM": "in ONNX Runtime's own format. Open the .onnx file that it was made from.",
    rb"GGUF": f"a GGUF file, which holds weights and no graph. {_NO_GRAPH}",
    rb'....\0\0\0\0\{"': f"a safetensors file, which holds weights and no graph. {_NO_GRAPH}",
    rb"\x80[\x02-\x05]": _CHECKPOINT,
    rb"\x93NUMPY": "a NumPy array, with no graph. Trace the code that computes with it.",
    rb'[<{]?\s*"?ir_version"?:': "ONNX as text. Open it with jv.load(onnx.load(path)).",
    rb"\x1f\x8b": "compressed with gzip. Decompress it first.",
    rb"\xff\xfe|\xfe\xff": "text in UTF-16. Save it as UTF-8.",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a download that failed leaves.",
}
_DOT = re.compile(rb"(?im)^(\xef\xbb\xbf)?\s*(strict\s+)?digraph\b")
_ONNX = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]")  # its version, then a field


def kind_of_file(path: container.FilePath) -> FileKind:
    """Raises `FormatError`, with what the file is instead, if it is none that we read."""
    with container.reading(path) as file:
        name, start = os.fspath(path), file.read(4096)
        if start.startswith(b"PK"):
            return _kind_of_archive(file, name)
    if start[1:4] == container.MAGIC[1:4] or container.MAGIC.startswith(start):
        return _OWN.get(container.kind_of(start) or "", FileKind.TRACE)  # its reader says the rest
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, start, re.DOTALL):
            raise FormatError(f"{name} is {what}")
    if _ONNX.match(start) or (start[0] == 8 and PurePath(name).suffix.lower() == ".onnx"):
        return FileKind.ONNX
    if _DOT.search(start):
        return FileKind.TRIE
    raise FormatError(
        f"{name} is damaged, or is not a file that jitviz reads: it starts with {start[:16]!r}. "
        "jitviz opens its own files, ONNX, torch.export, TorchScript, ETRecord and trie dumps."
    )


def _kind_of_archive(file: BinaryIO, name: str) -> FileKind:
    try:
        with zipfile.ZipFile(file) as archive:
            paths = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise FormatError(f"{name} is a truncated or damaged zip archive ({error})") from error
    members = {path.rpartition("/")[2] for path in paths}
    if "archive_format" in members and not any("/models/" in path for path in paths):
        raise FormatError(
            f"{name} is a PyTorch package with no exported program, as AOTInductor makes. "
            "Save the program itself, with torch.export.save."
        )
    for member, kind in _ARCHIVES.items():
        if member in members:
            return kind
    what = _CHECKPOINT if "data.pkl" in members else "a zip archive with no model at its top."
    raise FormatError(f"{name} is {what}")
