"""Which scope and call stack an op belongs to, read from the Python stack.

Scopes come from frames, with no hook on any module, so none can be left open by an exception,
and no library takes another path because it is watched.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Any, NamedTuple

from jitviz.ir import Frame, Graph, Origin, Scope, ScopeKind, SourceFile, Stack
from jitviz.ir.files import OWN_FOLDER, source_file
from jitviz.ir.scope import join_path
from jitviz.runtime.objects import is_module

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MODULE_SOURCE = "torch/nn/modules/module.py"
_SHELL_SOURCES = ("IPython/core/", "ipykernel/")


class Role(Enum):
    HIDDEN = auto()  # jitviz, the notebook's shell, and the inner steps of a module's call
    PLAIN = auto()
    MODULE_CALL = auto()
    METHOD = auto()  # perhaps of a module
    FUNCTION = auto()  # the user's


class Code:
    """What all calls of one function share."""

    __slots__ = ("code", "entered", "name", "resumable", "role", "source", "stacks", "users")

    def __init__(self, code: CodeType, source: SourceFile) -> None:
        self.code = code
        self.source = source
        self.entered = False  # whether a call began inside the trace
        self.resumable = bool(code.co_flags & _RESUMABLE)
        self.stacks: dict[Stack | None, dict[int, Stack]] = {}  # by caller, then instruction
        name = self.name = code.co_name
        if name == "__call__" and "." in code.co_qualname:
            self.name = code.co_qualname.split(".")[-2]
        anonymous = name.startswith("<") or name in ("__enter__", "__exit__")
        self.users = source.origin is Origin.USER and not anonymous
        self.role = self._role()

    def _role(self) -> Role:
        code, title = self.code, self.source.title
        if code.co_filename.startswith(OWN_FOLDER) or title.startswith(_SHELL_SOURCES):
            return Role.HIDDEN
        if code.co_filename.replace("\\", "/").endswith(_MODULE_SOURCE):
            if code.co_name == "_wrapped_call_impl":
                return Role.MODULE_CALL
            return Role.HIDDEN if code.co_name in ("_call_impl", "inner") else Role.PLAIN
        special = code.co_name.startswith("__") and code.co_name != "__call__"
        internal = self.source.origin is Origin.FRAMEWORK and code.co_name != "forward"
        if code.co_argcount and code.co_varnames[0] == "self" and not (special or internal):
            return Role.METHOD
        return Role.FUNCTION if self.users else Role.PLAIN


class Inside(NamedTuple):
    """The innermost running module."""

    module: Any
    qualified: str  # its name under the outermost module
    prefix: str  # the path of the outermost module
    names: dict[int, str]  # the qualified name of each module there, by id
    awaits_call: bool  # its scope is open already, and the next `__call__` belongs to that


class Place:
    """One running call.

    It is kept in its frame's `f_trace`, so that it ends with the call. Holding the frame would
    instead keep the call's locals alive after it has returned.
    """

    __slots__ = ("caller", "code", "depth", "inside", "owner", "scope", "stacks")
    owner: list[bool]  # one list for each locator, emptied when that closes
    code: Code | None
    scope: Scope
    caller: Stack | None
    stacks: dict[int, Stack]
    inside: Inside | None
    depth: int

    def __call__(self, *event: Any) -> None:
        """Ignore a debugger's events, should one start."""


class Locator:
    """Locates ops below `root`, the frame that started the trace.

    `on_module(module, path)` hears of each outermost module.
    """

    def __init__(
        self,
        graph: Graph,
        root: FrameType,
        named: list[Scope],
        on_module: Callable[[Any, str], None] = lambda module, path: None,
    ) -> None:
        self._graph = graph
        self._named = named
        self._on_module = on_module
        self._owner = [True]
        self._codes: dict[int, Code] = {}
        self._sources: dict[str, SourceFile] = {}
        self._module_names: dict[int, tuple[Any, dict[int, str]]] = {}
        self._root_codes: set[int] = set()
        self._root_module: Any = None
        # For frames whose `f_trace` a debugger, a coverage tool or an outer trace has taken.
        self._held: dict[FrameType, Place] = {}
        self._outer = self._outer_places(root)
        self._top = self._new_place(None, graph.root, None, None, 0)

    def enter_function(self, codes: list[CodeType], module: Any) -> None:
        """Make the first call of these, and all of `module`, the root scope."""
        self._root_codes = {id(code) for code in codes}
        self._root_module = module
        if module is not None:
            self._graph.root.type_name = type(module).__name__

    @property
    def codes(self) -> list[CodeType]:
        """The code that has led to an op."""
        entered = (code for code in self._codes.values() if code.entered)
        return [code.code for code in entered]

    def close(self) -> None:
        self._owner.clear()
        self._held.clear()
        self._outer.clear()
        self._module_names.clear()
        self._root_module = None

    def locate(self, frame: FrameType | None = None) -> tuple[Scope, Stack | None]:
        frame = frame or sys._getframe(1)
        place = frame.f_trace
        if type(place) is not Place or place.owner is not self._owner or place.code.resumable:  # type: ignore[union-attr]
            place, frame = self._walk(frame)
        stack = place.stacks.get(frame.f_lasti) or self._stack_at(place, frame)
        if self._named and self._named[-1].id > place.scope.id:
            return self._named[-1], stack
        return place.scope, stack

    def open_scope(self, thread: int) -> Scope:
        """The innermost scope that is open in `thread`. It changes nothing, so any may ask."""
        frame = sys._current_frames().get(thread)
        while frame is not None and (place := self._place_of(frame)) is None:
            frame = frame.f_back
        scopes = [place.scope if frame and place else self._graph.root, *self._named[-1:]]
        return max(scopes, key=lambda scope: scope.id)

    def _place_of(self, frame: FrameType) -> Place | None:
        place = frame.f_trace
        if type(place) is Place and place.owner is self._owner:
            return place
        return self._outer.get(frame) or self._held.get(frame)

    def _walk(self, start: FrameType) -> tuple[Place, FrameType]:
        """Give a place to each new frame from `start` outwards. Return the innermost."""
        fresh: list[tuple[FrameType, Code, Place | None]] = []
        frame: FrameType | None = start
        while frame is not None:
            place = self._place_of(frame)
            # A generator may have been resumed from elsewhere.
            if place and not (place.depth and place.code and place.code.resumable):
                break
            code = self._codes.get(id(frame.f_code)) or self._code_of(frame)
            if code.role is not Role.HIDDEN:
                fresh.append((frame, code, place))
            frame = frame.f_back
        else:
            place, frame = self._top, start
        assert place is not None and frame is not None
        while self._held and next(reversed(self._held.values())).depth > place.depth:
            self._held.popitem()
        for callee, code, earlier in reversed(fresh):
            place = self._enter(callee, code, place, frame, earlier)
            frame = callee
            mark = frame.f_trace
            if mark is None or earlier is mark or (type(mark) is Place and not mark.owner):
                frame.f_trace = place
            else:
                self._held[frame] = place
        return place, frame

    def _enter(
        self, frame: FrameType, code: Code, parent: Place, caller: FrameType, earlier: Place | None
    ) -> Place:
        stack = parent.stacks.get(caller.f_lasti) or self._stack_at(parent, caller)
        scope, inside, depth = parent.scope, parent.inside, parent.depth + 1
        if self._named and self._named[-1].id > scope.id:
            scope = self._named[-1]
        if earlier and earlier.scope.parent is scope:
            return self._new_place(code, earlier.scope, stack, earlier.inside, depth)
        code.entered = True
        role = code.role
        if role is Role.MODULE_CALL:
            scope, inside = self._enter_module(frame, scope, inside, stack, called=True)
            return self._new_place(None, scope, stack, inside, depth, hides=code)
        if role is Role.METHOD and parent.code and parent.code.role is Role.MODULE_CALL:
            pass  # its `forward`, or a hook
        elif role is Role.METHOD and is_module(frame.f_locals.get("self")):
            scope, inside = self._enter_module(frame, scope, inside, stack, called=False)
        elif code.users and inside is None and not _is_context_manager(code, caller):
            if scope.parent is None and id(code.code) in self._root_codes:
                self._root_codes.discard(id(code.code))
            else:
                scope = self._graph.add_scope(scope, code.name, ScopeKind.FUNCTION, "", stack)
        return self._new_place(code, scope, stack, inside, depth)

    def _new_place(
        self,
        code: Code | None,
        scope: Scope,
        caller: Stack | None,
        inside: Inside | None,
        depth: int,
        hides: Code | None = None,
    ) -> Place:
        place = Place()
        place.owner = self._owner
        place.code = code or hides
        place.scope = scope
        place.caller = caller
        place.inside = inside
        place.depth = depth
        place.stacks = code.stacks.setdefault(caller, {}) if code else _NO_STACKS
        return place

    def _stack_at(self, place: Place, frame: FrameType) -> Stack | None:
        if place.stacks is _NO_STACKS or place.code is None:
            return place.caller
        here = Frame(place.code.source, frame.f_lineno or 0, place.code.code.co_name)
        stack = place.stacks[frame.f_lasti] = Stack(here, place.caller)
        return stack

    def _code_of(self, frame: FrameType) -> Code:
        path = frame.f_code.co_filename
        if path not in self._sources:
            self._sources[path] = source_file(path)
        code = self._codes[id(frame.f_code)] = Code(frame.f_code, self._sources[path])
        return code

    def _outer_places(self, root: FrameType) -> dict[FrameType, Place]:
        """Frames that were running before the trace. Stacks end at the first that is the user's."""
        frames = list(_outwards(root))
        shown = []
        for frame in frames:
            code = self._code_of(frame)
            if code.source.title.startswith(_SHELL_SOURCES):
                break
            if code.role is not Role.HIDDEN:
                shown.append((frame, code))
            if code.source.origin is Origin.USER:
                break
        places: dict[FrameType, Place] = {}
        stack = None
        for frame in reversed(frames):
            own = next((code for known, code in shown if known is frame), None)
            places[frame] = self._new_place(own, self._graph.root, stack, None, 0)
            stack = self._stack_at(places[frame], frame)
        self._codes = {id(code.code): code for _, code in shown}
        return places

    def _enter_module(
        self,
        frame: FrameType,
        scope: Scope,
        inside: Inside | None,
        stack: Stack | None,
        called: bool,
    ) -> tuple[Scope, Inside]:
        module = frame.f_locals["self"]
        awaits_call = not called and frame.f_code.co_name == "__call__"
        if inside is None and module is self._root_module:
            return scope, Inside(module, "", scope.path, self._names_in(module), awaits_call)
        if inside and module is inside.module:
            if not called:
                return scope, inside
            if inside.awaits_call:
                return scope, inside._replace(awaits_call=False)
            name, path, entered = "", scope.path, inside
        elif inside and (qualified := self._qualified_name(module, inside)) is not None:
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
        kind = type(module).__name__
        return self._graph.add_scope(scope, name, ScopeKind.MODULE, kind, stack, path), entered

    def _names_in(self, module: Any) -> dict[int, str]:
        if id(module) not in self._module_names:
            # A module that is still being built has no children to list.
            found = list(module.named_modules()) if "_modules" in vars(module) else []
            self._module_names[id(module)] = (found, {id(child): name for name, child in found})
        return self._module_names[id(module)][1]

    def _qualified_name(self, module: Any, inside: Inside) -> str | None:
        name = inside.names.get(id(module))
        if name is None and "_modules" in vars(inside.module):  # it may have been added since
            found = inside.module.named_modules(prefix=inside.qualified)
            return next((name for name, child in found if child is module), None)
        return name

    def _variable_of(self, module: Any, start: FrameType) -> str | None:
        for frame in _outwards(start):
            code = self._codes.get(id(frame.f_code))
            if code and code.source.origin is Origin.USER:
                for name, item in variables_of(frame).items():
                    if item is module and name != "self" and name.isidentifier():
                        return name
                if frame in self._outer:
                    break
        return None


_NO_STACKS: dict[int, Stack] = {}


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's locals, then the globals that its code names."""
    found = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
    for name in frame.f_code.co_names:
        if name in frame.f_globals:
            found.setdefault(name, frame.f_globals[name])
    return found


def _is_context_manager(code: Code, caller: FrameType) -> bool:
    return code.resumable and caller.f_code.co_filename == contextmanager.__code__.co_filename
