"""The .jvdebug file: a module's graphs without their arrays, its handles and its kernels."""

from msgspec import Struct

from jitviz import container, storage
from jitviz.lite.manifest import Index
from jitviz.lowering.debug_info import BackendDebugInfo, NamedKernel, Place, all_nodes, describe

FORMAT = container.Format(kind="jvdebug", version=1, title="debug file")


class _Content(Struct):
    module_id: str
    type_name: str
    graphs: dict[str, Index]  # by method; handles number their nodes in this order
    kernels: list[NamedKernel]
    folded: list[Index]


def to_bytes(info: BackendDebugInfo) -> bytes:
    packer = storage.Packer()
    graphs = {name: packer.graph(graph, arrays=False) for name, graph in info._graphs.items()}
    folded = [handle for handle, fate in info._fates.items() if fate == "folded"]
    content = _Content(info._module_id, info._type_name, graphs, info._kernels, folded)
    return container.pack(FORMAT, packer.parts(content), storage.COMPRESSED)


def read(path: container.FilePath) -> BackendDebugInfo:
    stored = container.read(path, FORMAT)
    unpacker = storage.Unpacker(stored)
    content = unpacker.content(_Content)
    if len(set(content.graphs.values())) < len(content.graphs):
        raise stored.damaged("two of its methods have one graph")
    graphs = {name: unpacker.graph(index) for name, index in content.graphs.items()}
    places = [Place(name, node) for name, graph in graphs.items() for node in all_nodes(graph)]
    counts = dict.fromkeys(graphs, 0)
    for kernel in content.kernels:
        known = kernel.handles and all(0 <= handle < len(places) for handle in kernel.handles)
        if not known or any(places[handle].method != kernel.method for handle in kernel.handles):
            raise stored.damaged("a kernel has handles that are not its method's")
        if not all(0 <= position < counts[kernel.method] for position in kernel.reads):
            raise stored.damaged("a kernel reads one that does not precede it")
        counts[kernel.method] += 1
    numbered, folded = dict(enumerate(places)), set(content.folded)
    return describe(graphs, numbered, content.kernels, folded, content.module_id, content.type_name)
