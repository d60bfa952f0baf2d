"""A Ctrl-C at a chosen line of jitviz's code."""

import linecache
import sys
from itertools import count

from jitviz.ir.files import OWN_FOLDER


def interrupted(run, at, package=""):
    """Whether `run` reached its `at`th line in that package, and was interrupted there."""
    lines = count()

    def trace(frame, event, argument):
        path = frame.f_code.co_filename
        if not path.startswith(OWN_FOLDER + package):
            return None
        # Python handles no signal between the end of a `with` block and its exit, or at a `try`.
        # An error raised there can stay in `sys.exc_info()` for good.
        text = linecache.getline(path, frame.f_lineno).strip()
        if event == "line" and not text.startswith(("with ", "try:")) and next(lines) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
