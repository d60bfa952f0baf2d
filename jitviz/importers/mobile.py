"""The debug handles in an archive from `_save_for_lite_interpreter`. It needs no PyTorch.

The archive lists the op, source range and inlined calls of each handle, and nothing of the data
that flows between them.
"""

import io
import os
import pickle
import zipfile
from pathlib import PurePath
from typing import Any

from jitviz import container
from jitviz.importers.provenance import Level, Place, Scopes, Stacks
from jitviz.ir import NO_KWARGS, Graph, Kind, Node, ScopeKind
from jitviz.lowering import debug_info
from jitviz.lowering.debug_info import BackendDebugInfo, NamedKernel
from jitviz.storage.arrays import blaming
from jitviz.storage.records import MAX_NESTING, check

_DELEGATE = "delegate"
_NOWHERE = ("", 0, "")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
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
        return _Handles(tables).describe(path)


class _Handles:
    def __init__(self, tables: dict[str, Any]) -> None:
        self._entries = sorted(tables["callstack_debug_map.pkl"], key=lambda entry: entry[0])
        self._stacks = Stacks()
        self._ranges: dict[int, tuple[str, int, str]] = {}
        for name, table in tables.items():
            if name.endswith("debug_pkl"):
                _, strings, ranges = table
                for _, (source, start, _), tag in ranges:
                    self._ranges[tag] = _line_at(source, start, strings)
        # The interpreter's own instructions, by function. All other handles are a back end's.
        self._functions = {
            handle: ".".join(name.split(".")[-2:])
            for name, ((_, (handles,)), *_) in tables["mobile_debug_handles.pkl"][1:]
            for handle in handles
        }

    def describe(self, path: container.FilePath) -> BackendDebugInfo:
        graphs: dict[str, tuple[Graph, Scopes]] = {}
        places = {}
        for handle, tag, op, calls in self._entries:
            function = self._functions.get(handle, _DELEGATE)
            if function not in graphs:
                graph = Graph(function)
                graphs[function] = graph, Scopes(graph)
            node = self._node(*graphs[function], op, tag, calls)
            places[int(handle)] = debug_info.Place(function, node)
        kernels = [
            NamedKernel(
                function,
                "delegate" if function == _DELEGATE else "lite interpreter",
                tuple(handle for handle, place in places.items() if place.method == function),
                method=function,
            )
            for function in graphs
        ]
        methods = {function: graph for function, (graph, _) in graphs.items()}
        self._stacks.complete(path)
        return debug_info.describe(methods, places, kernels, type_name=PurePath(path).stem)

    def _node(self, graph: Graph, scopes: Scopes, op: str, tag: int, calls: Any) -> Node:
        levels: list[Level] = []
        frames, function = [], graph.name.rpartition(".")[2].replace(_DELEGATE, "forward")
        while calls is not None:
            check(len(levels) < MAX_NESTING, f"its calls are nested more than {MAX_NESTING} deep")
            module, site, calls, callee = calls
            frames.append((site, function))
            function = str(callee)
            if module is None or module[1] == "SELF":
                levels.append(Level(function, "", site, ScopeKind.FUNCTION))
            else:
                levels.append(Level(str(module[1]), module[0].rpartition(".")[2], site))
        places = [
            Place(file, line, function, text)
            for site, function in [*frames, (tag, function)]
            for file, line, text in [self._ranges.get(site, _NOWHERE)]
            if file
        ]
        scope = scopes.enter(levels)
        stack = self._stacks.of(places) or self._stacks.parse(self._ranges.get(tag, _NOWHERE)[2])
        graph.nodes.append(Node(len(graph), Kind.OP, str(op), (), NO_KWARGS, (), scope, stack))
        return graph.nodes[-1]


def _line_at(source: Any, start: int, strings: list[str]) -> tuple[str, int, str]:
    """The file, number and text of the line at a byte of a function's source.

    A traced op has for its text the whole stack that the tracer saw, and is given no file.
    """
    pieces, file, first_line = source
    text = "".join(strings[piece] for piece in pieces).encode()
    if not strings[file] or text.startswith(f"{strings[file]}({first_line}): ".encode()):
        return "", 0, text.decode()
    before = text.count(b"\n", 0, start)
    return strings[file], first_line + before, text.split(b"\n")[before].decode()
