"""Telling one running call from the next, without holding its frame.

Holding a frame would keep its locals alive after it has returned. So what we know of a call is
kept in the frame's `f_trace`, which ends with it. Debuggers and coverage tools use that slot too.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from msgspec import Struct

from jitviz.capture.bytecode import loops_of
from jitviz.capture.frames import StackCache, receiver_of
from jitviz.capture.module_scopes import Inside
from jitviz.ir import Scope


class ActiveCall(Struct, eq=False):
    """One running call, which `caller` made at the instruction `called_at`."""

    cache: StackCache
    scope: Scope
    inside: Inside | None = None
    frame_id: int = 0  # 0 once it is known to have returned
    caller: ActiveCall | None = None
    called_at: int = 0
    untraced: bool = False  # no tool was following it
    first_node: int = 0  # the id of the first node that it made


class Reader:
    """The key of one locator's entries, since traces may nest."""

    is_open = True


class Mark(dict[Reader, ActiveCall]):
    """Stands in a frame's `f_trace`, and passes its events on to the `tool` that was there."""

    tool: Any = None

    def __bool__(self) -> bool:
        return self.tool is not None  # to step out to a caller, pdb fills its slot only if empty

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Mark | None:
        if event == "return":
            for call in self.values():
                call.frame_id = 0
        if self.tool is None:
            return None
        successor = self.tool(frame, event, argument)
        if successor is not None:
            self.tool = successor
        elif frame.f_trace is not self:
            self.tool = frame.f_trace
        return self


def mark_of(frame: FrameType) -> Mark:
    """The frame's mark, which is put there if need be."""
    found = frame.f_trace
    if type(found) is Mark:
        for reader in [reader for reader in found if not reader.is_open]:
            del found[reader]
        return found
    mark = frame.f_trace = Mark()
    if found is not None:
        mark.tool = found
    return mark


def unmark(frame: FrameType, reader: Reader) -> None:
    mark = frame.f_trace
    if type(mark) is Mark:
        mark.pop(reader, None)
        if len(mark) == 0:
            frame.f_trace = mark.tool


def still_running(
    last: ActiveCall, last_at: int, now: Sequence[tuple[FrameType, int]]
) -> list[tuple[FrameType, ActiveCall]]:
    """Which frames are the calls that led to the last op, after a debugger has wiped their marks.

    `now` has each frame and its instruction, outermost first. A new call often gets the address
    of the one before it, so it must also be possible that the old call has come to where it is.
    """
    before = [(last, last_at)]
    while (callee := before[-1][0]).caller:
        before.append((callee.caller, callee.called_at))
    found = []
    for (call, was_at), (frame, at) in zip(reversed(before), now, strict=False):
        if not _may_be(call, frame):
            break
        found.append((frame, call, was_at, at))
        if was_at != at:
            break
    while found and not _leads_to(found[-1][0].f_code, *found[-1][2:]):
        found.pop()
    return [(frame, call) for frame, call, _, _ in found[1:]]


def _may_be(call: ActiveCall, frame: FrameType) -> bool:
    if call.caller is None:  # it was running before the trace
        return True
    code = call.cache.code
    if call.frame_id != id(frame) or code is None or code.code is not frame.f_code:
        return False
    entered = call.inside is not call.caller.inside and call.inside
    return not entered or entered.part is receiver_of(frame)


def _leads_to(code: CodeType, start: int, end: int) -> bool:
    return start < end or any(top <= end and start <= bottom for top, bottom in loops_of(code))
