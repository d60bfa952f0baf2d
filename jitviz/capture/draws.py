"""Random draws that no node records, such as a library's or those of Python's `random`.

They are baked into the graph, so it holds only from the same state of their generator. Where a
global generator has moved between recorded draws, the graph gets a guard on the state before, and
a jump to the state after. A replay from the same seed then does as the code did, and the next one
refuses.
"""

from __future__ import annotations

import copy
import random
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from jitviz.dialects.numpy.ops import numpy_random_state, python_random_state
from jitviz.ir import NO_KWARGS

if TYPE_CHECKING:
    from jitviz.capture.recorder import Recorder


class Stream(ABC):
    """A library's global generator. Call `settle` before a recorded use, and `mark` after it."""

    guard_op: str
    jump_op: str

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_seeded = False  # by the call, so that what is drawn now is always the same
        self._expected = self.digest()

    @abstractmethod
    def digest(self) -> object:
        """What `guard_op` gives now."""

    @abstractmethod
    def state(self) -> tuple[Any, ...]:
        """The arguments of `jump_op`: an array or generator, then plain numbers."""

    def mark(self) -> None:
        self._expected = self.digest()

    def settle(self) -> None:
        before, self._expected, recorder = self._expected, self.digest(), self._recorder
        if before == self._expected:
            return
        if not self.is_seeded:
            recorder.guard(self.guard_op, (), before)
        array, *numbers = self.state()
        state = recorder.constant(array, label="random state")
        recorder.record(self.jump_op, (state, *numbers), NO_KWARGS, (state,), ())


class PythonStream(Stream):
    guard_op, jump_op = "python.random_state", "python.set_random_state"

    def digest(self) -> object:
        return python_random_state()

    def state(self) -> tuple[Any, ...]:
        _, words, gaussian = random.getstate()
        return np.array(words, np.uint32), gaussian


class NumpyStream(Stream):
    guard_op, jump_op = "python.numpy_random_state", "python.set_numpy_random_state"

    def digest(self) -> object:
        return numpy_random_state()

    def state(self) -> tuple[Any, ...]:
        return (copy.deepcopy(vars(np.random.mtrand)["_rand"]),)
