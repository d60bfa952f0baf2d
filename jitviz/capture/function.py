"""`jv.trace`: recording one call of a function or module."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from inspect import Parameter, Signature
from types import CodeType, FunctionType, MethodType
from typing import Any

from jitviz.capture.gradients import Differentiation
from jitviz.capture.libraries import can_be_followed, package_of
from jitviz.capture.sample import Args, as_call
from jitviz.capture.session import Session, globs_of
from jitviz.capture.state import VariableFlags
from jitviz.capture.trace import Trace
from jitviz.dialects import arrays_in
from jitviz.errors import UsageError
from jitviz.ir import Graph
from jitviz.ir.tree import Branch
from jitviz.runtime.objects import is_module

_ANY_CALL = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


def trace(
    fn: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    stats: bool = False,
    backward: bool = False,
    keep: str | Iterable[str] = (),
) -> Trace:
    """Call `fn` once on the sample `args`, and return what it ran.

    If `fn` raises, its exception propagates, and `jv.last_trace()` has the graph so far.
    `stats` records each node's range, NaNs and infinities. `backward` records the gradient of
    the result as well. `keep` holds scope globs whose values are kept.
    """
    if not callable(fn):
        raise UsageError(f"jv.trace needs a function or module, not a {type(fn).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a dict of keyword arguments, not a {type(kwargs).__name__}")
    sample = as_call(args)
    call = Args(*sample.args, **sample.kwargs, **(kwargs or {}))
    target = _Target(fn)
    traced = Trace(Graph(target.name), stats=stats)
    session = Session(traced, sys._getframe(), globs_of(keep))
    differentiation = Differentiation(session) if backward else None
    results: list[Any] = []  # where `_hand_back` can take it from, so that no stand-in is left
    try:
        try:
            session.start(partial(_hand_back, session, results, differentiation))
            with differentiation or nullcontext():
                _run(session, target, call, results)
                if differentiation:
                    differentiation.record(results[0])
            session.conclude(strays_escape=True)
            session.stop(None)
        except BaseException as error:
            session.stop(error)
            raise
    finally:
        session.stop(None)
    return traced


class _Target:
    """What is behind a callable: the code that is the root scope, and the object that owns it."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        inner = fn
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

    @property
    def codes(self) -> list[CodeType]:
        return [function.__code__ for function in self.functions]

    def signature(self, call: Args) -> Signature:
        """A signature that fits the call, even where the declared one does not."""
        try:
            signature = inspect.signature(self.fn.forward if is_module(self.fn) else self.fn)
            signature.bind(*call.args, **call.kwargs)
        except (TypeError, ValueError):
            return _ANY_CALL
        return signature


def _run(session: Session, target: _Target, call: Args, results: list[Any]) -> None:
    """Make the call, and append its result to `results`."""
    graph, recorder = session.graph, session.recorder
    graph.signature = target.signature(call)
    args, kwargs = _enter_arguments(session, call)
    session.note_aliasing()
    recorder.locator.enter_function(target.codes, target.owner)
    if target.owner is not None:
        session.survey.scan(target.owner, "", own=True)
    for function in target.functions:
        session.survey.scan(function, "")
        if can_be_followed(function.__code__, function.__globals__):
            recorder.followed.add(package_of(function.__globals__))
    session.intercept_names()
    result = target.fn(*args, **kwargs)
    results.append(result)
    if not recorder.recording:
        return
    recorder.loans.settle(list(recorder.loans.open))
    # The updates come first, as in a replay, since the result may share objects with them.
    graph.updates = session.flattener.updates()
    graph.result = session.flattener.returned(result)
    returned = list(result.values()) if isinstance(result, dict) else result
    session.trace.state.var_flags[0][1].extend(map(VariableFlags.of, arrays_in(returned)))


def _enter_arguments(session: Session, call: Args) -> tuple[list[Any], dict[str, Any]]:
    """Flatten the arguments under their parameters' names, and pass each as it was given."""
    graph = session.graph
    places = graph.signature.bind(*range(len(call.args)), **{key: key for key in call.kwargs})
    given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs

    def enter(key: Any, path: str) -> Any:
        tree, given[key] = session.flattener.argument(given[key], path, session.take)
        return tree

    for name, place in places.arguments.items():
        if isinstance(place, int | str):
            graph.arguments[name] = enter(place, name)
            continue
        branch: Branch = session.flattener.new_branch(type(place)())
        for index, key in enumerate(place):
            keyword = isinstance(key, str)
            branch.children[key if keyword else index] = enter(
                key, key if keyword else f"{name}[{index}]"
            )
        graph.arguments[name] = branch
    return [given[index] for index in range(len(call.args))], {
        key: given[key] for key in call.kwargs
    }


def _hand_back(
    session: Session, results: list[Any], differentiation: Differentiation | None
) -> None:
    session.flattener.restore(differentiation.original_of if differentiation else None)
    if results:
        result = session.numpy.unwrap(results[0])
        session.trace.result = differentiation.hand_back(result) if differentiation else result
        results.clear()
