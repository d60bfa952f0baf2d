"""Hearing of this thread's Python calls, beside a profiler or a debugger."""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

# It hears of calls and returns. As a trace function, it returns itself to hear of that return.
Listener = Callable[[FrameType, str, Any], Any]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Hook(threading.local):
    listener: Listener | None = None
    paused = False
    in_library = ""  # the opaque library's function that is running, if any


HOOK = _Hook()


def listen(listener: Listener) -> bool:
    """Take the profiler's place, or else the debugger's. False if neither is free."""
    HOOK.listener = listener
    if sys.getprofile() is None:
        sys.setprofile(listener)
    elif sys.gettrace() is None:
        sys.settrace(listener)
    return is_listening()


def is_listening() -> bool:
    listener = HOOK.listener
    return listener is not None and (HOOK.paused or listener in (sys.getprofile(), sys.gettrace()))


def stop_listening() -> None:
    if HOOK.listener is not None:
        if sys.getprofile() is HOOK.listener:
            sys.setprofile(None)
        if sys.gettrace() is HOOK.listener:
            sys.settrace(None)
    HOOK.listener, HOOK.paused = None, False


def unheard(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Spare jitviz's own busy code the cost of the hook."""
    if sys.version_info >= (3, 12):  # there, each change of hook rewrites the running bytecode
        return function

    @wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        listener = sys.getprofile()
        if listener is None or listener is not HOOK.listener:
            return function(*args, **kwargs)
        try:
            sys.setprofile(None)
            HOOK.paused = True
            return function(*args, **kwargs)
        finally:
            HOOK.paused = False
            sys.setprofile(listener)

    return run


def heard(
    function: Callable[..., _Result], args: Sequence[object], kwargs: Mapping[str, object]
) -> _Result:
    """Call code that may be the user's, from inside an `unheard` function."""
    if not HOOK.paused:
        return function(*args, **kwargs)
    try:
        HOOK.paused = False
        sys.setprofile(HOOK.listener)
        return function(*args, **kwargs)
    finally:
        sys.setprofile(None)
        HOOK.paused = True
