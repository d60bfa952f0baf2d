"""Modules: a hierarchy of named parameters, with methods that are graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jitviz.dialects import dialect_of
from jitviz.display import Displayable
from jitviz.errors import UsageError
from jitviz.ir import map_leaves
from jitviz.ir.scope import join_path
from jitviz.ir.tree import BranchKind, child_path
from jitviz.runtime.method import GraphFunction, Method
from jitviz.runtime.objects import MAX_DEPTH, branch_kind, children_of, holds_data, is_module


class NoSuchMember(UsageError, AttributeError):
    """A module has no method, submodule or parameter of this name."""


class Module(Displayable):
    """Made by `jv.trace_module` and `jv.load`. Methods, submodules and parameters are attributes.

    Calling it calls `forward`, or else its only method.
    """

    def __init__(
        self,
        type_name: str,
        *,
        functions: Mapping[str, GraphFunction] | None = None,
        children: Mapping[str, Module] | None = None,
        parameters: Mapping[str, Any] | None = None,
        buffers: Mapping[str, Any] | None = None,
        raw: Any = None,
    ) -> None:
        self._type_name = type_name
        self._raw = self if raw is None else raw
        self._children = dict(children or {})
        self._stored = (dict(parameters or {}), dict(buffers or {}))
        self._methods = {name: Method(self, item) for name, item in (functions or {}).items()}

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module under the name "", then every one inside it, depth first."""
        pending, seen = [("", self)], set()
        while pending:
            path, module = pending.pop()
            if module not in seen:
                seen.add(module)
                yield path, module
                children = reversed(module._children.items())
                pending += [(join_path(path, name), child) for name, child in children]

    def named_methods(self) -> Iterator[tuple[str, Method]]:
        """Every method, a submodule's under a dotted name."""
        for path, module in self.named_modules():
            for name, method in module._methods.items():
                yield join_path(path, name), method

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """Every weight as it is now, under the name that its node has as a label."""
        return self._named_arrays(0)

    def named_buffers(self) -> Iterator[tuple[str, Any]]:
        """The buffers of PyTorch modules, such as running statistics."""
        return self._named_arrays(1)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._methods[self._main_method()](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_methods" not in vars(self):  # `copy` asks before there is any state
            raise AttributeError(name)
        for members in (self._methods, self._children, *self._own_arrays()):
            if name in members:
                return members[name]
        if container := self._container(name):
            return container
        traced = ", ".join(self._methods) or "none"
        raise NoSuchMember(
            f"{self._type_name} has no method, submodule or parameter {name!r}. "
            f"Its traced methods: {traced}."
        )

    def __getitem__(self, name: str | int) -> Any:
        """A method or submodule by its full name, or a `Sequential`'s child by its position."""
        found = dict(self.named_modules()) | dict(self.named_methods())
        if str(name) not in found:
            raise NoSuchMember(f"{self._type_name} has no method or submodule {name!r}")
        return found[str(name)]

    __iter__ = None  # Python would otherwise iterate through `__getitem__`

    def __dir__(self) -> list[str]:
        members = (self._methods, self._children, *self._own_arrays())
        names = [name for table in members for name in table if name.isidentifier()]
        return [*super().__dir__(), *names]

    def __repr__(self) -> str:
        names = ", ".join(name for name, _ in self.named_methods())
        return f"<Module {self._type_name}: {names or 'no traced methods'}>"

    def _main_method(self) -> str:
        for name in ("forward", "__call__"):
            if name in self._methods:
                return name
        if len(self._methods) == 1:
            return next(iter(self._methods))
        names = ", ".join(name for name, _ in self.named_methods()) or "none"
        raise UsageError(f"{self._type_name} has no traced forward. Its traced methods: {names}.")

    def _container(self, name: str) -> Any:
        """A plain object's list or dict of weights and submodules, or None."""
        if not any(key.startswith(f"{name}[") for key in (*self._children, *self._own_arrays()[0])):
            return None
        modules = {id(child._raw): child for child in self._children.values()}
        return map_leaves(getattr(self._raw, name), lambda item: modules.get(id(item), item))

    def _own_arrays(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Parameters and buffers. They are read from the live object, which may rebind them."""
        if self._raw is self:
            return self._stored
        raw: Any = self._raw
        if is_module(raw):
            return dict(raw.named_parameters(recurse=False)), dict(raw.named_buffers(recurse=False))
        return {name: item for name, item in _members(raw) if _is_weight(item)}, {}

    def _named_arrays(self, role: int) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules():
            for name, array in module._own_arrays()[role].items():
                if id(array) not in seen:
                    seen.add(id(array))
                    yield join_path(path, name), array


def module_of(obj: Any) -> Module:
    """The hierarchy of a PyTorch module or a plain object, with no methods yet."""
    root = Module(type(obj).__name__, raw=obj)
    made, pending = {id(obj): root}, [root]
    while pending:
        module = pending.pop()
        raw = module._raw
        for name, item in raw.named_children() if is_module(raw) else _members(raw):
            if _is_submodule(item):
                if id(item) not in made:
                    made[id(item)] = Module(type(item).__name__, raw=item)
                    pending.append(made[id(item)])
                module._children[name] = made[id(item)]
    return root


def _is_weight(item: Any) -> bool:
    return dialect_of(item) is not None and hasattr(item, "shape")


def _is_submodule(item: Any) -> bool:
    cls = type(item)
    return is_module(item) or (holds_data(cls) and branch_kind(cls) is BranchKind.OBJECT)


def _members(obj: Any) -> Iterator[tuple[str, Any]]:
    """The arrays and objects that `obj` holds, directly or through lists, tuples and dicts."""
    pending, seen = [("", obj, 0)], set()
    while pending:
        path, item, depth = pending.pop()
        if depth and (_is_weight(item) or _is_submodule(item)):
            yield path, item
        elif depth < MAX_DEPTH and id(item) not in seen and (not depth or holds_data(type(item))):
            seen.add(id(item))
            children = reversed((children_of(item) or {}).items())
            pending += [(child_path(path, key), child, depth + 1) for key, child in children]
