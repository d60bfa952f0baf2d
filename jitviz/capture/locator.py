"""Which scope and call stack an op belongs to, read from the Python stack.

Scopes come from frames, with no hook on any module, so none can be left open by an exception,
and no library takes another path because it is watched.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from jitviz.capture.frames import Code, Route, in_contextlib, outwards
from jitviz.capture.module_scopes import Inside, ModuleScopes
from jitviz.ir import Graph, Origin, Scope, ScopeKind, SourceFile, Stack
from jitviz.ir.files import source_file
from jitviz.runtime.objects import is_module

_FUNCTION = ScopeKind.FUNCTION


class Place:
    """One running call.

    It is kept in its frame's `f_trace`, so that it ends with the call. Holding the frame would
    instead keep the call's locals alive after it has returned.
    """

    __slots__ = ("inside", "route", "scope")

    def __init__(self, route: Route, scope: Scope, inside: Inside | None) -> None:
        self.route = route
        self.scope = scope
        self.inside = inside

    def __call__(self, *event: Any) -> None:
        """Ignore a debugger's events, should one start."""


class Locator:
    """Locates ops below `root`, the frame that started the trace.

    `named` is the stack of scopes opened by name. `on_module(module, name)` hears of each
    outermost module.
    """

    def __init__(
        self,
        graph: Graph,
        root: FrameType,
        named: list[Scope],
        on_module: Callable[[Any, str], None] = lambda module, name: None,
    ) -> None:
        self._graph = graph
        self._named = named
        self._owner = [True]
        self._codes: dict[int, Code] = {}
        self._sources: dict[str, SourceFile] = {}
        self._root_codes: set[int] = set()
        # For frames whose `f_trace` a debugger, a coverage tool or an outer trace has taken.
        self._held: dict[FrameType, Place] = {}
        self._outer = self._outer_places(root)
        self._modules = ModuleScopes(graph, self._outer.__contains__, on_module)

    def enter_function(self, codes: list[CodeType], module: Any) -> None:
        """Make the first call of these, and all of `module`, the root scope."""
        self._root_codes = {id(code) for code in codes}
        self._modules.root = module
        if module is not None:
            self._graph.root.type_name = type(module).__name__

    @property
    def codes(self) -> list[CodeType]:
        """The code that was called in the trace, and has led to an op."""
        return [code.code for code in self._codes.values() if code.routes]

    def close(self) -> None:
        self._owner.clear()
        self._held.clear()
        self._outer.clear()
        self._modules = ModuleScopes(self._graph, bool, lambda module, name: None)

    def locate(self, frame: FrameType | None = None) -> tuple[Scope, Stack | None]:
        frame = frame or sys._getframe(1)
        place = frame.f_trace
        if (
            type(place) is not Place
            or place.route.owner is not self._owner
            or not place.route.steady
        ):
            place, frame = self._walk(frame)
        stack = place.route.stacks.get(frame.f_lasti) or place.route.stack_at(frame)
        # Of a frame's scope and a named one, that which opened later is inside the other.
        if self._named and self._named[-1].id > place.scope.id:
            return self._named[-1], stack
        return place.scope, stack

    def open_scope(self, thread: int) -> Scope:
        """The innermost scope that is open in `thread`. It changes nothing, so any may ask."""
        places = map(self._place_of, outwards(sys._current_frames().get(thread)))
        scope = next((place.scope for place in places if place), self._graph.root)
        return max([scope, *self._named[-1:]], key=lambda scope: scope.id)

    def _place_of(self, frame: FrameType) -> Place | None:
        place = frame.f_trace
        if type(place) is Place and place.route.owner is self._owner:
            return place
        return self._outer.get(frame) or self._held.get(frame)

    def _walk(self, start: FrameType) -> tuple[Place, FrameType]:
        """Give a place to each new frame from `start` outwards. Return the innermost."""
        codes, outer, held = self._codes, self._outer, self._held
        fresh: list[tuple[FrameType, Code, Place | None]] = []
        frame = start
        while True:
            place = self._place_of(frame) if frame.f_trace is not None or held else outer.get(frame)
            if place is not None and place.route.steady:
                break
            code = codes.get(id(frame.f_code)) or self._code_of(frame)
            if not code.hidden:
                fresh.append((frame, code, place))
            caller = frame.f_back
            if caller is None:  # another thread
                place = Place(Route(self._owner, None, None, 0), self._graph.root, None)
                break
            frame = caller
        while held and next(reversed(held.values())).route.depth > place.route.depth:
            held.popitem()
        for callee, code, earlier in reversed(fresh):
            place = self._enter(callee, code, place, frame, earlier)
            frame = callee
            mark = frame.f_trace
            if mark is None or mark is earlier or (type(mark) is Place and not mark.route.owner):
                frame.f_trace = place
            else:
                held[frame] = place
        return place, frame

    def _enter(
        self, frame: FrameType, code: Code, parent: Place, caller: FrameType, earlier: Place | None
    ) -> Place:
        above, scope, inside = parent.route, parent.scope, parent.inside
        stack = above.stacks.get(caller.f_lasti) or above.stack_at(caller)
        route = code.routes.get(stack)
        if route is None:
            route = code.routes[stack] = Route(self._owner, code, stack, above.depth + 1)
        if self._named and self._named[-1].id > scope.id:
            scope = self._named[-1]
        if earlier and earlier.scope.parent is scope:
            scope, inside = earlier.scope, earlier.inside
        elif code.calls_module:
            scope, inside = self._modules.enter(frame, scope, inside, stack, True)
        elif above.code and above.code.calls_module:
            pass  # that module's `forward`, or a hook
        elif code.is_method and is_module(frame.f_locals.get("self")):
            scope, inside = self._modules.enter(frame, scope, inside, stack, False)
        elif code.is_scope and inside is None and not (code.resumable and in_contextlib(caller)):
            if scope.parent is None and id(code.code) in self._root_codes:
                self._root_codes.discard(id(code.code))
            else:
                scope = self._graph.add_scope(scope, code.name, _FUNCTION, "", stack)
        return Place(route, scope, inside)

    def _code_of(self, frame: FrameType) -> Code:
        path = frame.f_code.co_filename
        if path not in self._sources:
            self._sources[path] = source_file(path)
        code = self._codes[id(frame.f_code)] = Code(frame.f_code, self._sources[path])
        return code

    def _outer_places(self, root: FrameType) -> dict[FrameType, Place]:
        """Frames that were running before the trace. Stacks end at the first that is the user's."""
        frames = list(outwards(root))
        shown: dict[FrameType, Code] = {}
        for frame in frames:
            code = self._code_of(frame)
            if not code.hidden:
                shown[frame] = code
            if code.in_shell or code.source.origin is Origin.USER:
                break
        places: dict[FrameType, Place] = {}
        stack = None
        for frame in reversed(frames):
            route = Route(self._owner, shown.get(frame), stack, 0)
            places[frame] = Place(route, self._graph.root, None)
            stack = route.stack_at(frame)
        return places
