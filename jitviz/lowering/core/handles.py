"""Debug handles: the numbers that lead from kernels to the source, and how users name them."""

import operator
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple, SupportsIndex

from jitviz.dialects import op_info
from jitviz.errors import ErrorWithHandles, UsageError, explained
from jitviz.ir import Frame, Graph, Kind, Node, Origin, Stack
from jitviz.ir.nesting import all_nodes
from jitviz.lowering.core.findings import Findings

Targets = tuple[int | str, ...]  # handles, scope globs and lines, as users name ops


class MethodNode(NamedTuple):
    method: str
    node: Node


class NamedKernel(NamedTuple):
    """`reads` are positions among the kernels of the same method."""

    name: str
    op_type: str
    handles: tuple[int, ...]
    precision: str = "fp32"
    reads: tuple[int, ...] = ()
    method: str = "forward"


class GeneratedCode(NamedTuple):
    """Where a kernel of `torch.compile` comes from, and what it is."""

    graph: int  # which of Dynamo's, in the order of their first calls
    stage: int
    match: str  # how its handles were found: "exact", "line" or "nearest"
    definition: str  # empty for a library's kernel
    call: str
    # The handles behind each of the definition's outputs, by the parameter's name.
    outputs: Mapping[str, tuple[int, ...]]

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, (self.definition, self.call)))


class GraphBreak(NamedTuple):
    reason: str
    site: Frame
    user_site: Frame | None  # the user's line that led there


@dataclass(eq=False)
class Compiled:
    """What a table has besides, where `torch.compile` chose what to compile."""

    code: Mapping[str, GeneratedCode]  # by kernel name
    fates: Mapping[int, str]
    matches: Mapping[int, str]  # of the ops: "exact", "line" or "none"
    breaks: Sequence[GraphBreak]
    notices: Sequence[str]
    # The op to name a kernel by. Its first may be a cheap one that many kernels compute again.
    leaders: Mapping[tuple[int, ...], int]
    missing: Sequence[int]  # the unmatched handles that compute, and are no mere bookkeeping


def numbered(graphs: Mapping[str, Graph]) -> dict[int, MethodNode]:
    """The nodes of a module's methods by handle. Every lowering of it numbers them alike."""
    nodes = (MethodNode(name, node) for name, graph in graphs.items() for node in all_nodes(graph))
    return dict(enumerate(nodes))


@dataclass(eq=False)
class HandleTable:
    """The handles and kernels of one lowering, ours or another tool's, and what was measured."""

    type_name: str = ""
    graphs: Mapping[str, Graph] = field(default_factory=dict)  # by method
    places: Mapping[int, MethodNode] = field(default_factory=dict)  # by handle
    kernels: Sequence[NamedKernel] = ()
    folded: Collection[int] = ()  # the handles that were computed once, when lowering
    module_id: str = ""  # empty for another tool's
    findings: Findings = field(default_factory=Findings)
    compiled: Compiled | None = None

    @cached_property
    def fates(self) -> dict[int, str]:
        """What became of each handle: `kernel`, `input`, `folded` or `removed`."""
        if self.compiled:
            return dict(self.compiled.fates)
        inputs = (handle for handle, (_, node) in self.places.items() if node.kind is Kind.INPUT)
        fates = dict.fromkeys(self.places, "removed") | dict.fromkeys(self.folded, "folded")
        fates |= dict.fromkeys(inputs, "input")
        return fates | {handle: "kernel" for kernel in self.kernels for handle in kernel.handles}

    def node(self, handle: int) -> Node:
        return self.places[handle].node

    def kernels_of(self, method: str) -> list[NamedKernel]:
        return [kernel for kernel in self.kernels if kernel.method == method]

    def leading(self, handles: Sequence[int]) -> int:
        """The handle to name a kernel by: its first op that is more than a view."""
        if self.compiled and tuple(handles) in self.compiled.leaders:
            return self.compiled.leaders[tuple(handles)]
        return next((handle for handle in handles if not self.node(handle).is_view), handles[0])

    def leading_node(self, handles: Sequence[int]) -> Node:
        return self.node(self.leading(handles))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the source of its handles to an error that is raised in the block."""
        try:
            yield
        except ErrorWithHandles as error:
            explained(error, self.module_id, self.explanation(error.handles))
            raise

    def explanation(self, handles: Iterable[int]) -> str:
        """Each handle's module hierarchy and traceback. Views seldom fail, so they come last."""
        ordered = sorted(handles, key=lambda h: h in self.places and self.node(h).is_view)
        return "\n".join(map(self._explain, ordered))

    def _explain(self, handle: int) -> str:
        if handle not in self.places:
            return f"Debug handle {handle} is unknown."
        method, node = self.places[handle]
        levels = [f"top({self.type_name})::{method}"]
        for scope in list(node.scope.lineage())[-2::-1]:
            levels.append(f"{scope.name}({scope.type_name})" if scope.type_name else scope.name)
        scope_path = f" in {node.scope.path}" if node.scope.path else ""
        lines = [
            f"Debug handle {handle}: {node.op}{scope_path}",
            f"Module hierarchy: {' > '.join([*levels, node.op])}",
        ]
        lines += filter(None, [op_info(node.op).place(node)])
        stack = list(node.stack or ())
        if frames := [at for at in stack if at.source.origin is not Origin.FRAMEWORK] or stack:
            lines.append("Traceback of the source (most recent call last):")
            for frame in reversed(frames):
                title = frame.source.title
                where = title if title.startswith("Cell") else f'File "{frame.file}"'
                lines.append(f"  {where}, line {frame.line}, in {frame.function}")
                lines += [f"    {frame.text}"] if frame.text else []
            lines[-1] += "  <--- HERE"
        return "\n".join(lines)


def as_targets(given: object) -> Targets:
    """One handle or glob, or several."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(map(_target, items))


def _target(item: object) -> int | str:
    if isinstance(item, str):
        return item
    if isinstance(item, bool) or not isinstance(item, SupportsIndex):
        raise UsageError(f"{item!r} is neither a handle nor a scope glob such as 'encoder.layer.*'")
    return operator.index(item)


def matching(target: int | str, places: Mapping[int, MethodNode]) -> set[int]:
    """The handles that a handle, scope glob, node's name or "file:line" names: at least one."""
    if isinstance(target, int):
        if target not in places:
            raise UsageError(f"no handle {target}: they run from {min(places)} to {max(places)}")
        return {target}
    ops = {handle: node for handle, (_, node) in places.items() if node.kind is not Kind.INPUT}
    if found := {handle for handle, node in ops.items() if node.scope.matches(target)}:
        return found | {
            h for h, node in ops.items() if node.kind is Kind.OP and node.label == target
        }
    if found := named(target, ops):
        return found
    if re.fullmatch(r".+:\d+", target):
        if found := {handle for handle, node in ops.items() if stack_at(target, node.stack)}:
            return found
        raise UsageError(f"{target!r} matches no line on which an op ran")
    labels = {node.label for node in ops.values() if node.kind is Kind.OP and node.label}
    close = get_close_matches(target, {node.scope.path for node in ops.values()} | labels)
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise UsageError(f"{target!r} matches no scope{' or node' * bool(labels)}.{hint}")


def named(target: str, nodes: Mapping[int, Node]) -> set[int]:
    """The ops that their file calls `target`; else those that give it; else those of that glob."""
    names = {h: found for h, node in nodes.items() if (found := op_info(node.op).names(node))}
    globs = (target, f"{target.rstrip('/')}/*")
    return (
        {h for h in names if names[h][0] == target}
        or {h for h in names if target in names[h]}
        or {h for h in names if any(fnmatchcase(names[h][0], glob) for glob in globs)}
    )


def with_names_as_handles(targets: Targets, places: Mapping[int, MethodNode]) -> Targets:
    """A node's own name stands for its handle. Globs and lines stay as they are."""
    found: list[int | str] = []
    for target in targets:
        handles = sorted(matching(target, places))
        is_name = all(target in op_info(places[h].node.op).names(places[h].node) for h in handles)
        found += handles if is_name else [target]
    return tuple(found)


def matching_any(targets: Targets, places: Mapping[int, MethodNode]) -> frozenset[int]:
    return frozenset(handle for target in targets for handle in matching(target, places))


def stack_at(target: str, stack: Stack | None) -> Stack | None:
    """`stack` from its innermost frame that is on this "file:line" outwards."""
    file, _, number = target.rpartition(":")
    line = int(number)
    while stack and not (stack.frame.line == line and _is_in(stack.frame, file)):
        stack = stack.caller
    return stack


def _is_in(frame: Frame, file: str) -> bool:
    named = file in (frame.file, frame.source.title, frame.source.title.removeprefix("Cell "))
    # The trace may come from a system with the other kind of slash.
    path, ending = (text.replace("\\", "/") for text in (frame.file, file))
    return named or path == ending or path.endswith("/" + posixpath.normpath(ending))
