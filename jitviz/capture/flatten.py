"""Turning the objects that go into and come out of a traced call into trees."""

from collections import UserDict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

from jitviz.capture.recorder import Recorder
from jitviz.dialects import dialect_of, plain
from jitviz.ir import map_leaves
from jitviz.ir.tree import Branch, BranchKind, Leaf, Same, Tree, child_path, tree_values
from jitviz.runtime.state import objects

# From an object and its path: its tree and what to pass in its place, or None to look inside it.
Intake = Callable[[object, str], tuple[Tree, object] | None]


class Flattener:
    def __init__(self, recorder: Recorder, is_scanned: Callable[[object], bool]) -> None:
        self._recorder = recorder
        self._is_scanned = is_scanned
        self._branches: dict[int, tuple[object, int]] = {}  # by id: a mutable one, and its index
        self.paths: dict[int, str] = {}  # of the mutable objects among the arguments, by id
        self.parts: list[tuple[object, str]] = []  # all that hold others, with their paths
        self._indices = count()
        self._arguments: list[tuple[object, Branch, dict[object, object]]] = []
        self._sealed: list[tuple[str, Leaf]] = []

    def argument(self, obj: Any, path: str, intake: Intake, depth: int = 0) -> tuple[Tree, object]:
        """The tree of `obj`, and `obj` with stand-ins put in where `intake` gave some."""
        if type(obj) in objects.PRIMITIVES:
            return Leaf(obj), obj
        if id(obj) in self._branches:
            return Same(self._branches[id(obj)][1]), obj
        if taken := intake(obj, path):
            return taken
        children = objects.children_of(obj) if depth < objects.MAX_DEPTH else None
        if children is None:
            return self._seal(obj, path), obj
        branch = self.new_branch(obj)
        self.parts.append((obj, path))
        changed = {}
        for key, child in children.items():
            # People index a `UserDict`, such as a tokenizer's output, and never its `data`.
            hidden = isinstance(obj, UserDict) and key == objects.attribute("data")
            inner_path = path if hidden else child_path(path, key)
            branch.children[key], passed = self.argument(child, inner_path, intake, depth + 1)
            if passed is not child:
                changed[key] = passed
        if branch.kind is not BranchKind.TUPLE:
            self._arguments.append((obj, branch, children | changed))
            self.paths[id(obj)] = path
            for key, passed in changed.items():
                objects.set_child(obj, key, passed)
        elif changed:
            rebuilt = objects.new_tuple(type(obj), children | changed)
            self._recorder.stand_ins.note_rebuilt(obj, rebuilt)
            return branch, rebuilt
        return branch, obj

    def _seal(self, obj: object, path: str) -> Leaf:
        if isinstance(obj, Iterator):
            self._recorder.obstruct(f"argument {path} is an iterator, whose items are not traced")
            return Leaf(obj)
        leaf = Leaf(obj, objects.content_digest(obj))
        if leaf.digest:
            self._sealed.append((path, leaf))
        return leaf

    def new_branch(self, obj: object) -> Branch:
        kind = objects.branch_kind(type(obj))
        assert kind is not None
        branch = Branch(next(self._indices), kind, type(obj), {})
        if kind is not BranchKind.TUPLE:
            self._branches[id(obj)] = (obj, branch.index)
        return branch

    def updates(self) -> list[Branch]:
        """The new contents of each container among the arguments that has changed."""
        for path, leaf in self._sealed:
            if objects.content_digest(leaf.value) != leaf.digest:
                kind = type(leaf.value).__name__
                self._recorder.obstruct(f"the call changed argument {path}, an untraced {kind}")
        updates = []
        for obj, branch, before in self._arguments:
            now = objects.children_of(obj)
            if now is None:
                self._recorder.obstruct("the call filled a container past what a trace looks into")
            elif list(now) != list(before) or any(now[key] is not before[key] for key in now):
                children = {key: self.result(child) for key, child in now.items()}
                updates.append(Branch(branch.index, branch.kind, branch.cls, children))
        return updates

    def result(self, obj: object, depth: int = 0) -> Tree:
        if type(obj) in objects.PRIMITIVES:
            return Leaf(obj)
        if dialect_of(obj):
            return self._recorder.value_of(obj)
        if id(obj) in self._branches:
            return Same(self._branches[id(obj)][1])
        if isinstance(obj, Future) and obj.done() and not obj.cancelled() and not obj.exception():
            index, inner = next(self._indices), self.result(obj.result(), depth + 1)
            return Branch(index, BranchKind.TUPLE, Future, {0: inner})
        outside = objects.is_module(obj) or (self._is_scanned(obj) and not isinstance(obj, tuple))
        children = None if outside or depth >= objects.MAX_DEPTH else objects.children_of(obj)
        if children is None:
            return Leaf(obj)
        first_new = len(self._branches)
        branch = self.new_branch(obj)
        for key, child in children.items():
            # A traced key escaped when it was hashed.
            branch.children[map_leaves(key, plain)] = self.result(child, depth + 1)
        if branch.kind is BranchKind.OBJECT and not any(tree_values(branch)):
            while len(self._branches) > first_new:
                self._branches.popitem()
            return Leaf(obj)
        return branch

    def returned(self, result: Any) -> Tree:
        """The tree of what the traced function returned."""
        for item in result if type(result) in (tuple, list) else [result]:
            lazy = isinstance(item, Iterator | Awaitable)
            if isinstance(item, partial):
                lazy = any(map(dialect_of, (*item.args, *item.keywords.values())))
            if lazy or (type(item) is FunctionType and item.__closure__):
                kind = type(item).__name__
                self._recorder.obstruct(f"the result is a {kind}, which runs after the trace ends")
        return self.result(result)

    def restore(self, original_of: Callable[[object], object] | None = None) -> None:
        """Put the real arrays back into the containers among the arguments."""
        for obj, _, _ in self._arguments:
            for key, child in (objects.children_of(obj) or {}).items():
                if id(child) in self.paths:
                    continue  # it has a turn of its own
                real = self._recorder.stand_ins.unwrap(child)
                if (real := original_of(real) if original_of else real) is not child:
                    objects.set_child(obj, key, real)

    def clear(self) -> None:
        self._arguments.clear()
        self.parts.clear()
        self._branches.clear()
