"""Running a graph with its forks in parallel, on a launcher whose threads it never blocks."""

import contextvars
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from threading import Event, Lock
from typing import Any

from jitviz.dialects import Wrapper, dialect_named, dialect_of, imported_dialects
from jitviz.errors import ReplayError
from jitviz.runtime.calling import BoundCall
from jitviz.runtime.inputs import check_array
from jitviz.runtime.replay import Replay
from jitviz.runtime.tasks import FORK, WAIT, Schedule, ScheduledStep, Task

Launcher = Callable[[Callable[[], None]], object]

_IN_TASK = contextvars.ContextVar("in_task", default=False)
_DEFAULT_POOL = ThreadPoolExecutor(thread_name_prefix="jitviz-fork")  # no threads until used


def completed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `function` now, and give its result or its error as a future."""
    return settle(Future(), partial(function, *args, **kwargs))


def settle(future: Future[Any], function: Callable[[], Any]) -> Future[Any]:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    return future


class Executor(Replay):
    """A replay that runs each fork as a task."""

    @cached_property
    def _schedule(self) -> Schedule | None:
        has_forks = any(node.op == FORK for node in self.graph.nodes)
        return Schedule(self.graph, self.interpreter.steps) if has_forks else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A future's callback may run on the pool, and must not wait there for the pool.
        if self._schedule is None or _IN_TASK.get():
            return super().__call__(*args, **kwargs)
        call, stop = self.convention.bind(args, kwargs), Event()
        try:
            return self._start(call, None, stop).result()
        finally:
            stop.set()

    def run_async(
        self, args: Sequence[object], kwargs: Mapping[str, object], launcher: Launcher | None = None
    ) -> Future[Any]:
        """Run until the first wait that would block. Only unfit arguments raise here."""
        for value, array in self.convention.match(args, kwargs).arrays.items():
            if dialect_of(array) is not dialect_named(value.type.library):
                check_array(self.graph, self.graph.nodes[value.node], array)
        bound = completed(self.convention.bind, args, kwargs)
        return bound if bound.exception() else self._start(bound.result(), launcher, Event())

    def _start(self, call: BoundCall, launcher: Launcher | None, stop: Event) -> Future[Any]:
        if (
            self._schedule is None
            # A trace sees only its own thread.
            or any(isinstance(array, Wrapper) for array in call.arrays.values())
            or any(dialect.is_intercepted() for dialect in imported_dialects())
        ):
            return completed(self.run, call)
        launcher = launcher or _DEFAULT_POOL.submit
        return _Scheduler(self, self._schedule, call, launcher, stop).start()


class _Scheduler:
    """One call. A task that must wait returns from its thread, and is launched again later."""

    def __init__(
        self, replay: Replay, schedule: Schedule, call: BoundCall, launcher: Launcher, stop: Event
    ) -> None:
        self._schedule = schedule
        self._call = call
        self._launcher = launcher
        self._stop = stop
        self._execution = replay.interpreter.start(call.arrays)
        self._restore = replay.backup(call.arrays)
        self._context = contextvars.copy_context()  # it holds `np.errstate`
        self._settings = [dialect.thread_settings() for dialect in imported_dialects()]
        self._users = schedule.users.copy()
        awaited = [step for task in schedule.tasks for step in task.steps if step.awaited]
        # Each gives the error that ended it, or None.
        self._ends: dict[object, Future[BaseException | None]] = {
            item: Future() for item in [*awaited, *schedule.tasks]
        }
        self._lock = Lock()
        self._running = 1
        self._errors: list[tuple[int, BaseException]] = []
        self._result: Future[Any] = Future()

    def start(self) -> Future[Any]:
        self._result.set_running_or_notify_cancel()
        self._resume(self._schedule.tasks[0], 0)
        for _, error in self._errors:
            if isinstance(error, KeyboardInterrupt):
                raise error
        return self._result

    def _launch(self, task: Task, position: int, *_: object) -> None:
        try:
            self._launcher(partial(self._resume, task, position))
        except Exception as error:  # such as a pool that has been shut down
            self._end(task, position, error)

    def _resume(self, task: Task, position: int) -> None:
        self._context.copy().run(self._advance, task, position)

    def _advance(self, task: Task, position: int) -> None:
        _IN_TASK.set(True)
        pending, error = None, None
        try:
            while position < len(task.steps):
                scheduled = task.steps[position]
                if (pending := self._first_unfinished(scheduled)) is not None:
                    break
                if scheduled.starts:
                    with self._lock:
                        self._running += 1
                    position += 1
                    self._launch(scheduled.starts, 0)
                    continue
                self._evaluate(scheduled)
                position += 1
                if scheduled.awaited:
                    self._ends[scheduled].set_result(None)
        except BaseException as raised:
            error = raised
            if not isinstance(raised, Exception):
                self._stop.set()
        if pending is None:
            self._end(task, position, error)
        else:
            pending.add_done_callback(partial(self._launch, task, position))

    def _first_unfinished(self, scheduled: ScheduledStep) -> Future[Any] | None:
        if self._stop.is_set():
            raise CancelledError
        for need in scheduled.needs:
            end = self._ends[need]
            if not end.done():
                return end
            if (error := end.result()) is not None:
                raise error
        return None

    def _evaluate(self, scheduled: ScheduledStep) -> None:
        if scheduled.step.node.op != WAIT:
            with ExitStack() as stack:
                for settings in self._settings:
                    stack.enter_context(settings())
                self._execution.run_step(scheduled.step)
        with self._lock:
            for value in scheduled.releases:
                self._users[value] -= 1
                if not self._users[value]:
                    del self._execution.arrays[value]

    def _end(self, task: Task, position: int, error: BaseException | None) -> None:
        if error is not None:
            left = task.steps[position:]
            self._errors.append((left[0].step.node.id if left else sys.maxsize, error))
            while left:  # nothing may go on waiting for what will never run
                scheduled = left.pop()
                if scheduled.awaited:
                    self._ends[scheduled].set_result(error)
                if scheduled.starts:
                    left += scheduled.starts.steps
                    self._ends[scheduled.starts].set_result(error)
        self._ends[task].set_result(error)
        with self._lock:
            self._running -= 1
            if self._running:
                return
        # The earliest error is the one that a run in the recorded order would have met.
        first = min(self._errors, key=lambda entry: entry[0], default=(0, None))[1]
        try:
            if isinstance(first, ReplayError):
                self._restore()
            if first is not None:
                raise first
            result = self._call.finish()
        except BaseException as raised:
            self._result.set_exception(raised)
        else:
            self._result.set_result(result)
