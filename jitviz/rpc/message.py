"""Calls and replies as bytes. docs/file-formats.md has the layout."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from jitviz import container
from jitviz.dialects import dialect_of, plain
from jitviz.errors import FormatError, ReplayError
from jitviz.ir import Array
from jitviz.storage import Packer, Unpacker
from jitviz.storage.records import MAX_NESTING

MAX_MESSAGE_BYTES = 2**30
SCRIPT_CALL, SCRIPT_RET = 256, 257  # the numbers that PyTorch gives these two types

DEPLOYED_GRAPHS = container.Format("methods", 1, "deployed module")
_CALL = container.Format("call", 1, "call message", MAX_MESSAGE_BYTES)
_REPLY = container.Format("reply", 2, "reply message", MAX_MESSAGE_BYTES)
# An array goes with its strides unless the gaps between its elements come to more than this.
_LARGEST_GAPS = 2**16


class _CallContent(msgspec.Struct):
    type: int
    values: list[Any]


class Failure(msgspec.Struct):
    """What a worker raised."""

    kind: str
    text: str
    node: int | None = None  # where in a deployed graph
    handles: tuple[int, ...] = ()  # where in a lowered module; version 1 has them in `text`


class Reply(msgspec.Struct):
    type: int
    worker: str
    started: float  # on the scheduler's clock
    seconds: float
    value: Any = None
    failure: Failure | None = None


def plugin_name(cluster: str, module: str) -> str:
    """Where a worker keeps a module. Clients that share workers do not see each other's."""
    return f"jitviz-{cluster}-{module}"


def pack_call(values: Sequence[object], *, keep_strides: bool = False) -> bytes:
    packer = Packer(strict=True)
    literals = [packer.literal(_as_data(item, keep_strides)) for item in values]
    return container.pack(_CALL, packer.parts(_CallContent(SCRIPT_CALL, literals)))


def unpack_call(data: container.Bytes) -> tuple[Any, ...]:
    source = container.unpack(data, _CALL)
    unpacker = Unpacker(source)
    call = unpacker.content(_CallContent)
    if call.type != SCRIPT_CALL:
        raise source.damaged(f"it is of type {call.type}, and a call is of type {SCRIPT_CALL}")
    try:
        return tuple(map(unpacker.literal, call.values))
    except ReplayError as error:  # a dtype or device that does not exist here
        raise FormatError(f"this call message cannot be read here: {error}") from error


def pack_reply(reply: Reply) -> bytes:
    packer = Packer(strict=True)
    value = packer.literal(_as_data(reply.value, keep_strides=False))
    return container.pack(_REPLY, packer.parts(msgspec.structs.replace(reply, value=value)))


def unpack_reply(data: container.Bytes) -> Reply:
    unpacker = Unpacker(container.unpack(data, _REPLY))
    reply = unpacker.content(Reply)
    reply.value = unpacker.literal(reply.value)
    return reply


def _as_data(item: object, keep_strides: bool, depth: int = 0) -> object:
    """`item` with named tuples and ordered dicts made plain."""
    if dialect_of(item):
        return item if keep_strides else _without_gaps(plain(item))
    if depth >= MAX_NESTING or type(item).__name__ == "Size":
        return item
    if isinstance(item, dict):
        return {key: _as_data(part, keep_strides, depth + 1) for key, part in item.items()}
    if isinstance(item, tuple | list):
        parts = [_as_data(part, keep_strides, depth + 1) for part in item]
        return tuple(parts) if isinstance(item, tuple) else parts
    return item


def _without_gaps(array: Array) -> Array:
    """One column of a large table must not cost the whole table's bytes."""
    dialect = dialect_of(array)
    extent = dialect.extent(array) if dialect and hasattr(array, "shape") else None
    if extent is None or extent[1] - extent[0] <= array.nbytes + _LARGEST_GAPS:
        return array
    return array.copy("K") if isinstance(array, np.ndarray) else array.detach().clone()
