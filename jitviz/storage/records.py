"""What is stored, field by field. Each record is a MessagePack array.

Stored files outlive releases: add a field only at a record's end, and give it a default.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

Index = Annotated[int, Meta(ge=0, le=2**53)]
Library = Literal["numpy", "torch", "onnx"]
Encoded = Any  # a literal, as `literals.encode` gives it
Reference = tuple[Index, Index]  # a value: its node, and which of its outputs

MAX_NESTING = 100  # of literals, trees and subgraphs
MAX_NODES = 4_000_000  # of one graph: twice what a trace records


class Record(Struct, array_like=True, gc=False):
    pass


class MemoryRecord(Record):
    """Bytes that arrays lie in. The first `padding` only restore their alignment."""

    padding: Index
    device: str


class ArrayRecord(Record):
    """`form` says which fields matter. Offset and strides are in bytes."""

    library: Literal["numpy", "torch"]
    form: str
    dtype: Any = None
    shape: tuple[Index, ...] = ()
    strides: tuple[int, ...] = ()
    itemsize: Index = 0
    memory: Index | None = None
    offset: Index = 0
    device: str = "cpu"
    flags: tuple[str, ...] = ()
    components: tuple[Index, ...] = ()  # earlier arrays, such as a sparse tensor's indices
    details: Any = None
    grad: Index | None = None


class SourceRecord(Record):
    path: str
    title: str
    origin: int
    lines: list[str]


class StackRecord(Record):
    source: Index
    line: Index
    function: str
    caller: Index | None


class TypeRecord(Record):
    library: Library
    dtype: str
    shape: tuple[Index | str | None, ...] | None
    itemsize: Index
    device: str
    form: str
    dynamic: bool


class ScopeRecord(Record):
    parent: Index | None
    name: str
    path: str
    kind: str
    type_name: str
    call_site: Index | None


class NodeRecord(Record):
    kind: str
    op: str
    args: list[Encoded]
    kwargs: dict[str, Encoded]
    outputs: list[tuple[Index, Reference | None]]  # each one's type and base
    scope: Index
    stack: Index | None
    stage: Annotated[int, Meta(ge=0, le=1)]
    time_ns: Index
    writes: list[Reference]
    after: tuple[Index, ...]
    label: str | None
    expected: Encoded
    forward: Index | None
    error: str | None
    subgraphs: list[GraphRecord]
    imported: Encoded


class LayoutRecord(Record):
    strides: tuple[int, ...]
    storage_offset: int
    repeats: Index | None
    overlaps: tuple[Index, int] | None


class GraphRecord(Record):
    name: str
    scopes: list[ScopeRecord]
    # Each a `NodeRecord`, so that only one at a time need be in memory.
    nodes: Annotated[list[Raw], Meta(max_length=MAX_NODES)]
    arrays: dict[Index, Index]
    layouts: dict[Index, LayoutRecord]
    signature: list[tuple[str, int, list[Encoded]]]  # name, kind, and the default if it has one
    arguments: dict[str, Any]
    result: Any
    updates: list[Any]
    side_results: dict[str, Reference]
    obstacles: list[tuple[str, Index | None]]


class Tables(Record):
    memories: list[MemoryRecord]
    arrays: list[ArrayRecord]
    sources: list[SourceRecord]
    stacks: list[StackRecord]
    types: list[TypeRecord]
    graphs: list[GraphRecord]


def check(condition: object, fault: str) -> None:
    """The unpacker reports this as damage."""
    if not condition:
        raise ValueError(fault)


def storable(text: str) -> str:
    """Text without lone surrogates, which undecodable file names have and UTF-8 does not."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
