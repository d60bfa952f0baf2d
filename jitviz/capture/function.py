"""`jv.trace`: recording one call of a function or module."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from jitviz.capture.gradients import Differentiation
from jitviz.capture.interface import Inputs
from jitviz.capture.libraries import can_be_followed, package_of
from jitviz.capture.sample import Args, as_call
from jitviz.capture.session import Session, globs_of
from jitviz.dialects import arrays_in, dialect_of
from jitviz.errors import UsageError
from jitviz.ir.devices import Clock
from jitviz.ir.log import LoggedGraph
from jitviz.ir.tree import Tree
from jitviz.runtime.state.objects import is_module
from jitviz.traces.data import RunData
from jitviz.traces.progress import VariableFlags
from jitviz.traces.trace import Trace

_ANY_CALL = inspect.signature(lambda *args, **kwargs: None)


def trace(
    fn: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    stats: bool = False,
    backward: bool = False,
    keep: str | Iterable[str] = (),
    device_time: bool = False,
) -> Trace:
    """Call `fn` once on the sample `args`, and return what it ran.

    If `fn` raises, its exception propagates, and `jv.last_trace()` has the graph so far.
    `stats` records each node's range, NaNs and infinities. `backward` records the gradient of
    the result as well. `keep` holds scope globs whose values are kept. `device_time` times
    each op on its GPU, where the default is the time to launch it.

    >>> t = jv.trace(np.add, (np.ones(2), np.ones(2)))
    >>> t.result, t(np.zeros(2), np.ones(2))
    (array([2., 2.]), array([1., 1.]))
    """
    call = call_of("jv.trace", fn, args, kwargs)
    return trace_call(fn, call, stats, backward, keep, device_time=device_time)


def call_of(caller: str, fn: object, args: object, kwargs: Mapping[str, Any] | None) -> Args:
    if not callable(fn):
        raise UsageError(f"{caller} needs a function or module, not a {type(fn).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a dict of keyword arguments, not a {type(kwargs).__name__}")
    sample = as_call(args)
    return Args(*sample.args, **sample.kwargs, **(kwargs or {}))


def trace_call(
    fn: Callable[..., Any],
    call: Args,
    stats: bool = False,
    backward: bool = False,
    keep: str | Iterable[str] = (),
    prepare: Callable[[Session], None] | None = None,
    *,
    device_time: bool = False,
) -> Trace:
    """`prepare` is shown the session before it starts."""
    target = Target(fn)
    traced = Trace(RunData(LoggedGraph(target.name), stats={} if stats else None))
    traced.graph.clock = Clock.DEVICE if device_time else Clock.LAUNCH
    session = Session(traced, sys._getframe(), globs_of(keep), Inputs())
    differentiation = Differentiation(session) if backward else None
    if prepare:
        prepare(session)
    results: list[object] = []  # where `hand_back` can take it from, so that no stand-in is left

    def hand_back() -> None:
        session.flattener.restore(differentiation.original_of if differentiation else None)
        if results:
            result = session.recorder.stand_ins.unwrap(results[0])
            traced.result = differentiation.hand_back(result) if differentiation else result
            session.reachable.append(result)
            results.clear()

    try:
        try:
            session.start(hand_back)
            with differentiation or nullcontext():
                record_call(session, target, call, results)
                if differentiation:
                    differentiation.record(results[0])
            session.conclude(strays_escape=True)
            session.stop(None)
        except BaseException as error:
            session.stop(error)
            raise
    finally:
        session.stop(None)
    session.data.called = fn, len(call.args)
    return traced


class Target:
    """What is behind a callable: the code that is the root scope, and the object that owns it."""

    def __init__(self, fn: Any) -> None:
        self.fn = inner = fn
        while isinstance(inner, partial):
            inner = inner.func
        self.name = getattr(inner, "__name__", type(inner).__name__)
        self.owner = None
        if isinstance(inner, MethodType):
            self.owner, inner = inner.__self__, inner.__func__
        elif not inspect.isroutine(inner) and not isinstance(inner, type):
            self.owner, inner = inner, inner.forward if is_module(inner) else type(inner).__call__
        self.functions: list[FunctionType] = []
        while inner is not None and len(self.functions) < 20:
            inner = getattr(inner, "__func__", inner)
            if type(inner) is FunctionType:
                self.functions.append(inner)
            inner = getattr(inner, "__wrapped__", None)

    def signature(self, call: Args) -> inspect.Signature:
        """A signature that fits the call, even where the declared one does not."""
        try:
            signature = inspect.signature(self.fn.forward if is_module(self.fn) else self.fn)
            signature.bind(*call.args, **call.kwargs)
        except (TypeError, ValueError):
            return _ANY_CALL
        return signature


def record_call(session: Session, target: Target, call: Args, results: list[object]) -> None:
    """Make the call, and append its result to `results`."""
    graph, recorder = session.graph, session.recorder
    graph.signature = target.signature(call)
    session.reachable += [target.fn, *call.args, *call.kwargs.values()]
    args, kwargs = _enter_arguments(session, call)
    session.note_aliasing()
    recorder.locator.enter_function([item.__code__ for item in target.functions], target.owner)
    for capture in session.captures.values():
        for name, held in capture.see_callable(target.fn):
            (session.scanner.name if dialect_of(held) else session.scanner.scan)(held, name)
    if target.owner is not None:
        session.scanner.scan(target.owner, "", own=True)
    for function in target.functions:
        session.scanner.scan(function, "")
        if can_be_followed(function.__code__, function.__globals__):
            recorder.stand_ins.followed.add(package_of(function.__globals__))
    session.intercept_names()
    result = target.fn(*args, **kwargs)
    results.append(result)
    if not recorder.recording:
        return
    session.note_updates()
    graph.result = session.flattener.returned(result)
    returned = list(result.values()) if isinstance(result, dict) else result
    session.trace.state.var_flags[0][1].extend(map(VariableFlags.of, arrays_in(returned)))


def _enter_arguments(session: Session, call: Args) -> tuple[list[object], dict[str, object]]:
    """Flatten the arguments under their parameters' names, and pass each as it was given."""
    graph = session.graph
    places = graph.signature.bind(*range(len(call.args)), **{key: key for key in call.kwargs})
    given: dict[int | str, object] = dict([*enumerate(call.args), *call.kwargs.items()])

    def enter(key: int | str, path: str) -> Tree:
        tree, given[key] = session.flattener.argument(given[key], path, session.take)
        return tree

    for name, place in places.arguments.items():
        if isinstance(place, int | str):
            graph.arguments[name] = enter(place, name)
            continue
        branch = session.flattener.new_branch(type(place)())
        for index, key in enumerate(place):
            child, path = (key, key) if isinstance(key, str) else (index, f"{name}[{index}]")
            branch.children[child] = enter(key, path)
        graph.arguments[name] = branch
    args = [given[index] for index in range(len(call.args))]
    return args, {key: given[key] for key in call.kwargs}
