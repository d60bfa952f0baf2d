"""The debugger, as the view shows and drives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitviz.errors import UsageError
from jitviz.lowering.accuracy import distance
from jitviz.lowering.debugger import Debugger
from jitviz.lowering.rounds import Round
from jitviz.lowering.selection import stack_at
from jitviz.views.feed import Data
from jitviz.views.lowered.sampling import group_of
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
_NO_VALUE = {
    "kernel": "Fused away: no kernel gives this value. It is worked out from the kernel's inputs.",
    "folded": "No kernel gives this value. It was worked out when lowering, before any rounding.",
    "removed": "No kernel gives this value. It is worked out from the values before it.",
    "input": "This is the argument, before any rounding.",
}


def act(debugger: Debugger, action: str, **arguments: Any) -> Data:
    """Call the debugger's method of that name, and return its new state."""
    if action not in _ACTIONS:
        raise UsageError(f"the debugger cannot {action!r}")
    _ACTIONS[action](debugger, **arguments)
    return state_of(debugger)


def state_of(debugger: Debugger) -> Data:
    method = debugger._method.name
    return {
        "method": clean(method),
        "sample": group_of([debugger._sample.key], debugger._module._samples[method]),
        "position": debugger._position,
        "reason": debugger.reason,
        "breakpoints": [
            _breakpoint(debugger, target, rounds)
            for target, rounds in debugger._breakpoints.copy().items()
        ],
        "nonfinite": debugger._stops_at_nonfinite,
        "tolerance": debugger._tolerance,
    }


def _breakpoint(debugger: Debugger, target: int | str, rounds: list[Round]) -> Data:
    handles = sorted(handle for each in rounds for handle in each)
    node = debugger._module.debug_info._places[handles[0]].node
    is_line = isinstance(target, str) and not node.scope.matches(target)
    stack = stack_at(str(target), node.stack) if is_line else None
    line = stack and (clean(stack.frame.file), stack.frame.line)
    return {"target": target, "handles": handles, "line": line}


def values_of(debugger: Debugger, handle: int) -> Data:
    """The source's value in brief, and the lowered call's once it has one."""
    source = _first(debugger.source_value(handle))
    try:
        lowered = _first(debugger.value(handle))
    except UsageError as error:
        return {"source": statistics(source), "lowered": None, "why": str(error)}
    reply: Data = {"source": statistics(source), "lowered": statistics(lowered)}
    if not any(debugger._values.made(handle)[:1]):
        # Its distance from the source's would say nothing of the back end.
        return reply | {
            "isWorkedOut": True,
            "why": _NO_VALUE[debugger._module.debug_info._fates[handle]],
        }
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
