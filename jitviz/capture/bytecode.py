"""What the traced code is doing, as far as its bytecode tells."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

from jitviz.ir import Origin
from jitviz.ir.files import origin_of

_SHOWING = frozenset(
    {"print", "pprint", "display", "debug", "info", "warning", "warn", "error", "exception"}
    | {"set_description", "set_title", "title"}
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
SHARED_LOADS = (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
NAME_LOADS = (*SHARED_LOADS, "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW")


class CallSite(NamedTuple):
    """A call of something by name. Ranges are of offsets, with the inline caches."""

    name: str
    load: range
    call: range


class Outline(NamedTuple):
    attributes: dict[int, str]  # by offset
    calls: list[CallSite]


@lru_cache(maxsize=512)
def _outline(code: CodeType) -> Outline:
    outline = Outline({}, [])
    # A call starts at the same column as the expression that gives its function.
    last_loads: dict[tuple[int | None, int | None], tuple[str, range]] = {}
    for step, following in pairwise(dis.get_instructions(code)):
        span, start = range(step.offset, following.offset), start_of(step)
        if step.opname in _ATTRIBUTE_LOADS:
            outline.attributes.update(dict.fromkeys(span, step.argval))
        if step.opname in NAME_LOADS and start[1] is not None:
            last_loads[start] = (step.argval, span)
        elif "_LOAD_FAST" in step.opname and following.opname == "PUSH_NULL":
            # From Python 3.13 this is two instructions in one, with the position of the first.
            last_loads[start_of(following)] = (step.argval[1], span)
        elif step.opname.startswith("BINARY_"):
            last_loads.pop(start, None)
        elif step.opname.startswith("CALL") and start in last_loads:
            # On Python 3.11 a call of C code may run in the PRECALL just before.
            outline.calls.append(CallSite(*last_loads.pop(start), range(span.start - 4, span.stop)))
    return outline


def start_of(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def is_users_frame(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) is Origin.USER


def is_loading(frame: FrameType, name: str) -> bool:
    """Whether the frame itself looks this attribute up, and not compiled code that it called."""
    return _outline(frame.f_code).attributes.get(frame.f_lasti) == name


def is_loading_to_call(frame: FrameType, name: str) -> bool:
    """True for `np.float32(x)`, and false for `isinstance(x, np.float32)`."""
    calls = _outline(frame.f_code).calls
    return any(site.name == name and frame.f_lasti in site.load for site in calls)


def name_being_called(frame: FrameType) -> str:
    calls = _outline(frame.f_code).calls
    return next((site.name for site in calls if frame.f_lasti in site.call), "")


def is_showing(frame: FrameType) -> bool:
    """Whether the text that this frame is making goes to a person, and not into the program."""
    return not is_users_frame(frame) or any(
        site.name in _SHOWING and site.load.start <= frame.f_lasti < site.call.stop
        for site in _outline(frame.f_code).calls
    )
