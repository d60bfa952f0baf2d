"""Scopes: the calls of modules and functions that group a graph's nodes."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct

from jitviz.ir.source import Stack


class ScopeKind(StrEnum):
    ROOT = "root"
    MODULE = "module"
    FUNCTION = "function"
    NAMED = "named"


class Scope(Struct, eq=False, gc=False):
    """One call. Two calls of a module are two scopes with one `path`.

    `id` is the index in `Graph.scopes`, so a parent's is below its children's. `name` is what
    the path adds to the parent's, and may hold dots (`h.0`). `type_name` is a module's class.
    """

    id: int
    parent: Scope | None
    name: str
    path: str
    kind: ScopeKind
    type_name: str = ""
    call_site: Stack | None = None

    def __repr__(self) -> str:
        return f"<Scope {self.id}: {self.path!r}>"

    def lineage(self) -> Iterator[Scope]:
        """This scope, then each one around it, ending with the root."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def matches(self, glob: str) -> bool:
        """Whether `glob` names this scope or one around it, a never-called `ModuleList` too."""
        around = (scope for scope in self.lineage() if scope.parent or scope is self)
        return any(_matches(scope.path, glob) for scope in around)


@lru_cache(maxsize=65536)
def _matches(path: str, glob: str) -> bool:
    # Brackets are a set of characters, or else an index, as in `*.layers[0]`.
    globs = {glob, glob.replace("[", "[[]")}
    return any(fnmatchcase(path, start + rest) for start in globs for rest in ("", ".*", "[[]*"))


def join_path(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner
