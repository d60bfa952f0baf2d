"""Handles, scope globs and lines, as users name ops."""

import operator
import os
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from jitviz.errors import UsageError
from jitviz.ir import Frame, Kind, Stack
from jitviz.lowering.debug_info import Place

_LINE = re.compile(r".+:\d+")


def as_targets(given: Any) -> tuple[int | str, ...]:
    """One handle or glob, or several."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(map(_target, items))


def _target(item: Any) -> int | str:
    if isinstance(item, str):
        return item
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise UsageError(f"{item!r} is neither a handle nor a scope glob such as 'encoder.layer.*'")
    return operator.index(item)


def matching(target: int | str, places: Mapping[int, Place]) -> set[int]:
    """The handles that a handle, scope glob or "file:line" names. There is at least one."""
    if isinstance(target, int):
        if target not in places:
            raise UsageError(f"no handle {target}: they run from {min(places)} to {max(places)}")
        return {target}
    ops = {handle: node for handle, (_, node) in places.items() if node.kind is not Kind.INPUT}
    if found := {handle for handle, node in ops.items() if node.scope.matches(target)}:
        return found
    if _LINE.fullmatch(target):
        found = {handle for handle, node in ops.items() if stack_at(target, node.stack)}
        if not found:
            raise UsageError(f"{target!r} matches no line on which an op ran")
        return found
    close = get_close_matches(target, {node.scope.path for node in ops.values()})
    hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise UsageError(f"{target!r} matches no scope.{hint}")


def stack_at(target: str, stack: Stack | None) -> Stack | None:
    """`stack` from its innermost frame that is on this "file:line" outwards."""
    file, _, number = target.rpartition(":")
    line = int(number)
    while stack and not (stack.frame.line == line and _is_in(stack.frame, file)):
        stack = stack.caller
    return stack


def _is_in(frame: Frame, file: str) -> bool:
    named = file in (frame.file, frame.source.title, frame.source.title.removeprefix("Cell "))
    return named or frame.file.endswith(os.sep + os.path.normpath(file))
