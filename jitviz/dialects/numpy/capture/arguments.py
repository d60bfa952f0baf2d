"""A NumPy call's arguments: which trace they belong to, and how a graph holds them."""

from typing import Any

import numpy as np
from numpy import ndarray  # by name, since a running trace slows `np.ndarray` down

from jitviz.capture.recorder import THREAD, Recorder
from jitviz.dialects import plain
from jitviz.dialects.numpy.capture.state import STATES
from jitviz.dialects.numpy.capture.traced import Traced, recorder_of
from jitviz.dialects.numpy.dialect import is_array
from jitviz.errors import UsageError
from jitviz.ir import Array, Value
from jitviz.runtime.state.objects import PRIMITIVES

LITERALS = PRIMITIVES | {range, type(vars(np)["_NoValue"])}


class Foreign(Exception):
    """An argument is of a kind that a graph cannot hold."""


def innermost_recorder(arguments: object) -> Recorder | None:
    """The trace that should record a call with these arguments."""
    found: set[Recorder] = set()
    pending: list[Any] = [arguments]
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind is tuple or kind is list:
            pending += item
        elif issubclass(kind, Traced):
            pending.append(item._data)
            if recorder := recorder_of(item):
                found.add(recorder)
        elif kind is slice:
            pending += (item.start, item.stop, item.step)
        elif kind is dict:
            pending += item.values()
    if len(found) <= 1:
        return found.pop() if found else None
    if not found <= set(THREAD.recorders):
        raise UsageError(
            "this op mixes arrays from traces that are running in different threads or tasks. "
            "Let one trace end first, or pass it a plain array."
        )
    return max(found, key=lambda recorder: recorder.depth)


class SplitCall:
    """One call's arguments, as the library and as the graph should see them."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.operands: list[Value] = []
        self.sources: list[Array] = []  # each operand as it was passed
        self.arrays: list[Array] = []  # and as it is passed on

    def split(self, item: Any) -> tuple[Any, Any]:
        """The argument to pass on, and the one to record."""
        kind = type(item)
        if kind in LITERALS:
            return item, item
        if kind is tuple or kind is list:
            if LITERALS.issuperset(map(type, item)):
                return item, kind(item)
            passed, recorded = zip(*map(self.split, item), strict=True)
            return kind(passed), kind(recorded)
        if kind is slice:
            passed, recorded = self.split((item.start, item.stop, item.step))
            return slice(*passed), slice(*recorded)
        if kind is dict:
            passed, recorded = self.split(tuple(item.values()))
            return dict(zip(item, passed, strict=True)), dict(zip(item, recorded, strict=True))
        if issubclass(kind, Traced):
            return self._split_traced(item)
        if kind is ndarray and is_array(item):
            return item, self._operand(item, item, STATES[self.recorder].constant(item))
        if isinstance(item, np.dtype | np.generic | type) and kind is not np.void:
            return item, item
        if issubclass(kind, tuple):
            return self.split(tuple(item))
        raise Foreign

    def _split_traced(self, item: Traced) -> tuple[Any, Any]:
        owner = recorder_of(item)
        if owner is self.recorder:
            return item._data, self._operand(item, item._data, item._value)
        if owner is None:
            return self.split(item._data)
        if owner.depth >= self.recorder.depth:
            raise Foreign
        return item, self._operand(item, item, STATES[self.recorder].constant(plain(item)))

    def _operand(self, source: Array, array: Array, value: Value) -> Value:
        self.operands.append(value)
        self.sources.append(source)
        self.arrays.append(array)
        return value

    def position_of(self, array: object, among: list[Array]) -> int | None:
        return next((index for index, item in enumerate(among) if item is array), None)

    def holder_of(self, array: Array) -> int | None:
        """The position of the operand that is `array`, or else of one whose memory it shares."""
        if isinstance(plain(array), np.generic | int | float):
            return None  # equal scalars may be one object by chance, as each `np.True_` is
        if (position := self.position_of(array, self.arrays)) is not None:
            return position
        array = plain(array)
        if getattr(array, "base", None) is None:
            return None
        views = (is_view(array, plain(operand)) for operand in self.arrays)
        return next((index for index, shares in enumerate(views) if shares), None)


def is_basic_index(item: Any) -> bool:
    """Whether this is made of nothing but literal numbers and slices, and cannot change."""
    for part in item if type(item) is tuple else (item,):
        if type(part) is slice:
            if not LITERALS.issuperset((type(part.start), type(part.stop), type(part.step))):
                return False
        elif type(part) not in LITERALS:
            return False
    return True


def is_view(array: Array, source: Array) -> bool:
    if type(source) is not ndarray:
        return False
    return array.base is source or array.base is source.base or np.may_share_memory(array, source)
