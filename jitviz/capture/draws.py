"""Random draws that no node records, such as a library's or those of Python's `random`.

They are baked into the graph, so it holds only from the same state of their generator. Where a
global generator has moved between recorded draws, the graph gets a guard on the state before, and
a jump to the state after. A replay from the same seed then does as the code did, and the next one
refuses.
"""

from collections.abc import Callable

from jitviz.capture.recorder import Recorder
from jitviz.ir import Array, Kind


class RandomStream:
    """A library's global generator. Call `settle` before a recorded use, and `mark` after it.

    `guard` is an op and a function that both give a digest of its state. `jump` is an op that sets
    the state, and a function that gives that op's arguments: an array or generator, then numbers.
    Of a library with several, `which` is what both ops take last to tell them apart.
    """

    def __init__(
        self,
        recorder: Recorder,
        guard: tuple[str, Callable[[], object]],
        jump: tuple[str, Callable[[], tuple[Array, ...]]],
        which: tuple[object, ...] = (),
    ) -> None:
        self._recorder, self._which = recorder, which
        self._guard_op, self._digest = guard
        self._jump_op, self._state = jump
        self.is_seeded = False  # by the call, so that what is drawn now is always the same
        self.mark()

    def mark(self) -> None:
        self._expected = self._digest()

    def settle(self) -> None:
        before, self._expected, recorder = self._expected, self._digest(), self._recorder
        if before == self._expected:
            return
        if not self.is_seeded:
            recorder.record(self._guard_op, self._which, kind=Kind.GUARD, expected=before)
        array, *numbers = self._state()
        state = recorder.constant(array, label="random state")
        recorder.record(self._jump_op, (state, *numbers, *self._which))
