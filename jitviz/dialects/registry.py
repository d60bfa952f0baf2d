"""The registered array libraries, and which of them an op or an array belongs to."""

import sys
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import import_module

from jitviz.dialects.base import Dialect
from jitviz.dialects.facts import OpInfo
from jitviz.errors import ReplayError, require
from jitviz.ir.files import declare_frameworks


@dataclass(frozen=True)
class Library:
    """What is known of an array library without importing it. A saved trace opens on this alone."""

    name: str  # as in `ArrayType.library`
    package: str  # its module `dialect` has the `DIALECT`, and is imported on first use
    op_prefixes: tuple[str, ...]  # what its ops' names have before the first dot
    is_array_class: Callable[[type], bool] = lambda cls: False
    module: str | None = None  # traces follow the library once this is imported
    kin: tuple[str, ...] = ()  # other packages whose functions count as its own
    compilers: tuple[str, ...] = ()  # the modules of its compiler, which a trace does not look into
    switches: tuple[str, ...] = ()  # functions that tell a global mode, on which code may branch
    op_info: type[OpInfo] = OpInfo
    requires: tuple[str, str] | None = None  # a module to import, and the extra that brings it
    custom_ops: Container[str] = ()  # those that users gave it here, under prefixes of their own
    is_lowerable: bool = False  # whether the back ends take its arrays
    has_devices: bool = False  # whether a file's arrays can go to other ones
    borrows_arrays: str | None = None  # the library whose arrays it uses, if it has none
    # For `jv.load`: by a class of its programs, what makes a graph of one. Both as "module:name".
    programs: Mapping[str, str] = field(default_factory=dict)
    # How the ops that a remote call may name start: as ops, and in a message.
    remote_prefixes: tuple[str, str] | None = None

    @property
    def is_imported(self) -> bool:
        return sys.modules.get(self.module or "") is not None


LIBRARIES: dict[str, Library] = {}


def register(library: Library) -> None:
    LIBRARIES[library.name] = library
    _dialect_of_class.cache_clear()
    op_info.cache_clear()
    if library.module:
        declare_frameworks(library.module, library.package)


@cache
def dialect_named(name: str) -> Dialect:
    if name not in LIBRARIES:
        raise ReplayError(f"no dialect is registered for the array library {name!r}")
    library = LIBRARIES[name]
    if library.requires:
        require(*library.requires)
    return import_module(f"{library.package}.dialect").DIALECT


def imported_dialects() -> list[Dialect]:
    """Those whose arrays the program can have made so far."""
    return [dialect_named(name) for name, library in LIBRARIES.items() if library.is_imported]


@lru_cache(maxsize=8192)
def op_info(op: str) -> OpInfo:
    """An op of no known library gets the facts that its name suggests, so that it can be shown."""
    library = find_library(op)
    return library.op_info(op) if library else OpInfo(op)


def find_library(op: str) -> Library | None:
    prefix = op.partition(".")[0]
    owners = [library for library in LIBRARIES.values() if op in library.custom_ops]
    owners += [library for library in LIBRARIES.values() if prefix in library.op_prefixes]
    return owners[0] if owners else None


def library_of_op(op: str) -> str:
    if library := find_library(op):
        return library.name
    prefix = op.partition(".")[0]
    raise ReplayError(f"{op} is not an array op: no array library here has the prefix {prefix!r}")


def dialect_of(obj: object) -> Dialect | None:
    """The dialect of an array that jitviz can trace, or None for anything else."""
    dialect = _dialect_of_class(type(obj))  # type: ignore[arg-type]
    return dialect if dialect is not None and dialect.accepts(obj) else None


@lru_cache(maxsize=1024)
def _dialect_of_class(cls: type) -> Dialect | None:
    # The latest first, so that a library may build on an earlier one's classes.
    owners = (library for library in reversed(LIBRARIES.values()) if library.is_array_class(cls))
    return next((dialect_named(library.name) for library in owners), None)
