"""A remote call as a node of the running trace."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter_ns
from typing import Any, cast

from jitviz.capture.fork import finished
from jitviz.capture.recorder import Recorder, recording
from jitviz.dialects import dialect_of, plain
from jitviz.dialects.base import Dialect, Operator
from jitviz.errors import UsageError
from jitviz.ir import Array, map_leaves, values_in
from jitviz.rpc.script_call import RemoteCall
from jitviz.runtime.state.objects import holds_data, replace_leaves

REMOTE_CALL = "rpc.call"


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps the ops that packing arrays runs out of the running trace."""
    with ExitStack() as paused:
        for recorder in recording():
            for capture in recorder.captures.values():
                paused.enter_context(capture.paused())
        yield


def record_call(
    cluster: str, call: RemoteCall, send: Callable[[RemoteCall], Future[Any]]
) -> Future[Any]:
    """Make the call and wait for it, since its node needs the types of its results."""
    target, args, kwargs, is_async, _ = call
    is_op = isinstance(target, Operator)
    name = target.name if isinstance(target, Operator) else target
    options = {"target": name, "builtin": is_op, "asynchronous": is_async, "cluster": cluster}
    given = (tuple(args), dict(kwargs))
    calls = []
    for recorder in recording():
        recorded, keywords = map_leaves(given, partial(_operand, recorder))
        recorder.prepare(list(values_in((recorded, keywords))))
        calls.append((recorder, recorded, options | {"keywords": keywords}))
    passed = map_leaves(given, plain)
    start = perf_counter_ns()
    with unrecorded():
        before = _digests(passed)
        future = send(call._replace(args=passed[0], kwargs=passed[1]))
        try:
            error = future.exception()
        finally:
            future.cancel()  # after an interrupt
        changed = _digests(passed) != before
    time_ns = perf_counter_ns() - start
    if error is not None:
        for recorder, recorded, details in calls:
            recorder.failure(REMOTE_CALL, recorded, details, error)
        return future
    result = future.result()
    arrays = stand_ins = result_arrays(result)
    # A deployed graph guards its own Python numbers and shapes, but an op's follow the data.
    expected = without_arrays(result) if is_op else None
    for recorder, recorded, details in calls:
        if changed:
            recorder.obstruct(f"the remote call of {name} wrote to one of its arguments")
        outputs = [(array, _dialect(array).type_of(array), None) for array in arrays]
        values = recorder.record(
            REMOTE_CALL, recorded, outputs, details, time_ns=time_ns, label=name, expected=expected
        )
        pairs = zip(stand_ins, values, strict=True)
        stand_ins = [recorder.captures[v.type.library].bind(array, v) for array, v in pairs]
    by_id = {id(array): stand_in for array, stand_in in zip(arrays, stand_ins, strict=True)}
    return finished(replace_leaves, result, lambda leaf: by_id.get(id(leaf), leaf), {})


def _operand(recorder: Recorder, leaf: object) -> object:
    if dialect_of(leaf) is None:
        if holds_data(type(leaf)) and type(leaf).__name__ != "Size":
            raise UsageError(
                "in a trace, a remote call takes arrays in plain tuples, lists and dicts, "
                f"not in a {type(leaf).__name__}"
            )
        return leaf
    return recorder.value_of(leaf)


def _dialect(array: Array) -> Dialect:
    return cast(Dialect, dialect_of(array))


def result_arrays(result: object) -> list[Array]:
    found: dict[int, Array] = {}
    replace_leaves(result, lambda x: found.setdefault(id(x), x) if dialect_of(x) else x, {})
    return list(found.values())


def _digests(arguments: object) -> list[str]:
    return [_dialect(array).digest(array) for array in result_arrays(arguments)]


def without_arrays(result: object) -> str:
    """The result as text, with a placeholder for each array."""
    return repr(map_leaves(result, lambda leaf: "array" if dialect_of(leaf) else leaf))
