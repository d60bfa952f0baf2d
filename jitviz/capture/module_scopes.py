"""The scopes of PyTorch modules, and their names."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.frames import outwards, variables_of
from jitviz.ir import Graph, Scope, ScopeKind, Stack
from jitviz.ir.scope import join_path

_MODULE = ScopeKind.MODULE


class Inside(NamedTuple):
    """The innermost running module."""

    module: Any
    qualified: str  # its name under the outermost module
    prefix: str  # the path of the outermost module
    names: dict[int, str]  # the qualified name of each module there, by id
    awaits_call: bool  # its own `__call__` opened the scope, and `Module.__call__` is to come


class ModuleScopes:
    def __init__(
        self,
        graph: Graph,
        is_outer: Callable[[FrameType], bool],
        on_module: Callable[[Any, str], None],
    ) -> None:
        self.root: Any = None  # the traced module, whose scope is the root
        self._graph = graph
        self._is_outer = is_outer
        self._on_module = on_module
        self._names: dict[int, tuple[Any, dict[int, str]]] = {}

    def enter(
        self,
        frame: FrameType,
        scope: Scope,
        inside: Inside | None,
        stack: Stack | None,
        called: bool,
    ) -> tuple[Scope, Inside]:
        """Enter a module's method, or with `called`, `Module.__call__`."""
        module = frame.f_locals["self"]
        awaits_call = not called and frame.f_code.co_name == "__call__"
        if inside is None and module is self.root:
            return scope, Inside(module, "", scope.path, self._names_in(module), awaits_call)
        if inside and module is inside.module:
            if not called:
                return scope, inside
            if inside.awaits_call:
                return scope, inside._replace(awaits_call=False)
            name, path, entered = "", scope.path, inside
        elif inside and (qualified := inside.names.get(id(module)) or _added(module, inside)):
            entered = Inside(module, qualified, inside.prefix, inside.names, awaits_call)
            outer = inside.qualified and inside.qualified + "."
            if qualified.startswith(outer):
                name = qualified[len(outer) :]
                path = join_path(scope.path, name)
            else:  # it is registered under another parent
                name, path = qualified, join_path(inside.prefix, qualified)
        else:
            variable = self._variable_of(module, frame)
            name = variable or type(module).__name__
            path = join_path(scope.path, name)
            entered = Inside(module, "", path, self._names_in(module), awaits_call)
            if called or variable:
                self._on_module(module, name)
        type_name = type(module).__name__
        return self._graph.add_scope(scope, name, _MODULE, type_name, stack, path), entered

    def _names_in(self, module: Any) -> dict[int, str]:
        if id(module) not in self._names:
            found = _named_modules(module)  # kept, so that no id is reused
            self._names[id(module)] = (found, {id(child): name for name, child in found})
        return self._names[id(module)][1]

    def _variable_of(self, module: Any, start: FrameType) -> str | None:
        for frame in filter(is_users_frame, outwards(start)):
            for name, item in variables_of(frame).items():
                if item is module and name != "self" and name.isidentifier():
                    return name
            if self._is_outer(frame):
                break
        return None


def _named_modules(module: Any, prefix: str = "") -> list[tuple[str, Any]]:
    is_built = "_modules" in vars(module)
    return list(module.named_modules(prefix=prefix)) if is_built else [(prefix, module)]


def _added(module: Any, inside: Inside) -> str | None:
    """The name of a submodule that was added after the names were listed."""
    found = _named_modules(inside.module, inside.qualified)
    return next((name for name, child in found if child is module), None)
