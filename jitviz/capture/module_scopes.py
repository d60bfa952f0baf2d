"""The scopes of a program's parts: PyTorch modules, and the user's objects around the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from jitviz.capture.bytecode import is_users_frame, running_step
from jitviz.capture.frames import outwards, receiver_of, variables_of
from jitviz.capture.operands import resolve, variables_in
from jitviz.capture.part_names import PartNames
from jitviz.ir import Graph, Scope, ScopeKind, Stack
from jitviz.ir.scope import join_path

_MODULE = ScopeKind.MODULE


class WeightNames(Protocol):
    """Whoever names the weights, which a part's scope should agree with."""

    def path_of(self, part: Any) -> str | None:
        """What the names of its weights start with, if it was there before the call."""

    def see_module(self, module: Any, name: str) -> None:
        """Hear of a module that is no part of a running one."""


class Inside:
    """A running call of a part."""

    __slots__ = ("awaits_call", "in_module", "outer", "part", "scope", "turns")

    def __init__(
        self, part: Any, scope: Scope, outer: Inside | None, in_module: bool, awaits_call: bool
    ) -> None:
        self.part = part
        self.scope = scope
        self.outer = outer
        self.in_module = in_module
        # Its own `__call__` opened the scope, and `Module.__call__` is to come.
        self.awaits_call = awaits_call
        self.turns: dict[int, int] = {}  # the calls so far of each part that it holds twice

    def lineage(self) -> Iterator[Inside]:
        inside: Inside | None = self
        while inside is not None:
            yield inside
            inside = inside.outer


class ModuleScopes:
    def __init__(
        self, graph: Graph, is_outer: Callable[[FrameType], bool], weights: WeightNames | None
    ) -> None:
        self.root: Any = None  # the traced module or object, whose scope is the root
        self._graph = graph
        self._is_outer = is_outer
        self._weights = weights
        self._parts: dict[int, PartNames] = {}

    def enter_module(
        self,
        frame: FrameType,
        caller: FrameType,
        scope: Scope,
        inside: Inside | None,
        stack: Stack | None,
        called: bool,
    ) -> tuple[Scope, Inside]:
        """Enter a module's method, or with `called`, `Module.__call__`."""
        module = receiver_of(frame)
        awaits_call = not called and frame.f_code.co_name == "__call__"
        if inside is None and module is self.root:
            return scope, Inside(module, scope, None, True, awaits_call)
        if inside and module is inside.part:
            if not called:
                return scope, inside
            if inside.awaits_call:
                return scope, Inside(module, scope, inside.outer, True, False)
            name = ""
        else:
            held = self._name_inside(module, inside, caller) if inside else None
            known = held or self._path_of(module) or self._variable_of(module, frame)
            name = known or self._sliced_from(module, inside, caller) or type(module).__name__
            is_submodule = held and inside and inside.in_module
            if self._weights and (called or known) and not is_submodule:
                self._weights.see_module(module, name)
        scope = self._add_scope(module, name, scope, inside, stack)
        return scope, Inside(module, scope, inside, True, awaits_call)

    def enter_object(
        self, part: Any, caller: FrameType, scope: Scope, inside: Inside | None, stack: Stack | None
    ) -> Inside | None:
        """Enter a method of the user's own class. Its scope is new only if the object is a part."""
        if inside is None and part is self.root and part is not None:
            return Inside(part, scope, None, False, False)
        path = self._path_of(part)
        # A named tuple is made anew around its stand-ins, so only its holder knows it.
        is_part = path or isinstance(part, tuple)
        if not is_part or (inside and any(outer.part is part for outer in inside.lineage())):
            return inside
        name = (inside and self._name_inside(part, inside, caller)) or path
        if not name:
            return inside
        return Inside(part, self._add_scope(part, name, scope, inside, stack), inside, False, False)

    def _add_scope(
        self, part: Any, name: str, parent: Scope, inside: Inside | None, stack: Stack | None
    ) -> Scope:
        # An object's helper methods stay out of its parts' paths, as they do of its weights'.
        above = parent
        while inside and above is not inside.scope and above.kind is ScopeKind.FUNCTION:
            above = above.parent or inside.scope
        path = join_path((above if inside and above is inside.scope else parent).path, name)
        return self._graph.add_scope(parent, name, _MODULE, type(part).__name__, stack, path)

    def _path_of(self, part: Any) -> str | None:
        return self._weights.path_of(part) if self._weights else None

    def _name_inside(self, part: Any, inside: Inside, caller: FrameType) -> str | None:
        """Its name in the innermost running part that holds it."""
        for holder in inside.lineage():
            parts = self._parts.get(id(holder.part))
            if parts is None:
                parts = self._parts[id(holder.part)] = PartNames(holder.part)
            if names := parts.of(part):
                return names[0] if len(names) == 1 else _choose(names, part, holder, caller)
        added_since = PartNames(inside.part, depth=2).of(part)
        return added_since[-1] if added_since else None

    def _sliced_from(self, module: Any, inside: Inside | None, caller: FrameType) -> str | None:
        """`features`, for the `Sequential` that `features[:4]` makes of the same layers."""
        for key, child in module.named_children():
            held = self._name_inside(child, inside, caller) if inside else self._path_of(child)
            holder, _, own_key = (held or "").rpartition(".")
            if holder and own_key == key and key.isdigit():
                return holder
        return None

    def _variable_of(self, module: Any, start: FrameType) -> str | None:
        for frame in filter(is_users_frame, outwards(start)):
            receiver = frame.f_code.co_varnames[0] if receiver_of(frame) is not None else "self"
            variables = variables_of(frame).items()
            named = [pair for pair in variables if pair[0] != receiver and pair[0].isidentifier()]
            # In `for layer in layers`, the list tells the layers apart and the variable does not.
            for name, item in named:
                if type(item) in (list, tuple, dict) and (keys := PartNames(item, 1).of(module)):
                    return name + keys[0]
            for name, item in named:
                if item is module:
                    return name
            if self._is_outer(frame):
                break
        return None


def _choose(names: list[str], part: Any, holder: Inside, caller: FrameType) -> str:
    """Of the names of a part that is held twice: the one in the caller's code, or each in turn."""
    turn = holder.turns[id(part)] = holder.turns.get(id(part), -1) + 1
    step = running_step(caller)
    function = step.operands[0] if step and step.is_call else ()
    while len(function) == 1 and function[0].op in ("LOAD_ATTR", "BINARY_SUBSCR"):
        step = function[0]
        is_attribute = step.op == "LOAD_ATTR"
        key = step.argument if is_attribute else resolve(step.operands[-1], variables_in(caller))
        endings = (f".{key}", f"[{key!r}]") if type(key) in (int, str) else ()
        if spelled := [name for name in names if f".{name}".endswith(endings)]:
            return spelled[turn % len(spelled)]
        function = step.operands[0]
    return names[turn % len(names)]
