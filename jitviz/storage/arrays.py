"""Arrays of any library, dtype and strides. Those that shared memory share it again."""

from __future__ import annotations

import ctypes
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
from msgspec import ValidationError
from msgspec.structs import replace

from jitviz.container import Container, Part, too_large_for_memory
from jitviz.dialects import dialect_named, dialect_of, overlap_groups, plain
from jitviz.errors import JitvizError
from jitviz.storage import numpy_arrays
from jitviz.storage.records import ArrayRecord, MemoryRecord, check

_ALIGNMENT = 64
_MAX_DIMENSIONS = 64


def _codec(library: str) -> Any:
    if library == "numpy":
        return numpy_arrays
    dialect_named(library)  # names the extra, if PyTorch is missing
    return import_module("jitviz.storage.torch_arrays")


def _part_name(memory: int) -> str:
    return f"memory/{memory}"


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Report what malformed records make Python or a library raise as damage to the file."""
    try:
        yield
    except JitvizError:
        raise
    except MemoryError as error:
        raise too_large_for_memory(name) from error
    except Exception as error:
        is_worded = type(error) in (ValueError, ValidationError)
        cause = str(error) if is_worded else f"{type(error).__name__}: {error}"
        raise Container(name, 0, {}).damaged(cause.partition("\n")[0][:300]) from error


@dataclass(eq=False)
class Memory:
    data: memoryview
    device: str
    storages: dict[int, Any] = field(default_factory=dict)  # PyTorch's, over the same bytes


@dataclass(eq=False)
class StoredArray:
    """An array that is built on first use, so that viewing a file needs no PyTorch."""

    file: str
    record: ArrayRecord
    memory: Memory | None
    components: list[StoredArray]
    grad: StoredArray | None = None
    on_built: list[Callable[[Any], None]] = field(default_factory=list)
    built: Any = None

    def get(self) -> Any:
        if self.built is None:
            with blaming(self.file):
                components = [component.get() for component in self.components]
                array = _codec(self.record.library).build(self.record, self.memory, components)
                if self.grad is not None:
                    array.grad = self.grad.get()
                for callback in self.on_built:
                    callback(array)
            self.built = array
        return self.built

    def raw(self) -> Any:
        """The elements as plain bytes, which is enough to store them again."""
        return self.memory and _elements(self.record, self.memory.data)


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
        self._arrays: list[Any] = []
        self._indices: dict[int, tuple[int, Any]] = {}  # by id, with the object that has it

    def add(self, array: Any) -> int | None:
        """The array's index, or None if it is of a kind that cannot be stored."""
        array = plain(array)
        if type(array) is StoredArray and array.built is not None:
            array = array.built
        if id(array) in self._indices:
            return self._indices[id(array)][0]
        described = _describe(array)
        if described is None:
            return None
        record, components = described
        record.components = tuple(map(self.add, components))  # type: ignore[arg-type]
        self._indices[id(array)] = (len(self.records), array)
        self.records.append(record)
        self._arrays.append(array)
        return len(self.records) - 1

    def add_grad(self, index: int) -> None:
        record, array = self.records[index], self._arrays[index]
        if type(array) is StoredArray:
            record.grad = self.add(array.grad)
        elif record.library == "torch" and record.form != "Generator":
            record.grad = self.add(_codec("torch").grad_of(array))

    def add_storage(self, index: int) -> None:
        """Keep all the memory around a tensor, and so its offset in it."""
        array = self._arrays[index]
        if type(array) is StoredArray:
            self.add(array.memory and np.frombuffer(array.memory.data, np.uint8))
        elif self.records[index].library == "torch":
            self.add(_codec("torch").whole_storage(array))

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
                record.offset = _codec(_library_of(array)).address_of(array) - start
            padding = start % _ALIGNMENT
            parts[_part_name(len(memories))] = [bytes(padding), _contents(arrays, records, start)]
            memories.append(MemoryRecord(padding, records[0].device))
        return memories, parts


def _library_of(array: Any) -> str:
    return "numpy" if type(array) is np.ndarray else "torch"


def _describe(array: Any) -> tuple[ArrayRecord, list[Any]] | None:
    if type(array) is StoredArray:
        return replace(array.record, grad=None), array.components
    dialect = dialect_of(array)
    return _codec(dialect.name).describe(array) if dialect else None


def _elements(record: ArrayRecord, memory: Any) -> np.ndarray:
    return np.ndarray(record.shape, f"V{record.itemsize}", memory, record.offset, record.strides)


def _has_memory(record: ArrayRecord) -> bool:
    occupies = record.itemsize and all(record.shape) and record.device != "meta"
    return record.form == "strided" and bool(occupies)


def _reach(record: ArrayRecord) -> tuple[int, int]:
    steps = [(n - 1) * step for n, step in zip(record.shape, record.strides, strict=True)]
    back, forth = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
    return record.offset + back, record.offset + forth + record.itemsize


def _contents(arrays: list[Any], records: list[ArrayRecord], start: int) -> memoryview:
    size = max(_reach(record)[1] for record in records)
    if records[0].device == "cpu" or _library_of(arrays[0]) == "numpy":
        memory = (ctypes.c_ubyte * size).from_address(start)
        vars(memory)["owners"] = arrays
    else:
        memory = _codec("torch").fetch(arrays[0], start, start + size)
    if any(prod(item.shape) * item.itemsize == size and all(item.strides) for item in records):
        return memoryview(memory)
    # What lies between the elements is other data of the user's, which they did not ask to save.
    own = np.zeros(size, np.uint8)
    for item in records:
        _elements(item, own)[...] = _elements(item, memory)
    return own.data


def read_arrays(
    container: Container, memory_records: list[MemoryRecord], records: list[ArrayRecord]
) -> list[StoredArray]:
    memories = [
        Memory(container.part(_part_name(index))[record.padding :], record.device)
        for index, record in enumerate(memory_records)
    ]
    arrays: list[StoredArray] = []
    for record in records:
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
        if array.record.grad is not None:
            array.grad = arrays[array.record.grad]
    return arrays
