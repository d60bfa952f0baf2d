"""State around a call that a replay can neither follow nor store: at most, a change shows."""

from collections.abc import Iterator
from io import IOBase
from random import Random
from typing import Any

import numpy as np

from jitviz.dialects import per_class
from jitviz.dialects.numpy import DIALECT, is_array
from jitviz.runtime.objects import content_digest
from jitviz.runtime.surroundings import Slot

# Hashing a data set twice would cost more than the trace.
MAX_HASHED_BYTES = 16 * 2**20


@per_class
def _may_hide_state(cls: type) -> bool:
    stateful = (np.ndarray, Random, Iterator, set, bytearray, list, dict)
    return issubclass(cls, stateful) and not issubclass(cls, IOBase)


def _state_of(obj: Any) -> object:
    if isinstance(obj, np.ndarray):
        return is_array(obj) and obj.nbytes <= MAX_HASHED_BYTES and DIALECT.digest(obj)
    if isinstance(obj, Iterator):
        return object()  # it has no state to read, and any use moves it on
    return content_digest(obj) if isinstance(obj, Random) else len(obj)


class HiddenState:
    def __init__(self) -> None:
        self._before: dict[int, tuple[Any, Slot, object]] = {}

    def note(self, obj: Any, slot: Slot) -> None:
        """Note how an object is now that the survey cannot look into."""
        if _may_hide_state(type(obj)) and id(obj) not in self._before:
            self._before[id(obj)] = (obj, slot, _state_of(obj))

    def changed(self) -> list[tuple[Any, Slot]]:
        noted = self._before.values()
        return [(obj, slot) for obj, slot, state in noted if _state_of(obj) != state]
