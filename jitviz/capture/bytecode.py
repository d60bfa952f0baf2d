"""What the traced code does with a value, as far as its bytecode tells."""

import dis
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from jitviz.ir import Origin
from jitviz.ir.files import origin_of

_SHOWING = frozenset(
    {"print", "pprint", "display", "debug", "info", "warning", "warn", "error", "exception"}
    | {"write", "set_description", "set_title", "title"}
)
_GROWING = frozenset({"append", "extend", "add"})


def is_users_frame(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) is Origin.USER


def is_showing(frame: FrameType) -> bool:
    """Whether the text that this frame is making goes to a person, and not back into the program."""
    if not is_users_frame(frame):
        return True
    return any(start <= frame.f_lasti <= end for start, end in _showing_spans(frame.f_code))


@lru_cache(maxsize=256)
def _showing_spans(code: CodeType) -> list[tuple[int, int]]:
    """From the load of each function like `print` to the end of its call, as bytecode offsets."""
    steps = [step for step in dis.get_instructions(code) if step.positions]
    spans = []
    for index, load in enumerate(steps):
        if load.opname.startswith("LOAD_") and load.opname != "LOAD_CONST":
            if isinstance(load.argval, str) and load.argval in _SHOWING:
                # A call starts at the column where the expression for its function does.
                for step in steps[index:]:
                    if step.opname.startswith("CALL") and _start(step) == _start(load):
                        spans.append((load.offset, step.offset + 2 * _LONGEST_CACHE))
                        break
    return spans


_LONGEST_CACHE = 4  # `f_lasti` may point into the inline cache that follows a call


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    assert step.positions is not None
    return step.positions.lineno, step.positions.col_offset


def reads_name(codes: Iterable[CodeType], name: str, *, before_storing: bool) -> bool:
    """Whether any code uses an attribute or variable, other than to count it up or append to it.

    With `before_storing`, a use after the same code has assigned to it does not count.
    """
    for code in codes:
        if name not in code.co_names and name not in code.co_freevars:
            continue
        steps = [step for step in dis.get_instructions(code) if step.positions]
        stores = [s for s in steps if s.argval == name and s.opname.startswith("STORE_")]
        for step, following in pairwise(steps):
            if step.argval != name or step.opname in ("LOAD_CONST", "LOAD_FAST", "LOAD_CLOSURE"):
                continue
            if not step.opname.startswith("LOAD_"):
                continue
            # In `self.calls += 1`, the load and the store have one position.
            counted = any(_start(store) == _start(step) for store in stores)
            grown = isinstance(following.argval, str) and following.argval in _GROWING
            own = before_storing and any(store.offset < step.offset for store in stores)
            if not (counted or grown or own):
                return True
    return False
