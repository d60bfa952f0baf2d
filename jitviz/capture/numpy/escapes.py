"""Handing traced arrays to code that the trace cannot see."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jitviz.capture.call_hook import HOOK, heard
from jitviz.capture.numpy.traced import Traced, recorder_of
from jitviz.capture.recorder import THREAD
from jitviz.dialects import plain
from jitviz.dialects.numpy import is_generator
from jitviz.ir import map_leaves
from jitviz.runtime.objects import new_tuple


def release(item: Any, op: str, *, lasting: bool = True) -> Any:
    """The real object behind `item`, recorded as an escape by each trace that holds it.

    Where the receiver may keep or write the memory, the loan is `lasting`.
    """
    if not isinstance(item, Traced):
        return item
    data = plain(item)
    lent = np.asarray(_Loaned(data)) if lasting and type(data) is np.ndarray else data
    while isinstance(item, Traced):
        if recorder := recorder_of(item):
            if is_generator(data):
                recorder.obstruct(f"a random generator was handed to untraced code ({op})")
            else:
                digest = recorder.escape(op, item._value, data)
                if lent is not data:
                    recorder.loans.lend(item._value, data, lent, digest)
        item = item._data
    return lent


class _Loaned:
    """Views of the array made from this keep that array alive, so its end is the loan's end."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__


def call_untraced(
    op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Make a call that no graph can hold: every traced argument escapes."""
    lent: dict[int, tuple[Any, Any]] = {}

    def hand_over(leaf: Any) -> Any:
        if isinstance(leaf, tuple):  # a named one
            return new_tuple(type(leaf), dict(enumerate(map(hand_over, leaf))))
        if not isinstance(leaf, Traced):
            return leaf
        if id(leaf) not in lent:
            lent[id(leaf)] = (leaf, release(leaf, op, lasting=recorder_of(leaf) is not None))
        return lent[id(leaf)][1]

    passed, passed_kwargs = map_leaves((args, dict(kwargs)), hand_over)
    result = heard(function, passed, passed_kwargs)
    # An in-place op gives back its own operand.
    own = (leaf for leaf, array in lent.values() if array is result and type(array) is np.ndarray)
    return result if HOOK.in_library else next(own, result)


def note_unseen_callback(name: str, op: str) -> None:
    for recorder in THREAD.recorders:
        if recorder.recording:
            recorder.notice(
                f"The NumPy ops in {name} were not recorded, since {op} calls it and needs real "
                "arrays back. To see them, trace a call of it by itself."
            )
