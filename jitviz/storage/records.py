"""What is stored, field by field. Each record is a MessagePack array.

Stored files outlive releases: add a field only at a record's end, and give it a default.
"""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Raw

from jitviz.dialects.codec import ArrayRecord, Index, Record
from jitviz.dialects.codec import check as check
from jitviz.ir import Form, Kind, Origin, ScopeKind, Value

Encoded = Any  # a literal, as `literals.encode` gives it
Reference = tuple[Index, Index]  # a value: its node, and which of its outputs
Obstacles = list[tuple[str, Index | None]]

MAX_NESTING = 100  # of literals, trees and subgraphs
MAX_NODES = 4_000_000  # of one graph: twice what a trace records


class MemoryRecord(Record):
    """Bytes that arrays lie in. The first `padding` only restore their alignment."""

    padding: Index
    device: str


class SourceRecord(Record):
    path: str
    title: str
    origin: Origin
    lines: list[str]


class StackRecord(Record):
    source: Index
    line: Index
    function: str
    caller: Index | None


class TypeRecord(Record, omit_defaults=True):
    library: str
    dtype: str
    shape: tuple[Index | str | None, ...] | None
    itemsize: Index
    device: str
    form: Form
    dynamic: bool
    weak: bool = False


class ScopeRecord(Record):
    parent: Index | None
    name: str
    path: str
    kind: ScopeKind
    type_name: str
    call_site: Index | None


class NodeRecord(Record):
    kind: Kind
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
    obstacles: Obstacles


class Tables(Record):
    memories: list[MemoryRecord]
    arrays: list[ArrayRecord]
    sources: list[SourceRecord]
    stacks: list[StackRecord]
    types: list[TypeRecord]
    graphs: list[GraphRecord]


def reference(value: Value) -> Reference:
    return value.node, value.index


def storable(text: str) -> str:
    """Text without lone surrogates, which undecodable file names have and UTF-8 does not."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
