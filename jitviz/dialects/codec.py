"""How a library's arrays become records and memory, and come back. `storage` writes those."""

import ctypes
from dataclasses import dataclass, field
from functools import cache
from pkgutil import resolve_name
from typing import Annotated, Any

from msgspec import Meta, Struct

from jitviz.dialects.base import Dialect
from jitviz.dialects.registry import dialect_named
from jitviz.ir import Array, ArrayType, Form

Index = Annotated[int, Meta(ge=0, le=2**53)]


class Record(Struct, array_like=True, gc=False):
    pass


class ArrayRecord(Record):
    """`form` says which fields matter. Offset and strides are in bytes."""

    library: str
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


@dataclass(eq=False)
class Memory:
    data: memoryview
    device: str
    storages: dict[int, Any] = field(default_factory=dict)  # a codec's own objects over these bytes


Described = tuple[ArrayRecord, list[Array]]


class Codec:
    """By default an array is stored as a NumPy array. A library subclasses this to keep more."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def describe(self, array: Array) -> Described | None:
        """A record without its place in memory, and its components. None if it cannot be stored."""
        kind = self.dialect.type_of(array)
        if kind.form not in (Form.ARRAY, Form.SCALAR):
            return None
        record = ArrayRecord(
            kind.library, kind.form, kind.dtype, itemsize=kind.itemsize, device=kind.device
        )
        return record, [self.dialect.to_numpy(array)]

    def build(self, record: ArrayRecord, memory: Memory | None, components: list[Array]) -> Array:
        (data,), form = components, Form(record.form)
        kind = ArrayType(
            record.library, record.dtype, data.shape, record.itemsize, record.device, form
        )
        return self.dialect.from_numpy(data, kind)

    def address_of(self, array: Array) -> int:
        """Where the first element of an array of the form "strided" lies."""
        return array.__array_interface__["data"][0]

    def read(self, arrays: list[Array], start: int, size: int) -> memoryview:
        """The bytes from an address on, which these arrays hold between them."""
        memory = (ctypes.c_ubyte * size).from_address(start)
        vars(memory)["owners"] = arrays
        return memoryview(memory)

    def grad_of(self, array: Array) -> Array | None:
        return None

    def whole_storage(self, array: Array) -> Array | None:
        """All the memory around the array, if ops can read that."""
        return None

    def symbol_of(self, literal: object) -> str | None:
        """The name from which `Dialect.literal` gives this object back, if it has one."""
        return None


@cache
def codec_named(library: str) -> Codec:
    dialect = dialect_named(library)
    return Codec(dialect) if dialect.codec is None else resolve_name(dialect.codec)(dialect)


def check(condition: object, fault: str) -> None:
    """The reader of a file reports this as damage."""
    if not condition:
        raise ValueError(fault)
