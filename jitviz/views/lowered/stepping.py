"""The debugger, as the view shows and drives it."""

import numpy as np

from jitviz.errors import UsageError
from jitviz.ir import Array
from jitviz.lowering.core.accuracy import distance
from jitviz.lowering.core.handles import named, stack_at
from jitviz.lowering.debug.debugger import Debugger, DebugSession
from jitviz.lowering.debug.rounds import Round
from jitviz.views.base.source_table import clean
from jitviz.views.base.values import as_numbers, statistics
from jitviz.views.feed import Data, Json
from jitviz.views.lowered.sampling import group_of

_MOVES = ("step", "step_over", "resume", "restart")
_BREAKS = ("break_at", "break_on_nonfinite", "break_on_error", "clear")
_NO_VALUE = {
    "kernel": "Fused away: no kernel gives this value. It is worked out from the kernel's inputs.",
    "folded": "No kernel gives this value. It was worked out when lowering, before any rounding.",
    "removed": "No kernel gives this value. It is worked out from the values before it.",
    "input": "This is the argument, before any rounding.",
}


def act(session: DebugSession, action: str, **arguments: Json) -> Data:
    """Call the debugger's method of that name, or none to "open" it, and return its new state."""
    if action in _MOVES + _BREAKS:
        getattr(Debugger(session), action)(**arguments)
    elif action != "open":
        raise UsageError(f"the debugger cannot {action!r}")
    return state_of(session)


def state_of(session: DebugSession) -> Data:
    method, breakpoints = session.method, session.breakpoints.copy()
    return {
        "method": clean(method),
        "sample": group_of([session.sample.key], session.lowering.samples[method]),
        "position": session.position,
        "reason": session.reason,
        "breakpoints": [_breakpoint(session, at, rounds) for at, rounds in breakpoints.items()],
        "nonfinite": session.stops_at_nonfinite,
        "tolerance": session.tolerance,
    }


def _breakpoint(session: DebugSession, target: int | str, rounds: list[Round]) -> Data:
    handles = sorted(handle for each in rounds for handle in each)
    node = session.lowering.table.node(handles[0])
    is_line = isinstance(target, str) and not node.scope.matches(target)
    is_line = is_line and not named(str(target), {handles[0]: node})
    stack = stack_at(str(target), node.stack) if is_line else None
    line = stack and (clean(stack.frame.file), stack.frame.line)
    return {"target": target, "handles": handles, "line": line}


def values_of(session: DebugSession, handle: int) -> Data:
    """The source's value in brief, and the lowered call's once it has one."""
    debugger = Debugger(session)
    source = _first(debugger.source_value(handle))
    try:
        lowered = _first(debugger.value(handle))
    except UsageError as error:
        return {"source": statistics(source), "lowered": None, "why": str(error)}
    reply: Data = {"source": statistics(source), "lowered": statistics(lowered)}
    if not any(session.values.made(handle)[:1]):
        # Its distance from the source's would say nothing of the back end.
        why = _NO_VALUE[session.lowering.table.fates[handle]]
        return reply | {"isWorkedOut": True, "why": why}
    if source.size and source.shape == lowered.shape and source.dtype.kind != "c":
        reply |= {"error": distance(lowered, source).error, "worst": _worst(lowered, source)}
    return reply


def _first(value: Array | tuple[Array, ...]) -> np.ndarray:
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
