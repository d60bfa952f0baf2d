"""The debugger, as the view shows and drives it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from jitviz.errors import UsageError
from jitviz.lowering.accuracy import distance
from jitviz.lowering.debugger import Debugger
from jitviz.views.feed import Data
from jitviz.views.source_table import clean
from jitviz.views.values import as_numbers, statistics

_ACTIONS: dict[str, Callable[..., Any]] = {
    "open": lambda debugger: debugger.current,
    "step": Debugger.step,
    "step_over": Debugger.step_over,
    "resume": Debugger.resume,
    "restart": Debugger.restart,
    "break_at": Debugger.break_at,
    "break_on_nonfinite": Debugger.break_on_nonfinite,
    "break_on_error": Debugger.break_on_error,
    "clear": Debugger.clear,
}


def act(debugger: Debugger, action: str, **arguments: Any) -> Data:
    """Call the debugger's method of that name, and return its new state."""
    if action not in _ACTIONS:
        raise UsageError(f"the debugger cannot {action!r}")
    _ACTIONS[action](debugger, **arguments)
    return state_of(debugger)


def state_of(debugger: Debugger) -> Data:
    return {
        "method": clean(debugger._method.name),
        "position": debugger._position,
        "reason": debugger.reason,
        "breakpoints": [
            {"target": target, "handles": sorted(handles), "line": _line(debugger, target, handles)}
            for target, handles in debugger._breakpoints.copy().items()
        ],
        "nonfinite": debugger._stops_at_nonfinite,
        "tolerance": debugger._tolerance,
    }


def _line(debugger: Debugger, target: int | str, handles: set[int]) -> tuple[str, int] | None:
    """The path and number of the line that a "file:line" names."""
    file, _, number = str(target).rpartition(":")
    stack = debugger._module.debug_info._places[min(handles)].node.stack
    frames = [frame for frame in stack or () if str(frame.line) == number]
    frames.sort(key=lambda frame: not frame.file.endswith(file))
    return (clean(frames[0].file), frames[0].line) if frames else None


def copy_breakpoints(old: Debugger, new: Debugger) -> None:
    for target in old.breakpoints:
        with suppress(UsageError):  # its kernel may be gone from the other lowering
            new.break_at(target)
    new.break_on_nonfinite(old._stops_at_nonfinite)
    new.break_on_error(old._tolerance)


def values_of(debugger: Debugger, handle: int) -> Data:
    """The source's value in brief, and the lowered call's once it has one."""
    source = _first(debugger.source_value(handle))
    try:
        lowered = _first(debugger.value(handle))
    except UsageError as error:
        return {"source": statistics(source), "lowered": None, "why": str(error)}
    reply: Data = {"source": statistics(source), "lowered": statistics(lowered)}
    if source.size and source.shape == lowered.shape and source.dtype.kind != "c":
        reply |= {"error": distance(lowered, source).error, "worst": _worst(lowered, source)}
    return reply


def _first(value: Any) -> np.ndarray:
    return as_numbers(value[0] if isinstance(value, tuple) else value)


@np.errstate(all="ignore")
def _worst(lowered: np.ndarray, source: np.ndarray) -> Data:
    """The element on which the two differ most."""
    found, wanted = lowered.astype(np.float64), source.astype(np.float64)
    agree = (found == wanted) | np.isnan(found) & np.isnan(wanted)
    gaps = np.where(agree, 0, np.nan_to_num(np.abs(found - wanted), nan=np.inf))
    index = np.unravel_index(gaps.argmax(), gaps.shape)
    texts = [f"{array[index]:.5g}" for array in (found, wanted)]
    return {"index": list(map(int, index)), "lowered": texts[0], "source": texts[1]}
