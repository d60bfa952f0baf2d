"""Which array owns an array's memory, and where NumPy would have spared a new one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from jitviz.capture.ledger import Ledger
from jitviz.capture.recorder import Recorder, recording
from jitviz.dialects import plain
from jitviz.dialects.numpy.capture.traced import Traced, recorder_of
from jitviz.ir import Array, Value

# NumPy writes an operator's result into a temporary operand of this size or more.
REUSED_BYTES = 256 * 1024
_MAY_RESIZE = (
    "Plain NumPy arrays are not counted, since the code may resize one, which NumPy refuses "
    "for an array that is followed."
)

_Take = Callable[[], Any]
# Each operator on temporaries. NumPy reuses one only if Python's own code applies the operator.
ON_TEMPORARIES: dict[str, Callable[[_Take, _Take], Any]] = {
    "add": lambda a, b: a() + b(),
    "sub": lambda a, b: a() - b(),
    "mul": lambda a, b: a() * b(),
    "truediv": lambda a, b: a() / b(),
    "floordiv": lambda a, b: a() // b(),
    "mod": lambda a, b: a() % b(),
    "pow": lambda a, b: a() ** b(),
    "and": lambda a, b: a() & b(),
    "or": lambda a, b: a() | b(),
    "xor": lambda a, b: a() ^ b(),
    "lshift": lambda a, b: a() << b(),
    "rshift": lambda a, b: a() >> b(),
    "neg": lambda a, _: -a(),
    "pos": lambda a, _: +a(),
    "abs": lambda a, _: abs(a()),
    "invert": lambda a, _: ~a(),
}


def owner_of(array: Array) -> ndarray | None:
    """The outermost array that has this one's memory. A scalar has none."""
    owner = plain(array)
    while isinstance(getattr(owner, "base", None), ndarray):
        owner = owner.base
    return owner if isinstance(owner, ndarray) else None


def follow(ledger: Ledger, value: Value, array: Array) -> None:
    if value.base is None and (owner := owner_of(array)) is not None:
        ledger.add(value, owner, owner.nbytes)


def follow_plain(recorder: Recorder, value: Value, array: ndarray) -> None:
    """Follow an array that the program holds with no stand-in."""
    owner = owner_of(array)
    if owner is None or not owner.flags.owndata:  # it may be on loan from a traced one
        return
    if any("resize" in code.co_names for code in recorder.locator.codes):
        recorder.ledger.notes.add(_MAY_RESIZE)
    else:
        recorder.ledger.add_untraced(value, owner, owner.nbytes)


@contextmanager
def resizing(array: ndarray) -> Iterator[None]:
    """NumPy refuses to resize an array that has a weak reference."""
    buffers = {recorder: recorder.ledger.drop(array) for recorder in recording()}
    try:
        yield
    finally:
        for recorder, buffer in buffers.items():
            if buffer is not None:
                recorder.ledger.add_again(buffer, array, array.nbytes, len(recorder.graph))


def _temporary_references() -> int:
    """What `sys.getrefcount` gives in an operator's method, for an operand with no other holder."""

    class Operand:
        def __add__(self, *other: object) -> int:
            return sys.getrefcount(self)

    return Operand() + 1


TEMPORARY_REFERENCES = _temporary_references()


def note_reuse(name: str, args: tuple[Any, ...], is_temporary: list[bool], result: object) -> None:
    """The trace holds an operator's operands, so it allocates where NumPy alone might not."""
    if not isinstance(result, Traced) or (recorder := recorder_of(result)) is None:
        return
    reals = [plain(item) for item in args]
    for position, (item, real) in enumerate(zip(args, reals, strict=True)):
        if not (is_temporary[position] and isinstance(item, Traced) and _may_be_reused(real)):
            continue
        other = reals[1 - position] if len(reals) > 1 else 0
        if type(other) is ndarray and other.ndim:
            if (other.shape, other.strides) != (real.shape, real.strides):
                continue
            other = other.dtype
        elif type(other) is ndarray:
            other = other[()]
        if not isinstance(other, np.dtype | np.number | int | float | complex):
            continue
        if name != "pow" and not isinstance(other, np.dtype):
            other = type(other)(1)  # only an exponent's value matters
        if _is_reused(name, position, real.dtype, other):
            recorder.ledger.reuses.append((result._value.node, item._value.buffer.node))
            return


def _may_be_reused(array: object) -> bool:
    if type(array) is not ndarray or array.nbytes < REUSED_BYTES:
        return False
    return array.dtype.kind in "biufc" and array.flags.owndata and array.flags.writeable


@lru_cache(maxsize=256, typed=True)
def _is_reused(name: str, position: int, dtype: np.dtype[Any], other: object) -> bool:
    """Try it, since the rules differ between releases and platforms. A dtype means an array."""
    length = REUSED_BYTES // dtype.itemsize
    temporary = [np.ones(length, dtype)]
    address = id(temporary[0])
    held = np.ones(length, other) if isinstance(other, np.dtype) else other
    operands = [temporary.pop, lambda: held]
    with np.errstate(all="ignore"):
        return id(ON_TEMPORARIES[name](operands[position], operands[1 - position])) == address
