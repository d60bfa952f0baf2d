"""When each buffer of a run was freed, as the run's capture saw it."""

import zlib
from enum import StrEnum
from typing import Annotated, Self

from msgspec import Meta, Struct, msgpack

from jitviz.ir.packing import compressed

_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Role(StrEnum):
    """In the order that a plot stacks them, from the bottom."""

    WEIGHT = "weight"
    STATE = "optimiser state"
    INPUT = "input"
    RESULT = "result"
    SAVED = "saved for backward"
    ACTIVATION = "activation"
    GRADIENT = "gradient"


class Lifetimes(Struct, array_like=True):
    """A time is the number of nodes that were recorded before it. Files hold this record.

    The first four fields are columns, with a row for each block of memory. A value has several
    where it is sparse, or was resized. The next three go by row.
    """

    nodes: list[_Count]  # with `indices`: the value that first held it
    indices: list[_Count]
    sizes: list[_Count]
    ends: list[_Count | None]  # None if it outlived the run
    starts: dict[_Count, _Count]  # where it came later than that value
    roles: dict[_Count, Role]  # what the library said, where the graph cannot tell
    untraced: list[_Count]  # made by code that the trace did not see
    # Each node that, with no trace, writes into the operand made by a node, if that is then freed.
    reuses: list[tuple[_Count, _Count]]
    repeats: list[_Count]  # the times at which a backward pass starts and stops repeating ops
    unread: dict[str, _Count]  # by device: the bytes of arrays around the call that no op read
    libraries: list[str]  # those whose buffers were followed
    notes: list[str]  # on where the measure falls short

    def packed(self) -> bytes:
        return compressed(msgpack.encode(self))

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        return msgpack.decode(zlib.decompress(packed), type=cls)
