"""The debug handles in an archive from `_save_for_lite_interpreter`. It needs no PyTorch.

The archive lists the op, source range and inlined calls of each handle, and nothing of the data
that flows between them.
"""

import io
import os
import pickle
import zipfile
from operator import itemgetter
from pathlib import PurePath
from typing import Any

from jitviz import container
from jitviz.importers.builder import ImportBuilder
from jitviz.importers.provenance import FrameInfo, ScopeLevel, Stacks
from jitviz.ir import Node, ScopeKind
from jitviz.lowering.core.handles import HandleTable, MethodNode, NamedKernel
from jitviz.lowering.debug.info import BackendDebugInfo, info_of
from jitviz.storage.arrays import blaming
from jitviz.storage.records import MAX_NESTING, check

_Lines = dict[int, FrameInfo]  # by the tag of a source range
_DELEGATE = "delegate"
_NOWHERE = FrameInfo("", 0, "")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        check((module, name) == ("torch.jit._pickle", "build_intlist"), f"it names {name}")
        return list


def load(path: container.FilePath) -> BackendDebugInfo:
    with (
        container.reading(path) as file,
        blaming(os.fspath(path)),
        zipfile.ZipFile(file) as archive,
    ):
        wanted = ("debug_pkl", "callstack_debug_map.pkl", "mobile_debug_handles.pkl")
        members = [item for item in archive.infolist() if item.filename.endswith(wanted)]
        size, limit = sum(item.file_size for item in members), container.MAX_INFLATED_BYTES
        check(size <= limit, f"its debug info decompresses past the limit of {limit:,} bytes")
        tables = {
            item.filename.partition("/")[2]: _PlainUnpickler(io.BytesIO(archive.read(item))).load()
            for item in members
        }
        return _info_of(tables, path)


def _info_of(tables: dict[str, Any], path: container.FilePath) -> BackendDebugInfo:
    lines: _Lines = {}
    for name, table in tables.items():
        if name.endswith("debug_pkl"):
            _, strings, ranges = table
            lines |= {tag: _line_at(source, at, strings) for _, (source, at, _), tag in ranges}
    # The interpreter's own instructions, by function. All other handles are a back end's.
    functions = {
        handle: ".".join(name.split(".")[-2:])
        for name, ((_, (handles,)), *_) in tables["mobile_debug_handles.pkl"][1:]
        for handle in handles
    }
    builders: dict[str, ImportBuilder] = {}
    stacks, places = Stacks(), {}
    for handle, tag, op, calls in sorted(tables["callstack_debug_map.pkl"], key=itemgetter(0)):
        function = functions.get(handle, _DELEGATE)
        if function not in builders:
            builders[function] = ImportBuilder(function, stacks)
        places[int(handle)] = MethodNode(function, _add(builders[function], lines, op, tag, calls))
    kernels = []
    for function in builders:
        runs_on = "delegate" if function == _DELEGATE else "lite interpreter"
        own = tuple(handle for handle, place in places.items() if place.method == function)
        kernels.append(NamedKernel(function, runs_on, own, method=function))
    methods = {function: builder.finish() for function, builder in builders.items()}
    stacks.complete(path)
    return info_of(HandleTable(PurePath(path).stem, methods, places, kernels))


def _add(builder: ImportBuilder, lines: _Lines, op: str, tag: int, calls: Any) -> Node:
    levels: list[ScopeLevel] = []
    frames, function = [], builder.graph.name.rpartition(".")[2].replace(_DELEGATE, "forward")
    while calls is not None:
        check(len(levels) < MAX_NESTING, f"its calls are nested more than {MAX_NESTING} deep")
        module, site, calls, callee = calls
        frames.append(lines.get(site, _NOWHERE)._replace(function=function))
        function = str(callee)
        if module is None or module[1] == "SELF":
            levels.append(ScopeLevel(function, "", site, ScopeKind.FUNCTION))
        else:
            levels.append(ScopeLevel(str(module[1]), module[0].rpartition(".")[2], site))
    frames.append(lines.get(tag, _NOWHERE)._replace(function=function))
    builder.enter(levels)
    stack = builder.stacks.of(frame for frame in frames if frame.file)
    builder.stack = stack or builder.stacks.parse(frames[-1].text)
    return builder.add(str(op))


def _line_at(source: tuple[list[int], int, int], start: int, strings: list[str]) -> FrameInfo:
    """The file, number and text of the line at a byte of a function's source.

    A traced op has for its text the whole stack that the tracer saw, and is given no file.
    """
    pieces, file, first_line = source
    text = "".join(strings[piece] for piece in pieces).encode()
    if not strings[file] or text.startswith(f"{strings[file]}({first_line}): ".encode()):
        return FrameInfo("", 0, "", text.decode())
    before = text.count(b"\n", 0, start)
    return FrameInfo(strings[file], first_line + before, "", text.split(b"\n")[before].decode())
