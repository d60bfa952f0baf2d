"""The trees of a call's arguments and results as plain data.

A tree may name a class, an enum's member or a library's function. Such a name is only ever
looked up among the modules that are imported already, and what it finds is never called.
"""

from enum import Enum
from itertools import count
from typing import Any

from jitviz.dialects import LIBRARIES
from jitviz.errors import ReplayError
from jitviz.ir import Value
from jitviz.ir.tree import Branch, BranchKind, Leaf, Same, Tree, class_name
from jitviz.runtime.state.objects import branch_kind, children_of, is_module, look_up
from jitviz.storage.literals import Decoder, Encoder
from jitviz.storage.records import MAX_NESTING, check

# An object in a result that holds no array is stored by its attributes, if it is this small.
_MAX_OBJECT_PARTS = 10_000


class NamedLeaf(Leaf):
    """A leaf that is looked up when it is needed, since its module may be imported later."""

    __slots__ = ("is_argument", "name")
    name: str
    is_argument: bool

    def __init__(self, name: str, is_argument: bool) -> None:
        for field, item in (("name", name), ("is_argument", is_argument), ("digest", None)):
            object.__setattr__(self, field, item)

    @property
    def value(self) -> Any:
        found = look_up(self.name)
        if found is None or not _may_be_named(found, self.is_argument):
            raise ReplayError(f"the call holds {self.name}, which is not defined here: import it")
        return found

    def __repr__(self) -> str:
        return f"Leaf({self.name})"


def _may_be_named(item: Any, is_argument: bool) -> bool:
    """A user's function is not among them: its name does not say that it is still the same."""
    if isinstance(item, Enum):
        return True
    if not is_argument:
        return isinstance(item, type) and branch_kind(item) is not None
    package = str(getattr(item, "__module__", "")).partition(".")[0]
    return callable(item) and any(package in (own.module, *own.kin) for own in LIBRARIES.values())


def _name_of(item: Any, is_argument: bool) -> str | None:
    if not _may_be_named(item, is_argument):
        return None
    if isinstance(item, Enum):
        name = f"{class_name(type(item))}.{item.name}"
    elif isinstance(item, type):
        name = class_name(item)
    else:
        name = f"{item.__module__}:{getattr(item, '__name__', '')}"
    return name if look_up(name) is item else None


class TreeEncoder:
    def __init__(self, literals: Encoder) -> None:
        self._literals = literals
        self._spare_indices = count(-1, -1)  # a graph's own branches count up from 0

    def encode(self, tree: Tree, is_argument: bool, depth: int = 0) -> Any:
        encode = self._literals.encode
        if isinstance(tree, Value):
            return ["value", tree.node, tree.index]
        if isinstance(tree, Same):
            return ["same", tree.index]
        if isinstance(tree, NamedLeaf):
            return ["named", tree.name]
        if isinstance(tree, Branch):
            children = [
                [encode(key), self.encode(child, is_argument, depth + 1)]
                for key, child in tree.children.items()
            ]
            return ["branch", tree.index, tree.kind, class_name(tree.cls), children]
        if name := _name_of(tree.value, is_argument):
            return ["named", name]
        if not is_argument and (opened := self._open(tree.value, depth, count())):
            return self.encode(opened, is_argument, depth)
        return ["leaf", encode(tree.value), tree.digest]

    def _open(self, obj: Any, depth: int, parts: Any) -> Branch | None:
        """The branch of a plain object, such as a configuration, that the trace took whole."""
        cls: type = type(obj)
        kind = branch_kind(cls)
        children = None if is_module(obj) or depth >= MAX_NESTING else children_of(obj)
        if kind is None or children is None or (callable(obj) and not children):
            return None
        branch = Branch(next(self._spare_indices), kind, cls, {})
        for key, child in children.items():
            if next(parts) > _MAX_OBJECT_PARTS:
                return None
            opened = self._open(child, depth + 1, parts)
            if opened is None and not is_module(child) and children_of(child):
                return None  # too deep or too large, as a cycle is
            branch.children[key] = opened or Leaf(child)
        return branch


def decode_tree(item: Any, literals: Decoder, is_argument: bool, depth: int = 0) -> Tree:
    check(depth <= MAX_NESTING, f"a tree is nested more than {MAX_NESTING} deep")
    match item:
        case ["value", int(node), int(index)]:
            return literals.value_at(node, index)
        case ["same", int(index)]:
            return Same(index)
        case ["named", str(name)]:
            return NamedLeaf(name, is_argument)
        case ["leaf", value, (str() | None) as digest]:
            return Leaf(literals.decode(value), digest)
        case ["branch", int(index), str(kind), str(cls), list(pairs)]:
            children = {
                literals.decode(key): decode_tree(child, literals, is_argument, depth + 1)
                for key, child in pairs
            }
            return Branch(index, BranchKind(kind), cls, children)
    raise ValueError("a tree is of no known kind")
