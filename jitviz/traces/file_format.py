"""What a `.jvt` file holds besides its graph. The rule of `storage.records` holds here too."""

from typing import Literal

from jitviz.container import Format
from jitviz.storage.records import Index, Record, Reference

FORMAT = Format("jvt", 1, "trace")
# A part of its own, `[version, Lifetimes]`, which earlier releases pass over.
LIFETIMES, LIFETIMES_VERSION = "lifetimes", 1
# In the same way `[version, clock]`, unless an accelerator's ops have the times of launches.
CLOCK, CLOCK_VERSION = "clock", 1

Statistics = tuple[float, float, Index, Index]
Flags = list[tuple[bool, bool]]


class ErrorRecord(Record):
    type_name: str
    text: str
    notes: list[str]


class StateRecord(Record):
    stage: Index
    eval_count: Index
    stages: list[tuple[Flags, Flags, list[tuple[Index, Index]]]]  # flags in and out, and edges


class ValuesRecord(Record):
    """The data of the traced run. Each number that is no node's id is an array's index."""

    # An input or parameter: a copy, the array itself, or the array after a later change.
    originals: list[tuple[Reference, Index, Literal["copy", "intact", "changed"]]]
    kept: list[tuple[Reference, Index]]
    random_states: list[tuple[Index, str, str, Index | None]]
    gradients: dict[str, Index] | None
    result: list[tuple[Reference, Index]] | None


class TraceRecord(Record):
    graph: Index
    is_block: bool
    error: ErrorRecord | None
    notices: list[str]
    state: StateRecord
    stats: list[tuple[Reference, Statistics]] | None
    read_stats: list[tuple[Index, Reference, Statistics]]
    values: ValuesRecord | None
    # Each parameter that the call rebinds, and what it is in the next call.
    carried: list[tuple[Index, Reference]]
    # Each input that the call also reached by name, and the digest of its data.
    pinned: list[tuple[Index, str]]
