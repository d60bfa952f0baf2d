"""Keeping compiled code compiled, on a PyTorch whose guards fail while a dispatch mode is on.

A watch's mode comes off where Dynamo may check guards, and goes back on inside each graph. So it
misses only the ops that a compiled function runs outside its graphs.
"""

import threading
from typing import Any

from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch import private
from jitviz.dialects.torch.private import older


class _Thread(threading.local):
    def __init__(self) -> None:
        self.aside: list[Any] = []  # outermost first


_THREAD = _Thread()
_MODES: list[Any] = []  # of all threads


def step_aside_for_guards(mode: Any, cleanup: Cleanup) -> None:
    if older.GUARDS_FAIL_UNDER_MODES:
        _MODES.append(mode)
        cleanup.callback(_forget, mode)
        _SWITCH.use(cleanup)


def _forget(mode: Any) -> None:
    for modes in (_MODES, _THREAD.aside):
        if mode in modes:
            modes.remove(mode)


def _on_switch(is_compiler_on: bool) -> None:
    active = private.active_modes()
    if is_compiler_on and all(mode in _MODES for mode in active):  # another mode fails them anyway
        _THREAD.aside += active
        for mode in active:
            private.remove_mode(mode)
    elif not is_compiler_on and _THREAD.aside:
        aside, _THREAD.aside = _THREAD.aside, []
        for mode in active:
            private.remove_mode(mode)
        for mode in (*aside, *active):
            private.push_mode(mode)


_SWITCH = SharedPatch(lambda undo: set_attribute(undo, *older.compiler_switch(_on_switch)))
