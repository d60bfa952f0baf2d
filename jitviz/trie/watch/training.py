"""What a watch with `nonfinite="raise"` has checked and found."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, Protocol

from jitviz.errors import JitvizWarning, NonFiniteError
from jitviz.traces.trace import Trace
from jitviz.trie.watch.norms import Growth, NormHistory

UNCHECKED = (
    "Nothing was checked for NaN: no PyTorch optimiser stepped, and no weight with a gradient was "
    "updated in place."
)


class Concern(NamedTuple):
    """NaN or infinity that never reached the weights. The text tells of the first time."""

    text: str
    steps: int


class NewestStep(NamedTuple):
    step: int
    trace: Callable[[], Trace]  # builds it


class StepListener(Protocol):
    def note_mark(self) -> None:
        """The loop has ended a step, or what ran since the last one was none."""

    def note_end(self) -> None:
        """The watch's block has ended without an error."""


class TrainingLog:
    def __init__(self) -> None:
        self.norms = NormHistory()
        self.checked = 0  # updates
        self.skipped = 0  # the steps that a gradient scaler left out
        self.concerns: dict[str, Concern] = {}  # by kind
        self.failure: NonFiniteError | None = None  # the newest
        self.stopped_in = -1  # the step that raised it, which may be later than the one it blames
        self.grown: list[Growth] = []  # the layers whose norms grew before it
        self.newest: NewestStep | None = None
        self.has_marks = False  # whether the loop ends its own steps, or else updates do
        self.listener: StepListener | None = None  # while the watch runs
        self.blind_spots: list[Callable[[], str | None]] = []  # each library's `unchecked_use`
        self._caveats: list[str] = []

    def warn_of_blind_spots(self) -> None:
        for ask in list(self.blind_spots):
            if caveat := ask():
                self.blind_spots.remove(ask)
                self._caveats.append(caveat)
                warnings.warn(f"jitviz: {caveat}", JitvizWarning, stacklevel=2)

    def summary(self) -> str:
        """For a loop that was not stopped."""
        return " ".join([self._outcome(), *self._caveats])

    def _outcome(self) -> str:
        skipped = f" GradScaler skipped {self.skipped:,}." if self.skipped else ""
        if not self.checked:
            return f"No update was applied.{skipped}" if skipped else UNCHECKED
        updates = f"{self.checked:,} update{'s' * (self.checked != 1)}"
        return f"Checked {updates}: no NaN or infinity was applied.{skipped}"
