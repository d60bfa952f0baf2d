"""The scopes of one graph: where a call ends and the next begins, and what a module is called.

A jaxpr that JAX has cached keeps no frames, only their code and instructions. So a call is new
where its code jumps back with no loop, and a module goes by the path of the weights that it reads.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, Self

from jitviz.capture.bytecode import loops_of
from jitviz.dialects.jax.capture.levels import Level
from jitviz.dialects.jax.capture.steps import Role, Steps, line_at
from jitviz.ir import Graph, Scope, ScopeKind, Stack
from jitviz.ir.scope import join_path

# The objects on the way to a weight, outermost first: the path and class of each.
Owners = Sequence[tuple[str, type]]


@dataclass(eq=False)
class Call:
    scope: Scope
    parent: Self | None = None
    level: Level | None = None
    path: str = ""  # from the outermost graph
    at: int = 0
    owner: str | None = None  # the path of its module among the weights' names
    children: list[Self] = field(default_factory=list)

    @property
    def has_own_scope(self) -> bool:
        return self.level is not None and self.level.kind is not ScopeKind.ROOT

    def name_after(self, owner: str) -> None:
        self.owner, outer = owner, self.parent
        while outer and outer.owner is None:
            outer = outer.parent
        name = owner.removeprefix(outer.owner or "" if outer else "").removeprefix(".")
        if name and self.has_own_scope:
            self.scope.name = name
            self.update_path()

    def update_path(self) -> None:
        self.path = self.parent.path if self.parent else ""
        if self.has_own_scope:
            self.path = self.scope.path = join_path(self.path, self.scope.name)
        for child in self.children:
            child.update_path()


class Place(NamedTuple):
    call: Call
    stack: Stack | None
    stage: int = 0
    forward: int | None = None


class Calls:
    """`outer` is the call that holds the graph, if that is a body."""

    def __init__(self, graph: Graph, outer: Call | None = None, depth: int = 0) -> None:
        self.depth = depth
        self.has_renamed = False
        self._graph = graph
        self.root = Call(graph.root, outer, path=outer.path if outer else "")
        if outer:
            outer.children.append(self.root)
        self._open: list[Call] = []
        self._forwards: dict[Steps, list[tuple[int, Call]]] = {}
        self._steps: dict[int, Steps] = {}  # of each forward node
        self._cursor = 0  # the forward node that the backward pass has come to

    def enter(self, levels: list[Level], owners: Owners, *, is_backward: bool) -> Call:
        levels = [level for level in levels if level.depth == self.depth]
        call, opened = self.root, self._open
        for index, (level, owner) in enumerate(zip(levels, _paths(levels, owners), strict=True)):
            if index >= len(opened) or not _continues(opened[index], level, owner, is_backward):
                opened[index:] = [self._begin(call, level)]
            call = opened[index]
            call.at = level.step.at if level.step else 0
            if call.owner is None and owner is not None:
                call.name_after(owner)
                self.has_renamed = True
        del opened[len(levels) :]
        return call

    def _begin(self, parent: Call, level: Level) -> Call:
        if level.kind is ScopeKind.ROOT:
            scope = parent.scope
            if scope.parent is None and not self.depth:
                scope.type_name = level.type_name
        else:
            kind, name = level.kind, level.name
            scope = self._graph.add_scope(parent.scope, name, kind, level.type_name, level.site)
        parent.children.append(call := Call(scope, parent, level))
        call.update_path()
        return call

    def note_forward(self, node_id: int, steps: Steps, call: Call) -> None:
        key = self._steps[node_id] = _programs(steps)
        self._forwards.setdefault(key, []).append((node_id, call))
        self._cursor = node_id

    def forward_of(self, steps: Steps, read: Sequence[int]) -> tuple[int, Call] | None:
        """A backward op has the steps of its forward op, and so has each layer of a loop.

        Of those it is the one whose output it has `read`, or else the nearest to the last.
        """
        key = _programs(steps)
        if not (candidates := self._forwards.get(key)):
            return None
        own = [node_id for node_id in read if self._steps.get(node_id) == key]
        near = max(own, default=self._cursor)
        at = bisect_left(candidates, near, key=itemgetter(0))
        found = min(candidates[max(at - 1, 0) : at + 1], key=lambda item: abs(item[0] - near))
        self._cursor = found[0]
        return found


def _programs(steps: Steps) -> Steps:
    """JAX's own frames differ between an op and its derivative."""
    return tuple(step for step in steps if step.role is not Role.COMPOSITE)


def _paths(levels: list[Level], owners: Owners) -> list[str | None]:
    """For each level, the next of the owners that is of its class."""
    paths: list[str | None] = []
    for level in levels:
        found = (at for at, (_, cls) in enumerate(owners) if issubclass(cls, level.cls or ()))
        at = next(found, None)
        paths.append(None if at is None else owners[at][0])
        owners = owners if at is None else owners[at + 1 :]
    return paths


def _continues(call: Call, level: Level, owner: str | None, is_backward: bool) -> bool:
    if call.level is None or call.level.key != level.key:
        return False
    if owner is not None and call.owner not in (None, owner):
        return False
    step = level.step
    if is_backward or step is None or step.code is None or step.at >= call.at:
        return True
    code = step.code.code
    return any(
        top <= step.at and call.at <= bottom and line_at(code, top) > step.line
        for top, bottom in loops_of(code)
    )
