"""Matching a call's arguments against a graph's trees, and building its results from them."""

import reprlib
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

from jitviz.dialects import dialect_named, dialect_of
from jitviz.errors import RETRACE, ReplayError
from jitviz.ir import Array, Symbol, Value
from jitviz.ir.tree import Attribute, Branch, BranchKind, Leaf, Same, Tree, child_path, class_name
from jitviz.runtime.state import objects


def resolve_symbol(literal: Any) -> Any:
    if type(literal) is Symbol:
        return dialect_named(literal.library).literal(literal.name)
    return literal


class Binding:
    """The arrays and containers of one call, by the values and branches that they stand for."""

    def __init__(self, modules: Collection[int] = ()) -> None:
        """Another module may be given in place of those with these ids."""
        self.substitutes: dict[int, Any] = {}
        self._modules = modules
        self.arrays: dict[Value, Array] = {}
        self.containers: dict[int, Any] = {}
        self._paths: dict[int, str] = {}

    def match(self, tree: Tree, obj: Any, path: str) -> None:
        """Take the arrays from `obj`, or raise `ReplayError` if its Python parts differ."""
        if isinstance(tree, Value):
            if dialect_of(obj) is None:
                raise _differs(path, f"{tree.type.library} {tree.type}", reprlib.repr(obj))
            if self.arrays.setdefault(tree, obj) is not obj:
                raise _differs(path, "the same array as another argument", "a separate one")
        elif isinstance(tree, Same):
            if self.containers.get(tree.index, obj) is not obj:
                raise _differs(path, "the same object as another argument", "a separate one")
        elif isinstance(tree, Leaf):
            if id(tree.value) in self._modules and type(obj) is type(tree.value):
                self.substitutes[id(tree.value)] = obj
            elif not _matches(tree, obj):
                changed = "different inside" if tree.value is obj else reprlib.repr(obj)
                raise _differs(path, reprlib.repr(tree.value), changed)
        else:
            self._match_branch(tree, obj, path)

    def _match_branch(self, branch: Branch, obj: Any, path: str) -> None:
        children = objects.children_of(obj)
        if children is None or class_name(type(obj)) != class_name(branch.cls):
            was = class_name(branch.cls).rpartition(":")[2]
            raise _differs(path, f"of type {was}", f"of type {type(obj).__qualname__}")
        traced = branch.children
        # The program may have looped over the items, so their order counts.
        is_unordered = branch.kind in (BranchKind.OBJECT, BranchKind.MAPPING)
        in_order = is_unordered or _item_keys(children) == _item_keys(traced)
        if not in_order or children.keys() != traced.keys():
            raise _differs(path, _describe(branch.kind, traced), _describe(branch.kind, children))
        if branch.kind is not BranchKind.TUPLE and self._paths.setdefault(id(obj), path) != path:
            raise _differs(path, "a separate object", f"the same as {self._paths[id(obj)]}")
        self.containers[branch.index] = obj
        for key, child in traced.items():
            self.match(child, children[key], child_path(path, key))

    def build(self, tree: Tree, arrays: Mapping[Value, Array]) -> Any:
        if isinstance(tree, Value):
            return arrays[tree]
        if isinstance(tree, Leaf):
            return self.substitutes.get(id(tree.value), resolve_symbol(tree.value))
        if isinstance(tree, Same):
            if tree.index not in self.containers:
                raise ReplayError("the result holds an object of the traced call's own")
            return self.containers[tree.index]
        if class_name(tree.cls) == class_name(Future):  # a fork's, which the call did not await
            future: Future[Any] = Future()
            future.set_result(self.build(tree.children[0], arrays))
            return future
        cls = _class_of(tree)
        if tree.kind is BranchKind.TUPLE:
            self.containers[tree.index] = objects.new_tuple(cls, self._build_children(tree, arrays))
        else:
            self.containers[tree.index] = objects.new_empty(cls)
            self.update(tree, arrays)
        return self.containers[tree.index]

    def update(self, branch: Branch, arrays: Mapping[Value, Array]) -> None:
        """Give the container that `branch` stands for the contents that it lists."""
        objects.set_children(self.containers[branch.index], self._build_children(branch, arrays))

    def _build_children(self, branch: Branch, arrays: Mapping[Value, Array]) -> dict[Any, Any]:
        return {key: self.build(child, arrays) for key, child in branch.children.items()}


def _matches(leaf: Leaf, obj: Any) -> bool:
    expected = resolve_symbol(leaf.value)
    if leaf.digest is not None:
        return objects.content_digest(obj) == leaf.digest
    if type(expected) in objects.PRIMITIVES:
        return objects.same_primitive(expected, obj)
    return expected is obj or (type(expected) is type(obj) and (expected == obj) is True)


def _item_keys(children: Mapping[Any, Any]) -> list[Any]:
    return [key for key in children if type(key) is not Attribute]


def _describe(kind: BranchKind, children: Mapping[Any, Any]) -> str:
    if kind in (BranchKind.TUPLE, BranchKind.LIST):
        return f"of length {len(children)}"
    keys = [key.name if type(key) is Attribute else key for key in children]
    return f"made of {reprlib.repr(keys)}"


def _differs(path: str, was: str, now: str) -> ReplayError:
    return ReplayError(f"argument {path} was {was} when traced, and is {now} now. {RETRACE}")


def _class_of(branch: Branch) -> Any:
    """A class that a file names must be imported already, and be one that only holds data."""
    if not isinstance(branch.cls, str):
        return branch.cls
    module, _, qualified_name = branch.cls.partition(":")
    found = objects.look_up(branch.cls)
    if not isinstance(found, type) or objects.branch_kind(found) is not branch.kind:
        raise ReplayError(
            f"the result holds a {qualified_name} from {module}, which is not defined here. "
            "Import or define that class first."
        )
    if hasattr(found, "__del__"):
        raise ReplayError(f"a file may not build a {qualified_name}, which has a finaliser")
    return found
