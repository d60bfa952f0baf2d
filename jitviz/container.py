"""The checked, versioned, atomic file behind every format of ours. docs/file-formats.md has it.

A container holds named parts. Nothing is handed out before its checksum has been checked.
"""

import io
import os
import re
import shutil
import stat
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from jitviz.errors import FormatError, UsageError

FilePath = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview
Part = Bytes | list[Bytes]  # a list is written end to end
T = TypeVar("T")

# As in PNG, a transfer that changes line ends or drops the high bit breaks it.
MAGIC = b"\x89JVZ\r\n\x1a\n"
# Magic, kind, version, length of the index, length of the whole; then a checksum.
_HEADER = struct.Struct("<8s8sIIQ")
_CHECKSUM_BYTES = 16
_ALIGNMENT = 64  # what PyTorch gives its own tensors; some kernels give other bits without it
_INFLATE_STEP = 2**14  # zlib makes at most about a thousand times as much of it

MAX_INDEX_BYTES = 2**26
MAX_INFLATED_BYTES = 2**29  # all compressed parts together

_ACCESS_DENIED = 5  # all that Windows says of a file that it will not replace
_LFS_POINTER = b"version https://git-lfs."
_KINDS = {"jvt": "trace", "jvm": "lowered module", "jvdebug": "debug file"}


class FileError(FormatError, OSError):
    """The system would not let a file be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file or folder."""


class Format(NamedTuple):
    """One kind of container. A reader takes every version up to its own."""

    kind: str  # at most eight ASCII letters
    version: int
    title: str  # what errors call it: "trace"
    max_bytes: int = 2**40


class _Entry(msgspec.Struct, array_like=True):
    name: str
    stored: Annotated[int, msgspec.Meta(ge=0)]
    inflated: Annotated[int, msgspec.Meta(ge=0)] | None  # None if it is not compressed
    checksum: bytes


class Container(NamedTuple):
    """What was read. Each part is writable memory of its own, aligned for any array."""

    name: str
    version: int
    parts: dict[str, memoryview]

    def part(self, name: str) -> memoryview:
        if name not in self.parts:
            raise self.damaged(f"it has no part {name!r}")
        return self.parts[name]

    def decode(self, name: str, schema: type[T]) -> T:
        """A part that holds MessagePack, checked against a msgspec type."""
        try:
            return msgspec.msgpack.decode(self.part(name), type=schema)
        except (ValueError, RecursionError) as error:
            # msgspec checks a list's length before it builds the list.
            if limit := re.search(r"`array` of length <= (\d+) - at `(.*)`", str(error)):
                raise FormatError(
                    f"{self.name} has a list past the limit of {int(limit[1]):,} items "
                    f"(at {limit[2]} of its part {name!r})"
                ) from error
            raise self.damaged(f"its part {name!r} is malformed ({error})") from error
        except MemoryError as error:
            raise too_large_for_memory(self.name) from error

    def damaged(self, cause: str) -> FormatError:
        return _damaged(self.name, cause)


def write(
    path: FilePath, form: Format, parts: Mapping[str, Part], compress: Collection[str] = ()
) -> None:
    """Replace `path` with a container, or leave it as it was. `compress` names parts."""
    write_atomically(path, pieces_of(form, parts, compress))


def pack(form: Format, parts: Mapping[str, Part], compress: Collection[str] = ()) -> bytes:
    return b"".join(pieces_of(form, parts, compress))


def read(path: FilePath, form: Format, part_count: int | None = None) -> Container:
    """With `part_count`, only that many of the first parts are read."""
    with reading(path) as file:
        return _read(file, form, os.fspath(path), part_count)


def unpack(data: Bytes, form: Format) -> Container:
    name = f"this {form.title}"
    if not isinstance(data, Bytes):
        raise FormatError(f"a {form.title} is made of bytes, not of a {type(data).__name__}")
    _check_limits(name, form, len(data))
    check_start(name, bytes(data[: len(_LFS_POINTER)]))
    return _read(io.BytesIO(data), form, name)


def kind_of(start: bytes) -> str | None:
    """The kind of container whose file starts with these bytes, or None if it is not ours."""
    return start[8:16].rstrip(b"\0").decode("ascii", "replace") if start[:8] == MAGIC else None


def check_start(name: str, start: bytes) -> None:
    """Refuse what is no file of any format: an empty one, or a stand-in that Git left."""
    if not start:
        raise FormatError(f"{name} is empty")
    if start.startswith(_LFS_POINTER):
        raise FormatError(
            f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull` to fetch it"
        )


@contextmanager
def reading(path: FilePath) -> Iterator[BinaryIO]:
    """Open any file for reading. Whatever stops that is a `FormatError` with the cause."""
    with _file_errors("read", path), open(expanded(path), "rb") as file:
        check_start(os.fspath(path), file.read(len(_LFS_POINTER)))
        file.seek(0)
        yield file


def write_atomically(path: FilePath, content: Part | str) -> None:
    """Replace `path` with these bytes, or this text in UTF-8, or leave it as it was."""
    expanded(path)  # refuses what is no path
    write_together({path: content})


def write_together(files: Mapping[FilePath, Part | str]) -> None:
    """Write files that belong together. All are whole on disk before any replaces an old one."""
    moves: dict[FilePath, tuple[Path, Path]] = {}
    try:
        for path, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            pieces = content if isinstance(content, list) else [content]
            with _file_errors("write", path):
                given = expanded(path)
                if given.exists() and not given.is_file():
                    with open(given, "wb") as file:  # a device or pipe; a folder will refuse
                        file.writelines(pieces)
                    continue
                target = given.resolve()
                temporary = target.with_name(f".jitviz-{os.urandom(6).hex()}{target.suffix[:16]}")
                moves[path] = temporary, target
                with open(temporary, "xb") as file:
                    with suppress(FileNotFoundError):
                        shutil.copymode(target, temporary)
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
        for path, (_, target) in list(moves.items())[1:]:
            # Windows refuses this if the file is open, and would refuse to replace it too.
            with _file_errors("write", path), suppress(FileNotFoundError):
                os.replace(target, target)
        for path, (temporary, target) in moves.items():
            with _file_errors("write", path):
                os.replace(temporary, target)
    finally:
        for temporary, _ in moves.values():
            with suppress(OSError):
                temporary.chmod(stat.S_IWRITE)  # or Windows would not delete it
            with suppress(OSError):
                temporary.unlink()


def too_large_for_memory(name: str) -> FormatError:
    return FormatError(f"there is not enough memory to open {name}")


def aligned_memory(size: int) -> memoryview:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].data


def expanded(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a file's path, not a {type(path).__name__}")
    return Path(os.path.expanduser(path))


@contextmanager
def _file_errors(verb: str, path: FilePath) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        cause = str(error.strerror or error)
        if verb == "write" and getattr(error, "winerror", None) == _ACCESS_DENIED:
            cause += ". It may be read-only, or open in some program."
        raise kind(f"cannot {verb} {os.fspath(path)}: {cause}") from error


def pieces_of(
    form: Format, parts: Mapping[str, Part], compress: Collection[str] = ()
) -> list[Bytes]:
    """A container's bytes, in pieces that share the memory of `parts`."""
    entries, bodies = [], []
    for name, part in parts.items():
        given = part if isinstance(part, list) else [part]
        pieces: list[Bytes] = [memoryview(piece).cast("B") for piece in given if len(piece)]
        inflated = sum(map(len, pieces)) if name in compress else None
        if inflated is not None:
            pieces = [zlib.compress(b"".join(pieces), 1)]
        checksum = xxhash.xxh3_128()
        for piece in pieces:
            checksum.update(piece)
        entries.append(_Entry(name, sum(map(len, pieces)), inflated, checksum.digest()))
        bodies += pieces
    index = msgspec.msgpack.encode(entries)
    size = _HEADER.size + _CHECKSUM_BYTES + len(index) + sum(map(len, bodies))
    # What could not be read back is not written.
    _check_limits(f"this {form.title}", form, size, len(index), entries)
    header = _HEADER.pack(MAGIC, form.kind.encode(), form.version, len(index), size)
    return [header, xxhash.xxh3_128_digest(header + index), index, *bodies]


def _read(file: BinaryIO, form: Format, name: str, part_count: int | None = None) -> Container:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    _check_limits(name, form, size)
    header = file.read(_HEADER.size)
    if not MAGIC.startswith(header[: len(MAGIC)]):
        if header[1:4] == MAGIC[1:4]:
            raise _damaged(name, "it was copied as text, which changed its bytes")
        raise FormatError(f"{name} is not a jitviz {form.title}: it starts with {header[:8]!r}")
    if size < _HEADER.size + _CHECKSUM_BYTES:
        raise FormatError(f"{name} is truncated: it ends within its header, after {size} bytes")
    _, _, version, index_size, stated_size = _HEADER.unpack(header)
    # Before the checksum, since a later version may lay the rest out in another way.
    if (kind := kind_of(header)) != form.kind:
        found = f"a jitviz {_KINDS[kind]}" if kind in _KINDS else f"of the kind {kind!r}"
        raise FormatError(f"{name} is {found}, not a {form.title}")
    if version > form.version:
        raise FormatError(
            f"{name} is from a newer jitviz: it has version {version} of the {form.title} format, "
            f"and this one reads up to version {form.version}. Upgrade jitviz to open it."
        )
    if size < stated_size:
        raise FormatError(f"{name} is truncated: it has {size:,} of its {stated_size:,} bytes")
    _check_limits(name, form, size, index_size)
    checksum, index = file.read(_CHECKSUM_BYTES), file.read(index_size)
    if checksum != xxhash.xxh3_128_digest(header + index):
        raise _damaged(name, "its header does not match its checksum")
    entries = Container(name, version, {"index": memoryview(index)}).decode("index", list[_Entry])
    if size != stated_size or file.tell() + sum(entry.stored for entry in entries) != size:
        raise _damaged(name, "its parts do not add up to its length")
    _check_limits(name, form, size, index_size, entries)
    try:
        parts = {entry.name: _read_part(file, entry, name) for entry in entries[:part_count]}
    except MemoryError as error:
        raise too_large_for_memory(name) from error
    return Container(name, version, parts)


def _read_part(file: Any, entry: _Entry, name: str) -> memoryview:
    body = aligned_memory(entry.stored)
    if file.readinto(body) != entry.stored or xxhash.xxh3_128_digest(body) != entry.checksum:
        raise _damaged(name, f"its part {entry.name!r} does not match its checksum")
    if entry.inflated is None:
        return body
    inflater, inflated, size = zlib.decompressobj(), aligned_memory(entry.inflated), 0
    try:
        for start in range(0, len(body), _INFLATE_STEP):
            piece = inflater.decompress(body[start : start + _INFLATE_STEP])
            size += len(piece)
            if size > entry.inflated or inflater.unused_data:
                break
            inflated[size - len(piece) : size] = piece
    except zlib.error as error:
        raise _damaged(name, f"its part {entry.name!r} cannot be decompressed") from error
    if size != entry.inflated or not inflater.eof or inflater.unused_data:
        raise _damaged(name, f"its part {entry.name!r} is not of the size that it states")
    return inflated


def _check_limits(
    name: str, form: Format, size: int, index_size: int = 0, entries: Collection[_Entry] = ()
) -> None:
    """A reader calls this again as it learns each size."""
    if size > form.max_bytes:
        raise FormatError(f"{name} has {size:,} bytes, past the limit of {form.max_bytes:,}")
    if index_size > MAX_INDEX_BYTES:
        raise FormatError(f"{name} has an index past the limit of {MAX_INDEX_BYTES:,} bytes")
    if (inflated := sum(entry.inflated or 0 for entry in entries)) > MAX_INFLATED_BYTES:
        raise FormatError(
            f"{name} decompresses to {inflated:,} bytes, past the limit of {MAX_INFLATED_BYTES:,}"
        )


def _damaged(name: str, cause: str) -> FormatError:
    return FormatError(f"{name} is damaged: {cause}")
