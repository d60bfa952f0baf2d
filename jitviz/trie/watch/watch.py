"""`jv.watch`, and the `Watch` that it gives."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jitviz.capture.frames import in_contextlib
from jitviz.capture.patches import Cleanup, discard, when_imported
from jitviz.display import Displayable
from jitviz.errors import JitvizError, JitvizWarning, UsageError
from jitviz.runtime.objects import is_module
from jitviz.trie.cache import DEFAULT_LIMIT, THREAD, TrieCache
from jitviz.trie.lazy.queue import QUEUE
from jitviz.trie.walker import MARK_HINT
from jitviz.trie.watch import report
from jitviz.trie.watch.stepper import Stepper

if TYPE_CHECKING:
    import pandas as pd

Item = TypeVar("Item")


class UnstableError(JitvizError, AssertionError):
    """A step that should have been known was new, or was recompiled."""


def watch(scalars: str = "data", step: Any = None, *, limit: int = DEFAULT_LIMIT) -> Watch:
    """Run the PyTorch and lazy-array ops of a `with` block through a trie of its own.

    With `scalars="data"` Python floats are inputs; with `"constant"` they are part of an op's
    key. `step` is an optimiser, whose `step()` ends each step, or a module, whose call starts
    each. `limit` is the most nodes that the trie holds.
    """
    return Watch(scalars, step, limit=limit)


def _part(name: str) -> Any:
    """A module of this package that imports PyTorch or pandas."""
    return import_module(f"jitviz.trie.watch.{name}")


class Watch(Displayable):
    """The steps of a loop, and why the new ones are new. It sees the thread that entered it."""

    def __init__(self, scalars: str = "data", step: Any = None, *, limit: int = DEFAULT_LIMIT):
        if not isinstance(scalars, str) or scalars not in ("data", "constant"):
            raise UsageError(f'scalars is "data" or "constant", not {scalars!r}')
        if step is not None and not (is_module(step) or hasattr(step, "register_step_post_hook")):
            raise UsageError(f"step is a PyTorch optimiser or module, not a {type(step).__name__}")
        self._stepper = Stepper(TrieCache(limit), floats_are_data=scalars == "data")
        self._step = step
        self._cleanup = Cleanup()
        self._mode: Any = None
        self._running = self._used = False
        # Whether what follows the last mark is a step, or else only set-up or tear-down.
        self._counts_rest = not is_module(step)
        self._opened = -1  # the number of the step that an item or a module's call began last

    @property
    def cache(self) -> TrieCache:
        return self._stepper.cache

    def __enter__(self) -> Self:
        if self._used:
            raise UsageError("a watch is entered once: call jv.watch() again for another")
        frame = sys._getframe(1)
        while in_contextlib(frame) and frame.f_back:
            frame = frame.f_back
        try:
            self._stepper.root = frame
            self._start(self._cleanup)
            return self
        except BaseException:
            self._cleanup.close()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            marked = self._stepper.marked
            if error is None:
                self._close_step(counts=self._counts_rest)
            self._stepper.marked = marked
            self._cleanup.close()
        except BaseException:
            self._cleanup.close()
            raise
        if error is None and not marked and (self._stepper.log or not self._counts_rest):
            message = f"jitviz: this watch saw no step end. {MARK_HINT}"
            warnings.warn(message, JitvizWarning, stacklevel=2)

    def each(self, items: Iterable[Item]) -> Iterator[Item]:
        """Make each item's work a step, and leave out what runs between items, the loader too."""
        if self._stepper not in THREAD.steppers:
            raise UsageError("w.each() works inside its own `with jv.watch() as w:` block")
        return self._each(items)

    def steps(self) -> pd.DataFrame:
        """One row for each step. It is `new` if no earlier step ran exactly its ops."""
        return _part("tables").steps(self._stepper)

    def divergences(self) -> pd.DataFrame:
        """For each new step after step 0: where it left the trie, and why."""
        return _part("tables").divergences(self._stepper)

    def recompiles(self) -> pd.DataFrame:
        """What `torch.compile` really recompiled, with PyTorch's reasons."""
        return _part("tables").compile_events(self._stepper.compiles.recompiles)

    def graph_breaks(self) -> pd.DataFrame:
        """Where `torch.compile` broke a graph while it compiled, with PyTorch's reasons."""
        return _part("tables").compile_events(self._stepper.compiles.graph_breaks)

    def changing_floats(self) -> pd.DataFrame:
        """The Python floats that changed between steps without causing a miss."""
        return _part("tables").changing_floats(self._stepper)

    def assert_stable(self, after: int = 2) -> None:
        """Raise `AssertionError`, with the causes, for new or recompiled steps from `after`.

        A function that fell back to eager at its recompile limit fails it, in whatever step.
        """
        if not hasattr(after, "__index__") or after < 0:
            raise UsageError(f"after is a step's number, from 0, not {after!r}")
        stepper = self._stepper
        causes = [str(finding) for finding in report.findings_of(stepper, after)]
        if after == 0 and stepper.log:
            causes.insert(0, "step 0 is always new")
        if not stepper.marked:
            causes.append(f"no step was marked. {MARK_HINT}")
        if causes:
            listed = "".join(f"\n  {cause}" for cause in causes)
            raise UnstableError(f"the loop is not stable from step {after} on:{listed}")

    def __repr__(self) -> str:
        return f"Watch: {report.report(self._stepper, self._running)}"

    def _start(self, cleanup: Cleanup) -> None:
        cleanup.callback(self._release, vars(THREAD))
        self._used = self._running = True
        THREAD.steppers.append(self._stepper)
        THREAD.cache = self.cache
        when_imported("torch", self._start_torch, cleanup)
        if is_module(self._step):
            _part("hooks").before_each_call(self._step, self._module_called, cleanup)
        elif self._step is not None:
            _part("hooks").after_each_step(self._step, self._optimiser_stepped, cleanup)
        self._stepper.begin_step()

    def _start_torch(self) -> None:
        self._mode = _part("torch_mode").WatchMode(self._stepper, self._step is not None)
        self._mode.start(self._cleanup)
        when_imported("torch._dynamo", self._start_dynamo, self._cleanup)

    def _start_dynamo(self) -> None:
        _part("compiles").listen(self._stepper, self._cleanup)

    def _release(self, thread: dict[str, Any]) -> None:
        steppers = thread["steppers"]
        discard(steppers, self._stepper)
        thread["cache"] = steppers[-1].cache if steppers else thread["own"]
        self.cache._rewind()
        self._stepper.close()
        self._step = self._mode = None
        self._running = False

    def _open_step(self) -> None:
        self._opened, self._counts_rest = len(self._stepper.log), True
        self._stepper.marked = True

    def _close_step(self, *, counts: bool) -> None:
        """End what has run since the last mark. An opened step counts even if it showed no op."""
        stepper = self._stepper
        if stepper.ops:
            QUEUE.flush()
        if self._opened == len(stepper.log) or (counts and stepper.has_work):
            stepper.end_step()
        else:
            stepper.abandon_step()

    def _optimiser_stepped(self) -> None:
        self._close_step(counts=True)
        self._counts_rest = False

    def _module_called(self) -> None:
        self._close_step(counts=self._counts_rest)
        self._open_step()

    def _each(self, items: Iterable[Item]) -> Iterator[Item]:
        with self._paused():
            iterator = iter(items)
        while True:
            try:
                with self._paused():
                    item = next(iterator)
            except StopIteration:
                return
            if self._running:
                self._close_step(counts=False)
                self._open_step()
            yield item
            del item
            if self._running:
                self._close_step(counts=True)
                self._counts_rest = False

    @contextmanager
    def _paused(self) -> Iterator[None]:
        mode = self._mode
        try:
            if mode:
                mode.paused = True
            yield
        finally:
            if mode:
                mode.paused = not self._running
