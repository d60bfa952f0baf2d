"""`jv.fork` and `jv.wait`: marking the parts of a program that may run in parallel."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from jitviz.capture.numpy.traced import Traced, recorder_of
from jitviz.capture.recorder import THREAD, Recorder
from jitviz.dialects import Wrapper, dialect_of
from jitviz.errors import UsageError
from jitviz.ir import Graph, ScopeKind, Value, map_leaves
from jitviz.runtime.executor import settle
from jitviz.runtime.objects import replace_leaves
from jitviz.runtime.tasks import FORK, WAIT

_COUNTERS: WeakKeyDictionary[Graph, "count[int]"] = WeakKeyDictionary()
# The number that each graph knows a future's fork by.
_TASKS: WeakKeyDictionary[Future[Any], WeakKeyDictionary[Graph, int]] = WeakKeyDictionary()


class _Finished(Future[Any]):
    """Its result may hold stand-ins, which have to be plain arrays once their trace has ended."""

    def result(self, timeout: float | None = None) -> Any:
        return replace_leaves(super().result(timeout), _outlived, {})


def _outlived(item: Any) -> Any:
    while isinstance(item, Traced) and recorder_of(item) is None:
        item = item._data
    return item


def finished(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `fn` now, and give its result or its error as a future."""
    return settle(_Finished() if recording() else Future(), partial(fn, *args, **kwargs))


def fork(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `fn` as a task, and return its future. An error in it surfaces at `jv.wait`.

    Python code, traced or not, runs it at once. The traced `Method` runs it in parallel.
    """
    if not callable(fn):
        raise UsageError(f"jv.fork takes a function and its arguments, not a {type(fn).__name__}")
    numbers: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()
    with ExitStack() as opened:
        for recorder in recording():
            graph, named = recorder.graph, recorder.state._named
            parent, stack = recorder.locator.locate()
            # It adds nothing to the path, so that a glob names a layer whether forked or not.
            scope = graph.add_scope(parent, "fork", ScopeKind.NAMED, "", stack, parent.path)
            named.append(scope)
            opened.callback(named.remove, scope)
            numbers[graph] = next(_COUNTERS.setdefault(graph, count()))
            _mark(recorder, FORK, numbers[graph], (args, kwargs))
        future = finished(fn, *args, **kwargs)
    if numbers:
        _TASKS[future] = numbers
    return future


def wait(future: Future[Any]) -> Any:
    """The result of `jv.fork`, or of any other future."""
    if not isinstance(future, Future):
        raise UsageError(f"jv.wait takes what jv.fork returned, not a {type(future).__name__}")
    for recorder in recording():
        if future in _TASKS and recorder.graph in _TASKS[future]:
            result = None if future.exception() else future.result()
            _mark(recorder, WAIT, _TASKS[future][recorder.graph], result)
    return future.result()


def recording() -> list[Recorder]:
    return [recorder for recorder in THREAD.recorders if recorder.recording]


def _mark(recorder: Recorder, op: str, number: int, passed: Any) -> None:
    leaves: list[Any] = []
    map_leaves(passed, leaves.append)
    values = tuple(value for leaf in leaves if (value := known_value(recorder, leaf)))
    recorder.record(op, values, {"task": number}, values, ())


def known_value(recorder: Recorder, item: Any) -> Value | None:
    """The value that `item` has in this trace, if it has one."""
    while isinstance(item, Wrapper):
        if recorder.numpy.owns(item):
            return item._value  # type: ignore[attr-defined]
        item = item._data
    return recorder.torch.tensors.known(item) if recorder.torch and dialect_of(item) else None
