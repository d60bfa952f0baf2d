"""`jv.fork` and `jv.wait`: tasks that a traced `Method` runs in parallel."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from jitviz.capture.recorder import Recorder, recording
from jitviz.capture.stand_ins import outlived
from jitviz.errors import UsageError
from jitviz.ir import Graph, ScopeKind, leaves_in
from jitviz.runtime.executor import settle
from jitviz.runtime.state.objects import replace_leaves
from jitviz.runtime.tasks import FORK, WAIT

_COUNTERS: WeakKeyDictionary[Graph, "count[int]"] = WeakKeyDictionary()


# The number that each graph knows a future's fork by.
_TASKS: WeakKeyDictionary[Future[Any], WeakKeyDictionary[Graph, int]] = WeakKeyDictionary()


class _Finished(Future[Any]):
    """Its result may hold stand-ins, which have to be plain arrays once their trace has ended."""

    def result(self, timeout: float | None = None) -> Any:
        return replace_leaves(super().result(timeout), outlived, {})


def finished(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `fn` now, and give its result or its error as a future."""
    return settle(_Finished() if recording() else Future(), partial(fn, *args, **kwargs))


def fork(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `fn` as a task, and return its future. An error in it surfaces at `jv.wait`.

    Python code, traced or not, runs it at once. The traced `Method` runs it in parallel.

    >>> t = jv.trace(lambda x: jv.wait(jv.fork(np.square, x)) + x, np.ones(2))
    >>> t(np.array([2.0, 3.0]))
    array([ 6., 12.])
    """
    if not callable(fn):
        raise UsageError(f"jv.fork takes a function and its arguments, not a {type(fn).__name__}")
    numbers: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()
    with ExitStack() as opened:
        for recorder in recording():
            graph, named = recorder.graph, recorder.state.named_scopes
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
    """The result of `jv.fork`, or of any other future.

    >>> jv.wait(jv.fork(np.square, np.array([2, 3])))
    array([4, 9])
    """
    if not isinstance(future, Future):
        raise UsageError(f"jv.wait takes what jv.fork returned, not a {type(future).__name__}")
    for recorder in recording():
        if future in _TASKS and recorder.graph in _TASKS[future]:
            result = None if future.exception() else future.result()
            _mark(recorder, WAIT, _TASKS[future][recorder.graph], result)
    return future.result()


def _mark(recorder: Recorder, op: str, number: int, passed: object) -> None:
    values = tuple(value for leaf in leaves_in(passed) if (value := recorder.known(leaf)))
    recorder.record(op, values, kwargs={"task": number})
