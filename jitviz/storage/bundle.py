"""Graphs, arrays and literals that are stored together, and so share their tables."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import msgspec

from jitviz import container
from jitviz.container import Container, Format, Part
from jitviz.ir import Graph, Value
from jitviz.storage.arrays import ArrayWriter, StoredArray, blaming, read_arrays
from jitviz.storage.graph_reader import GraphReader
from jitviz.storage.graph_writer import GraphWriter
from jitviz.storage.literals import Decoder, Encoder
from jitviz.storage.records import Encoded, GraphRecord, Tables

T = TypeVar("T")

COMPRESSED = ("tables", "content")
_GRAPH = Format("graph", 1, "graph")


@contextmanager
def collection_paused() -> Iterator[None]:
    """A graph has no cycles, and collections that walk it as it grows would double its time."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


class Packer:
    """Add graphs and literals, put what those calls return into some content, and take `parts`.

    With `strict`, a literal that cannot be stored is an error, and not a stand-in.
    """

    def __init__(self, strict: bool = False) -> None:
        self.arrays = ArrayWriter()
        self._literals = Encoder(self.arrays, strict)
        self._writer = GraphWriter(self.arrays)
        self._graphs: list[GraphRecord] = []

    def graph(self, graph: Graph, *, weights: bool = True, arrays: bool = True) -> int:
        """Without `weights` only the smallest constants are kept; without `arrays`, none."""
        self._graphs.append(self._writer.write(graph, weights, arrays))
        return len(self._graphs) - 1

    def literal(self, item: Any) -> Encoded:
        return self._literals.encode(item)

    def parts(self, content: Any) -> dict[str, Part]:
        """They are views of the arrays, so write them out before any array changes."""
        memories, parts = self.arrays.lay_out()
        stacks, types = self._writer.stacks, self._writer.types()
        tables = Tables(
            memories, self.arrays.records, stacks.sources(), stacks.records, types, self._graphs
        )
        encode = msgspec.msgpack.encode
        return {"tables": encode(tables), "content": encode(content), **parts}


class Unpacker:
    """Reads what a `Packer` wrote. Malformed data raises `FormatError`."""

    def __init__(self, source: Container) -> None:
        self._container = source
        tables = source.decode("tables", Tables)
        self._graphs = tables.graphs
        with self.checking():
            self.arrays = read_arrays(source, tables.memories, tables.arrays)
            self._reader = GraphReader(tables, self.arrays)
        self._literals = Decoder(self.arrays)

    def checking(self) -> AbstractContextManager[None]:
        """Any other exception in the block becomes a `FormatError` that blames the file."""
        return blaming(self._container.name)

    def content(self, schema: type[T]) -> T:
        return self._container.decode("content", schema)

    def graph(self, index: int) -> Graph:
        with self.checking(), collection_paused():
            return self._reader.read(self._graphs[index])

    def literal(self, item: Encoded) -> Any:
        with self.checking():
            return self._literals.decode(item)

    def array_for(self, value: Value, index: int) -> StoredArray:
        return self._reader.array_for(value, index)


def graph_to_bytes(graph: Graph, *, weights: bool = True) -> bytes:
    packer = Packer()
    return container.pack(_GRAPH, packer.parts(packer.graph(graph, weights=weights)), COMPRESSED)


def graph_from_bytes(data: container.Bytes) -> Graph:
    unpacker = Unpacker(container.unpack(data, _GRAPH))
    return unpacker.graph(unpacker.content(int))
