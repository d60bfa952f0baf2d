"""`jv.watch`, and the `Watch` that it gives."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from jitviz.analysis.frames import frame_of
from jitviz.capture.frames import in_contextlib
from jitviz.capture.patches import Cleanup, discard, when_imported
from jitviz.dialects import LIBRARIES, dialect_named
from jitviz.display import Displayable
from jitviz.errors import JitvizError, JitvizWarning, UsageError
from jitviz.ir import Stack
from jitviz.runtime.state.objects import is_module
from jitviz.trie.cache import DEFAULT_LIMIT, THREAD, TrieCache
from jitviz.trie.lazy.queue import QUEUE
from jitviz.trie.op import file_and_line
from jitviz.trie.walker import MARK_HINT
from jitviz.trie.watch import report
from jitviz.trie.watch.compile_log import CompileEvent
from jitviz.trie.watch.stepper import Stepper
from jitviz.trie.watch.training import TrainingLog

if TYPE_CHECKING:
    import pandas as pd

Item = TypeVar("Item")
_PLACE = ("file", "line", "user_file", "user_line")


class UnstableError(JitvizError, AssertionError):
    """A step that should have been known was new, or was recompiled."""


def watch(
    scalars: str = "data",
    step: object = None,
    *,
    limit: int = DEFAULT_LIMIT,
    nonfinite: str = "ignore",
) -> Watch:
    """Run the PyTorch and lazy-array ops of a `with` block through a trie of its own.

    With `scalars="data"` Python floats are inputs; with `"constant"` they are part of an op's
    key. `step` is an optimiser, whose `step()` ends each step, or a module, whose call starts
    each. `limit` is the most nodes that the trie holds. With `nonfinite="raise"` it raises
    `NonFiniteError` before an optimiser applies NaN or infinity.

    >>> with jv.watch() as w:
    ...     for size in w.each([2, 2, 3]):
    ...         y = jv.lazy.array(np.ones(size)) * 2
    >>> w.steps().new.tolist()
    [True, False, True]
    """
    return Watch(scalars, step, limit=limit, nonfinite=nonfinite)


def stepper_of(watched: Watch) -> Stepper:
    """The one way for the rest of jitviz to reach a watch's data."""
    return watched._stepper


class Watch(Displayable):
    """The steps of a loop, and why the new ones are new. It sees the thread that entered it."""

    def __init__(
        self,
        scalars: str = "data",
        step: object = None,
        *,
        limit: int = DEFAULT_LIMIT,
        nonfinite: str = "ignore",
    ) -> None:
        if not isinstance(nonfinite, str) or nonfinite not in ("ignore", "raise"):
            raise UsageError(f'nonfinite is "ignore" or "raise", not {nonfinite!r}')
        if not isinstance(scalars, str) or scalars not in ("data", "constant"):
            raise UsageError(f'scalars is "data" or "constant", not {scalars!r}')
        if step is not None and not (is_module(step) or hasattr(step, "register_step_post_hook")):
            raise UsageError(f"step is a PyTorch optimiser or module, not a {type(step).__name__}")
        self._stepper = Stepper(TrieCache(limit), floats_are_data=scalars == "data")
        if nonfinite == "raise":
            self._stepper.training = TrainingLog()
            self._stepper.training.has_marks = step is not None
        self._step = step
        self._cleanup = Cleanup()
        # Whether what follows the last mark is a step, or else only set-up or tear-down.
        self._counts_rest = not is_module(step)
        self._opened = -1  # the number of the step that an item or a module's call began last

    @property
    def cache(self) -> TrieCache:
        return self._stepper.cache

    def __enter__(self) -> Self:
        if self._stepper.has_started:
            raise UsageError("a watch is entered once: call jv.watch() again for another")
        frame = sys._getframe(1)
        while in_contextlib(frame) and frame.f_back:
            frame = frame.f_back
        try:
            self._stepper.root = frame
            self._start()
            return self
        except BaseException:
            self._cleanup.close()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            training = self._stepper.training
            if training and training.listener and error is None:
                training.listener.note_end()
            marked = self._stepper.marked
            if error is None:
                self._close_step(counts=self._counts_rest)
            elif training and training.stopped_in == len(self._stepper.log):
                self._stepper.end_step()
            self._stepper.marked = marked
            self._cleanup.close()
        except BaseException:
            self._cleanup.close()
            raise
        if error is None and training:
            training.warn_of_blind_spots()
        if error is None and training and not (training.checked or training.failure):
            warnings.warn(f"jitviz: {training.summary()}", JitvizWarning, stacklevel=2)
        if error is None and not marked and (self._stepper.log or not self._counts_rest):
            message = f"jitviz: this watch saw no step end. {MARK_HINT}"
            warnings.warn(message, JitvizWarning, stacklevel=2)

    def each(self, items: Iterable[Item]) -> Iterator[Item]:
        """Make each item's work a step, and leave out what runs between items, the loader too.

        >>> with jv.watch() as w:
        ...     doubled = [jv.lazy.array([x]) * 2 for x in w.each([1.0, 2.0])]
        >>> len(w.steps())
        2
        """
        if self._stepper not in THREAD.steppers:
            raise UsageError("w.each() works inside its own `with jv.watch() as w:` block")
        return self._each(items)

    def steps(self) -> pd.DataFrame:
        """One row for each step. It is `new` if no earlier step ran exactly its ops.

        >>> with jv.watch() as w:
        ...     doubled = [jv.lazy.array([x]) * 2 for x in w.each([1.0, 2.0])]
        >>> w.steps().new.tolist()
        [True, False]
        """
        import pandas as pd

        stepper = self._stepper
        log, count = stepper.log, len(stepper.log)
        hits, misses = (np.array(column[:count], np.int64) for column in (log.hits, log.misses))
        recompiled = np.array([event.step for event in stepper.compiles.recompiles], np.int64)
        columns = {"step": np.arange(count), "ops": hits + misses, "hits": hits, "misses": misses}
        columns["new"] = np.array(log.new[:count], bool)
        columns["time_us"] = np.array(log.time_ns[:count]) / 1000
        columns["recompiles"] = np.bincount(recompiled, minlength=count)[:count]
        return pd.DataFrame(columns)

    def divergences(self) -> pd.DataFrame:
        """For each new step after step 0: where it left the trie, and why.

        >>> with jv.watch() as w:
        ...     doubled = [jv.lazy.array(np.ones(size)) * 2 for size in w.each([2, 3])]
        >>> w.divergences().cause.tolist()
        ['shape']
        """
        groups: dict[Hashable, int] = {}
        rows = []
        for item in list(self._stepper.divergences):
            file, line, *user = _place(item.stack)
            group = groups.setdefault(item.group, len(groups))
            change = item.change
            head = (item.step, item.cause, item.op, item.scope, file, line, change.was, change.now)
            rows.append((*head, *user, item.after, item.shape_change, group, str(item), item.mend))
        columns = ["step", "cause", "op", "scope", "file", "line", "was", "now", *_PLACE[2:]]
        columns += ["after", "shape_change", "group", "message", "mend"]
        return frame_of(rows, columns, step="int64", group="int64")

    def gradient_norms(self) -> pd.DataFrame:
        """With `nonfinite="raise"`: each parameter's L2 gradient norm, before any clipping.

        Past 1,024 steps the older ones are thinned out, and the largest of each stretch stays.

        >>> import torch
        >>> weight = torch.ones(4, requires_grad=True)
        >>> with jv.watch(nonfinite="raise") as w:
        ...     weight.sum().backward()
        ...     torch.optim.SGD([weight], lr=0.1).step()
        >>> w.gradient_norms().values.tolist()
        [[0, 'weight', 2.0]]
        """
        if self._stepper.training is None:
            raise UsageError('gradient norms are measured only by jv.watch(nonfinite="raise")')
        rows = self._stepper.training.norms.records()
        return frame_of(rows, ("step", "parameter", "norm"), step="int64", norm="float64")

    def recompiles(self) -> pd.DataFrame:
        """What `torch.compile` recompiled, with PyTorch's reasons, and what `jax.jit` retraced.

        >>> import torch
        >>> torch.compiler.reset()
        >>> @torch.compile(backend="eager")
        ... def triple(x):
        ...     return x * 3
        >>> with jv.watch() as w:
        ...     tripled = [triple(torch.ones(size)) for size in w.each([2, 3])]
        >>> w.recompiles().step.tolist()
        [1]
        """
        events = list(self._stepper.compiles.recompiles)
        return _events_frame(events).assign(cause=np.array([e.cause for e in events], object))

    def graph_breaks(self) -> pd.DataFrame:
        """Where `torch.compile` broke a graph while it compiled, with PyTorch's reasons.

        >>> import torch
        >>> with jv.watch() as w:
        ...     y = torch.compile(lambda x: -x if x.sum() else x, backend="eager")(torch.ones(2))
        ...     jv.mark_step()
        >>> len(w.graph_breaks())
        1
        """
        return _events_frame(self._stepper.compiles.graph_breaks)

    def changing_floats(self) -> pd.DataFrame:
        """The Python floats that changed between steps without causing a miss.

        >>> with jv.watch() as w:
        ...     scaled = [jv.lazy.array([1.0]) * rate for rate in w.each([0.1, 0.2])]
        >>> w.changing_floats().op.tolist()
        ['numpy.multiply']
        """
        columns = ("op", "argument", "first_step", "steps", "was", "now")
        changes = list(self._stepper.changing.values())
        rows = [(*attrgetter(*columns)(change), *_place(change.stack)) for change in changes]
        return frame_of(rows, columns + _PLACE, first_step="int64", steps="int64")

    def assert_stable(self, after: int = 2) -> None:
        """Raise `AssertionError`, with the causes, for new or recompiled steps from `after`.

        A function that fell back to eager at its recompile limit fails it, in whatever step.

        >>> with jv.watch() as w:
        ...     doubled = [jv.lazy.array([x]) * 2 for x in w.each([1.0, 2.0, 3.0])]
        >>> w.assert_stable(after=1)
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
        return f"Watch: {report.report(self._stepper)}"

    def _start(self) -> None:
        stepper, cleanup = self._stepper, self._cleanup
        cleanup.callback(self._release, vars(THREAD))
        stepper.has_started = stepper.running = True
        THREAD.steppers.append(stepper)
        THREAD.cache = self.cache
        when_imported("torch", self._start_torch, cleanup)
        for library in LIBRARIES.values():
            if library.module:
                when_imported(library.module, partial(self._hear_library, library.name), cleanup)
        if self._step is not None:
            from jitviz.trie.watch.torch.hooks import call_at_each_step

            mark = self._open_step if is_module(self._step) else self._end_step
            call_at_each_step(self._step, mark, cleanup)
        stepper.begin_step()

    def _start_torch(self) -> None:
        from jitviz.trie.watch.torch.mode import WatchMode

        skips_loaders = self._step is not None or self._stepper.training is not None
        WatchMode(self._stepper, skips_loaders).start(self._cleanup, self._end_at_update)

    def _hear_library(self, library: str) -> None:
        if training := self._stepper.training:
            training.blind_spots.append(dialect_named(library).unchecked_use())
        if listen := dialect_named(library).retraces:
            resolve_name(listen)(self._stepper.note_retrace, self._cleanup)

    def _release(self, thread: dict[str, Any]) -> None:
        steppers = thread["steppers"]
        discard(steppers, self._stepper)
        thread["cache"] = steppers[-1].cache if steppers else thread["own"]
        self.cache._rewind()
        self._stepper.close()
        self._step = None
        self._stepper.running = False

    def _open_step(self, *, drops_rest: bool = False) -> None:
        self._close_step(counts=self._counts_rest and not drops_rest)
        self._opened, self._counts_rest = len(self._stepper.log), True
        self._stepper.marked = True
        self._stepper.note_mark()

    def _close_step(self, *, counts: bool) -> None:
        """End what has run since the last mark. An opened step counts even if it showed no op."""
        stepper = self._stepper
        if stepper.ops:
            QUEUE.flush()
        has_work = stepper.ops > 0 or stepper.compiles.is_step_busy
        if self._opened == len(stepper.log) or (counts and has_work):
            stepper.end_step()
        else:
            stepper.abandon_step()

    def _end_step(self) -> None:
        self._close_step(counts=True)
        self._counts_rest = False
        self._stepper.note_mark()

    def _end_at_update(self) -> None:
        QUEUE.flush()
        self._stepper.end_step()
        self._counts_rest = False

    def _each(self, items: Iterable[Item]) -> Iterator[Item]:
        with self._paused():
            iterator = iter(items)
        while True:
            try:
                with self._paused():
                    item = next(iterator)
            except StopIteration:
                return
            if self._stepper.running:
                self._open_step(drops_rest=True)
            yield item
            del item
            if self._stepper.running:
                self._end_step()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        try:
            self._stepper.paused = True
            yield
        finally:
            self._stepper.paused = not self._stepper.running


def _place(stack: Stack | None) -> tuple[object, ...]:
    return file_and_line(stack.site) + file_and_line(stack.user_site) if stack else (None,) * 4


def _events_frame(events: list[CompileEvent]) -> pd.DataFrame:
    rows = [(*event[:3], *file_and_line(event.site)) for event in list(events)]
    return frame_of(rows, ("step", "function", "reason", "file", "line"), step="int64")
