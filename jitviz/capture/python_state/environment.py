"""Noticing which environment variables the user's code reads."""

import os
import sys

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.patches import Cleanup, SharedPatch
from jitviz.capture.recorder import THREAD

_ENVIRON = os.environ
_ON_THE_WAY = (__name__, "os", "collections.abc", "_collections_abc")


class _WatchedEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        found = None
        try:
            found = super().__getitem__(name)
            return found
        finally:
            frame, is_set_up = sys._getframe(), False
            while frame.f_back and frame.f_globals.get("__name__") in _ON_THE_WAY:
                # After `setdefault`, later calls find what this one put there.
                is_set_up |= found is None and frame.f_code.co_name == "setdefault"
                frame = frame.f_back
            if type(name) is str and not is_set_up and is_users_frame(frame):
                for recorder in THREAD.started:
                    recorder.environment.setdefault(name, found)


@SharedPatch
def patch(undo: Cleanup) -> None:
    """The class is swapped, since Python 3.13 overlooks a `__getitem__` that is often replaced."""
    undo.callback(setattr, _ENVIRON, "__class__", type(_ENVIRON))
    _ENVIRON.__class__ = _WatchedEnviron
