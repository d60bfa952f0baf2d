"""Noticing which environment variables the user's code reads."""

import os
import sys

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.patches import SharedPatch, set_attribute
from jitviz.capture.recorder import THREAD

_GET = type(os.environ).__getitem__
_ON_THE_WAY = (__name__, "os", "collections.abc", "_collections_abc")


def _get(self: "os._Environ[str]", name: str) -> str:
    found = None
    try:
        found = _GET(self, name)
        return found
    finally:
        frame, is_set_up = sys._getframe(), False
        while frame.f_back and frame.f_globals.get("__name__") in _ON_THE_WAY:
            # After `setdefault`, later calls find what this one put there.
            is_set_up |= found is None and frame.f_code.co_name == "setdefault"
            frame = frame.f_back
        if self is os.environ and type(name) is str and not is_set_up and is_users_frame(frame):
            for recorder in THREAD.started:
                recorder.environment.setdefault(name, found)


patch = SharedPatch(lambda undo: set_attribute(undo, type(os.environ), "__getitem__", _get))
