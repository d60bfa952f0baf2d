"""Whether the traced code can read back what it prints."""

import io
import os
import sys
from functools import partial
from typing import Any

from jitviz.capture.recorder import THREAD

# Every way to learn what a buffer holds starts with one of these.
_READERS = ("getvalue", "seek", "tell")


def is_only_written(stream: Any) -> bool:
    """True of the screen. A buffer is taken to be so, and a later read of it stops the replay."""
    screens: list[Any] = [sys.__stdout__, sys.__stderr__]
    screens += THREAD.started[0].screens if THREAD.started else (sys.stdout, sys.stderr)
    if any(stream is screen for screen in screens):
        return True
    if type(stream) is io.StringIO and THREAD.started:
        for name in set(_READERS) - vars(stream).keys():
            THREAD.started[0].cleanup.callback(vars(stream).pop, name, None)
            vars(stream)[name] = partial(_read, getattr(stream, name))
        return True
    return type(stream) is io.TextIOWrapper and getattr(stream, "name", None) == os.devnull


def _read(method: Any, *args: Any) -> Any:
    frame = sys._getframe(1)
    place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
    for recorder in THREAD.started:
        recorder.obstruct(f"an array was printed to a buffer, and read back as text ({place})")
    return method(*args)
