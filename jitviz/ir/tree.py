"""The Python structure around a graph's arrays: its arguments, its result and its updates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from jitviz.ir.node import Value


class BranchKind(StrEnum):
    TUPLE = "tuple"  # named tuples too
    LIST = "list"  # deques too
    DICT = "dict"
    OBJECT = "object"  # nothing but attributes


class Attribute(NamedTuple):
    """The key of an attribute, as opposed to that of an item."""

    name: str


@dataclass(frozen=True, slots=True)
class Leaf:
    """Anything that holds no traced array: a number, a string, a function, a module.

    An argument that can change without our seeing it, such as a pandas frame, has a `digest`.
    """

    value: Any
    digest: str | None = None


@dataclass(frozen=True, slots=True)
class Branch:
    """A container or object. `index` numbers it among all the branches of one graph.

    `cls` is the class, or its `module:qualname` in a graph read from a file.
    """

    index: int
    kind: BranchKind
    cls: type | str
    children: dict[Any, Tree]


@dataclass(frozen=True, slots=True)
class Same:
    """The very object of the branch with this index, met again."""

    index: int


Tree = Value | Leaf | Branch | Same


def class_name(cls: type | str) -> str:
    return cls if isinstance(cls, str) else f"{cls.__module__}:{cls.__qualname__}"


def child_path(path: str, key: Any) -> str:
    if type(key) is Attribute:
        return f"{path}.{key.name}" if path else key.name
    return f"{path}[{key!r}]" if isinstance(key, int | str) else f"{path}[...]"


def tree_values(tree: Tree | None, path: str = "") -> Iterator[tuple[str, Value]]:
    """Each value in `tree`, depth first, with the Python expression that reaches it."""
    if isinstance(tree, Value):
        yield path, tree
    elif isinstance(tree, Branch):
        for key, child in tree.children.items():
            yield from tree_values(child, child_path(path, key))
