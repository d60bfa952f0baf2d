"""Running a graph with its forks in parallel, on a launcher whose threads it never blocks."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any

from jitviz.dialects import Wrapper, dialect_named, dialect_of
from jitviz.errors import ReplayError
from jitviz.runtime.inputs import bind_arguments, check_array
from jitviz.runtime.interpreter import Arrays, Interpreter
from jitviz.runtime.replay import Replay
from jitviz.runtime.tasks import FORK, WAIT, Move, Plan, Task

Launcher = Callable[[Callable[[], None]], object]

_IN_TASK = contextvars.ContextVar("in_task", default=False)


@cache
def _default_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="jitviz-fork")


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
    def _plan(self) -> Plan | None:
        has_forks = any(node.op == FORK for node in self.graph.nodes)
        return Plan(self.graph, self.interpreter) if has_forks else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A future's callback may run on the pool, and must not wait there for the pool.
        if self._plan is None or _IN_TASK.get():
            return super().__call__(*args, **kwargs)
        stop = threading.Event()
        try:
            return self._start(args, kwargs, _default_pool().submit, stop).result()
        finally:
            stop.set()

    def run_async(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], launcher: Launcher | None = None
    ) -> Future[Any]:
        """Run until the first wait that would block. Only unfit arguments raise here."""
        for value, array in bind_arguments(self.graph, args, kwargs).arrays.items():
            if dialect_of(array) is not dialect_named(value.type.library):
                check_array(self.graph, self.graph.nodes[value.node], array)
        if self._plan is None:
            return completed(super().__call__, *args, **kwargs)
        return self._start(args, kwargs, launcher or _default_pool().submit, threading.Event())

    def _start(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        launcher: Launcher,
        stop: threading.Event,
    ) -> Future[Any]:
        assert self._plan is not None
        prepared = completed(self.prepare, args, kwargs)
        if prepared.exception():
            return prepared
        arrays, binding, visit = prepared.result()
        if _is_being_traced(arrays):  # a trace sees only its own thread
            return completed(super().__call__, *args, **kwargs)
        restore = self.backup(arrays)

        def conclude(error: BaseException | None) -> Any:
            if error is None:
                return self.finish(arrays, binding, visit)
            if isinstance(error, ReplayError):
                restore()
            raise error

        return _Run(self._plan, self.interpreter, arrays, launcher, stop, conclude).start()


def _is_being_traced(arrays: Arrays) -> bool:
    if any(isinstance(array, Wrapper) for array in arrays.values()):
        return True
    return "torch" in sys.modules and bool(
        import_module("jitviz.dialects.torch.private").active_modes()
    )


def _callers_torch_mode() -> Callable[[], Any]:
    """Tensors made in inference mode can be written only in it, and it is set per thread."""
    torch = sys.modules.get("torch")
    return torch.inference_mode if torch and torch.is_inference_mode_enabled() else nullcontext


class _Run:
    """One call. A task that must wait returns from its thread, and is launched again later."""

    def __init__(
        self,
        plan: Plan,
        interpreter: Interpreter,
        arrays: Arrays,
        launcher: Launcher,
        stop: threading.Event,
        conclude: Callable[[BaseException | None], Any],
    ) -> None:
        self._plan = plan
        self._interpreter = interpreter
        self._arrays = arrays
        self._launcher = launcher
        self._stop = stop
        self._conclude = conclude
        self._context = contextvars.copy_context()  # it holds `np.errstate`
        self._torch_mode = _callers_torch_mode()
        self._users = plan.users.copy()
        awaited: list[Move | Task] = [
            move for task in plan.tasks for move in task.moves if move.awaited
        ]
        # Each gives the error that ended it, or None.
        self._ends: dict[Move | Task, Future[BaseException | None]] = {
            item: Future() for item in [*awaited, *plan.tasks]
        }
        self._lock = threading.Lock()
        self._running = 1
        self._errors: list[tuple[int, BaseException]] = []
        self._result: Future[Any] = Future()

    def start(self) -> Future[Any]:
        self._result.set_running_or_notify_cancel()
        self._resume(self._plan.tasks[0], 0)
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
        error = None
        try:
            while position < len(task.moves):
                move = task.moves[position]
                if (pending := self._first_unfinished(move)) is not None:
                    break
                if move.starts:
                    with self._lock:
                        self._running += 1
                    position += 1
                    self._launch(move.starts, 0)
                    continue
                self._evaluate(move)
                position += 1
                if move.awaited:
                    self._ends[move].set_result(None)
            else:
                pending = None
        except BaseException as raised:
            pending, error = None, raised
            if not isinstance(raised, Exception):
                self._stop.set()
        if pending is None:
            self._end(task, position, error)
        else:
            pending.add_done_callback(partial(self._launch, task, position))

    def _first_unfinished(self, move: Move) -> Future[Any] | None:
        if self._stop.is_set():
            raise CancelledError
        for need in move.needs:
            end = self._ends[need]
            if not end.done():
                return end
            if (error := end.result()) is not None:
                raise error
        return None

    def _evaluate(self, move: Move) -> None:
        if move.step.node.op != WAIT:
            with self._torch_mode(), self._interpreter.settings():
                move.step.evaluate(self._arrays)
        with self._lock:
            for value in move.releases:
                self._users[value] -= 1
                if not self._users[value]:
                    del self._arrays[value]

    def _end(self, task: Task, position: int, error: BaseException | None) -> None:
        if error is not None:
            left = task.moves[position:]
            self._errors.append((left[0].step.node.id if left else sys.maxsize, error))
            while left:  # nothing may go on waiting for what will never run
                move = left.pop()
                if move.awaited:
                    self._ends[move].set_result(error)
                if move.starts:
                    left += move.starts.moves
                    self._ends[move.starts].set_result(error)
        self._ends[task].set_result(error)
        with self._lock:
            self._running -= 1
            if self._running:
                return
        # The earliest error is the one that a run in the recorded order would have met.
        first = min(self._errors, key=lambda entry: entry[0], default=(0, None))[1]
        try:
            result = self._conclude(first)
        except BaseException as raised:
            self._result.set_exception(raised)
        else:
            self._result.set_result(result)
