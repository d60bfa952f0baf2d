"""Real arrays for libraries such as pandas, which would take a lazy one for a list.

Lazy arrays have no block that a hook could last for. So they are swapped when such a library
first looks at one, in the variables of all its running calls.
"""

from collections.abc import Callable
from itertools import takewhile
from types import FrameType
from typing import Any

from jitviz.capture.frames import outwards, store_variables
from jitviz.capture.libraries import is_opaque
from jitviz.trie.lazy.base import Lazy


def _is_librarys(frame: FrameType) -> bool:
    return is_opaque(frame.f_globals.get("__name__"))


def hand_over(lazy: Lazy, asker: FrameType, real_of: Callable[[Any], Any]) -> bool:
    """Whether `asker` is such a library's, and now has the real array where it had `lazy`."""
    if asker.f_code.co_name == "__instancecheck__" and asker.f_back:
        asker = asker.f_back
    frames = list(takewhile(_is_librarys, outwards(asker)))
    held = bool(frames) and any(item is lazy for item in asker.f_locals.values())
    real = real_of(lazy) if frames else lazy

    def swapped(item: Any) -> Any:
        if type(item) is tuple and any(part is lazy for part in item):
            return tuple(map(swapped, item))
        return real if item is lazy else item

    for frame in frames:
        variables = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
        changes = {name: swapped(item) for name, item in variables.items()}
        store_variables(frame, {k: new for k, new in changes.items() if new is not variables[k]})
    return held
