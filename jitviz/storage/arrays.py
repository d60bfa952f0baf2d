"""Arrays of any library, dtype and strides. Those that shared memory share it again."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from msgspec import ValidationError
from msgspec.structs import replace

from jitviz.container import Container, Part, too_large_for_memory
from jitviz.dialects import LIBRARIES, dialect_of, overlap_groups, plain
from jitviz.dialects.codec import ArrayRecord, Codec, Described, Memory, codec_named
from jitviz.errors import FormatError, JitvizError
from jitviz.ir import Array
from jitviz.storage.records import MemoryRecord, check

_ALIGNMENT = 64
_MAX_DIMENSIONS = 64


def _part_name(memory: int) -> str:
    return f"memory/{memory}"


class _UnknownLibrary(Exception):
    pass


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Report what malformed records make Python or a library raise as damage to the file."""
    try:
        yield
    except JitvizError:
        raise
    except _UnknownLibrary as library:
        raise FormatError(
            f"no dialect is registered for the array library {library}. Register it first. "
            f"If there is none, {name} is damaged: it holds arrays of {library}"
        ) from None
    except MemoryError as error:
        raise too_large_for_memory(name) from error
    except Exception as error:
        is_worded = type(error) in (ValueError, ValidationError)
        cause = str(error) if is_worded else f"{type(error).__name__}: {error}"
        raise Container(name, 0, {}).damaged(cause.partition("\n")[0][:300]) from error


@dataclass(eq=False)
class StoredArray:
    """An array that is built on first use, so that viewing a file does not need its library."""

    file: str
    record: ArrayRecord
    memory: Memory | None
    components: list[StoredArray]
    grad: StoredArray | None = None
    on_built: list[Callable[[Array], None]] = field(default_factory=list)
    built: Array = None

    def get(self) -> Array:
        if self.built is None:
            with blaming(self.file):
                components = [component.get() for component in self.components]
                array = codec_named(self.record.library).build(self.record, self.memory, components)
                if self.grad is not None:
                    array.grad = self.grad.get()
                for callback in self.on_built:
                    callback(array)
            self.built = array
        return self.built

    def raw(self) -> np.ndarray | None:
        """The elements as plain bytes, which is enough to store them again."""
        return _elements(self.record, self.memory.data) if self.memory else None


class Deferred(UserDict[Any, Any]):
    """A dict whose stored arrays, alone or in a tuple, are built when they are looked up."""

    def __getitem__(self, key: Any) -> Any:
        item = self.data[key]
        return tuple(map(_built, item)) if type(item) is tuple else _built(item)


def _built(item: Any) -> Any:
    return item.get() if type(item) is StoredArray else item


def undisturbed(arrays: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The same mapping, but looking into it builds no stored array."""
    return arrays.data if isinstance(arrays, Deferred) else arrays


class ArrayWriter:
    def __init__(self) -> None:
        self.records: list[ArrayRecord] = []
        self._arrays: list[Array] = []
        self._indices: dict[int, int] = {}  # by id

    def add(self, array: Array) -> int | None:
        """The array's index, or None if it is of a kind that cannot be stored."""
        array = plain(array)
        if type(array) is StoredArray and array.built is not None:
            array = array.built
        if id(array) in self._indices:
            return self._indices[id(array)]
        described: Described | None = None
        if type(array) is StoredArray:
            described = replace(array.record, grad=None), array.components
        elif dialect_of(array):
            described = _codec_of(array).describe(array)
        if described is None:
            return None
        record, components = described
        record.components = tuple(map(self.add, components))  # type: ignore[arg-type]
        self._indices[id(array)] = len(self.records)
        self.records.append(record)
        self._arrays.append(array)
        return len(self.records) - 1

    def add_grad(self, index: int) -> None:
        record, array = self.records[index], self._arrays[index]
        if type(array) is StoredArray:
            record.grad = self.add(array.grad)
        else:
            record.grad = self.add(codec_named(record.library).grad_of(array))

    def add_storage(self, index: int) -> None:
        """Keep all the memory around an array, and so its offset in it."""
        array = self._arrays[index]
        if type(array) is StoredArray:
            self.add(array.memory and np.frombuffer(array.memory.data, np.uint8))
        else:
            self.add(codec_named(self.records[index].library).whole_storage(array))

    def lay_out(self) -> tuple[list[MemoryRecord], dict[str, Part]]:
        """Give each array its place. The parts may be views of the arrays' own memory."""
        placed = [index for index, record in enumerate(self.records) if _has_memory(record)]
        memories: list[MemoryRecord] = []
        parts: dict[str, Part] = {}
        given = [self._arrays[index] for index in placed]
        real = [array.raw() if type(array) is StoredArray else array for array in given]
        for group in overlap_groups(real):
            arrays = [real[member] for member, _ in group]
            records = [self.records[placed[member]] for member, _ in group]
            start = min(address for _, address in group)
            for array, record in zip(arrays, records, strict=True):
                record.memory = len(memories)
                record.offset = _codec_of(array).address_of(array) - start
            padding = start % _ALIGNMENT
            parts[_part_name(len(memories))] = [bytes(padding), _contents(arrays, records, start)]
            memories.append(MemoryRecord(padding, records[0].device))
        return memories, parts


def _codec_of(array: Array) -> Codec:
    dialect = dialect_of(array)
    assert dialect is not None
    return codec_named(dialect.name)


def _elements(record: ArrayRecord, memory: memoryview | np.ndarray) -> np.ndarray:
    return np.ndarray(record.shape, f"V{record.itemsize}", memory, record.offset, record.strides)


def _has_memory(record: ArrayRecord) -> bool:
    occupies = record.itemsize and all(record.shape) and record.device != "meta"
    return record.form == "strided" and bool(occupies)


def _reach(record: ArrayRecord) -> tuple[int, int]:
    steps = [(n - 1) * step for n, step in zip(record.shape, record.strides, strict=True)]
    back, forth = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
    return record.offset + back, record.offset + forth + record.itemsize


def _contents(arrays: list[Array], records: list[ArrayRecord], start: int) -> memoryview:
    size = max(_reach(record)[1] for record in records)
    memory = _codec_of(arrays[0]).read(arrays, start, size)
    if any(prod(item.shape) * item.itemsize == size and all(item.strides) for item in records):
        return memory
    # What lies between the elements is other data of the user's, which they did not ask to save.
    own = np.zeros(size, np.uint8)
    for item in records:
        _elements(item, own)[...] = _elements(item, memory)
    return own.data


def check_library(name: str) -> None:
    if name not in LIBRARIES:
        raise _UnknownLibrary(repr(name[:40]))


def read_arrays(
    container: Container, memory_records: list[MemoryRecord], records: list[ArrayRecord]
) -> list[StoredArray]:
    memories = [
        Memory(container.part(_part_name(index))[record.padding :], record.device)
        for index, record in enumerate(memory_records)
    ]
    arrays: list[StoredArray] = []
    for record in records:
        check_library(record.library)
        check(len(record.shape) <= _MAX_DIMENSIONS, "an array has too many dimensions")
        check(_has_memory(record) == (record.memory is not None), "an array has no memory")
        memory = None if record.memory is None else memories[record.memory]
        if memory is not None:
            start, end = _reach(record)
            check(start >= 0 and end <= len(memory.data), "an array reaches outside its memory")
        components = [arrays[index] for index in record.components]
        check(not any(item.components for item in components), "an array's components nest")
        arrays.append(StoredArray(container.name, record, memory, components))
    for array in arrays:
        array.grad = None if array.record.grad is None else arrays[array.record.grad]
    return arrays
