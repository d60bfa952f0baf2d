"""The .jvdebug file: a module's graphs without their arrays, its handles and its kernels."""

import glob
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from jitviz import container, storage
from jitviz.errors import FormatError, UsageError
from jitviz.lite import manifest
from jitviz.lite.manifest import Index
from jitviz.lowering.core.handles import HandleTable, NamedKernel, numbered
from jitviz.lowering.debug.info import BackendDebugInfo, info_of

FORMAT = container.Format(kind="jvdebug", version=1, title="debug file")
_SUFFIX = ".jvdebug"


class _Content(Struct):
    module_id: str
    type_name: str
    graphs: dict[str, Index]  # by method; handles number their nodes in this order
    kernels: list[NamedKernel]
    folded: list[Index]


def to_bytes(table: HandleTable) -> bytes:
    packer = storage.Packer()
    graphs = {name: packer.graph(graph, arrays=False) for name, graph in table.graphs.items()}
    folded = [handle for handle, fate in table.fates.items() if fate == "folded"]
    content = _Content(table.module_id, table.type_name, graphs, list(table.kernels), folded)
    return container.pack(FORMAT, packer.parts(content), storage.COMPRESSED)


def read(path: container.FilePath) -> BackendDebugInfo:
    return info_of(read_table(path))


def read_table(path: container.FilePath) -> HandleTable:
    stored = container.read(path, FORMAT)
    unpacker = storage.Unpacker(stored)
    content = unpacker.content(_Content)
    if len(set(content.graphs.values())) < len(content.graphs):
        raise stored.damaged("two of its methods have one graph")
    graphs = {name: unpacker.graph(index) for name, index in content.graphs.items()}
    places = numbered(graphs)
    counts = dict.fromkeys(graphs, 0)
    for kernel in content.kernels:
        known = kernel.handles and all(handle in places for handle in kernel.handles)
        if not known or any(places[handle].method != kernel.method for handle in kernel.handles):
            raise stored.damaged("a kernel has handles that are not its method's")
        if not all(0 <= position < counts[kernel.method] for position in kernel.reads):
            raise stored.damaged("a kernel reads one that does not precede it")
        counts[kernel.method] += 1
    kernels, folded = content.kernels, content.folded
    return HandleTable(content.type_name, graphs, places, kernels, folded, content.module_id)


def files_for(module: Path, table: HandleTable) -> dict[container.FilePath, bytes]:
    """What to write beside a module. `m.jvm` has `m.jvdebug`, and `m.v1` has `m.v1.jvdebug`.

    If the file of that name serves another module there, it is kept under its module's id.
    """
    if module.suffix == _SUFFIX:
        raise UsageError("name the module's file, such as m.jvm: m.jvdebug goes beside it")
    stem = module.name.removesuffix(".jvm")
    path = module.parent / f"{stem}{_SUFFIX}"
    others = [other for other in _starting_with(module.parent, stem) if other != module]
    old_id = _id_in(path, FORMAT, "content") if others else None
    files: dict[container.FilePath, bytes] = {}
    if old_id and any(_id_in(other, manifest.FORMAT, "manifest") == old_id for other in others):
        with container.reading(path) as file:
            files[path.with_suffix(f".{old_id}{_SUFFIX}")] = file.read()
    return files | {path: to_bytes(table)}


def table_for(path: container.FilePath, modules: Collection[str]) -> HandleTable:
    """The table in `path`. If that is missing or of none of these modules, a neighbour's may do."""
    fitting = (table for table in _neighbours(path) if table.module_id in modules)
    try:
        given = read_table(path)
    except container.MissingFileError:
        if found := next(fitting, None):
            return found
        raise
    return given if given.module_id in modules else next(fitting, given)


def _neighbours(path: container.FilePath) -> Iterator[HandleTable]:
    """The debug files beside `path` whose names are like its own up to the first dot."""
    given = container.expanded(path)
    for other in _starting_with(given.parent, given.name.partition(".")[0]):
        if other.suffix == _SUFFIX:
            with suppress(FormatError):
                yield read_table(other)


class _Identified(Struct):
    module_id: Annotated[str, Meta(pattern=r"^\w+\Z")]


def _id_in(path: Path, form: container.Format, part: str) -> str | None:
    """A module's manifest is its first part, so its weights are not read."""
    try:
        stored = container.read(path, form, 1 if form is manifest.FORMAT else None)
        return stored.decode(part, _Identified).module_id
    except FormatError:
        return None


def _starting_with(folder: Path, stem: str) -> list[Path]:
    """The files called `stem`, or `stem` and suffixes."""
    found = sorted(folder.glob(f"{glob.escape(stem)}*"))
    return [path for path in found if f"{path.name}.".startswith(f"{stem}.") and path.is_file()]
