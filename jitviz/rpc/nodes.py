"""A remote call as a node of the running trace, and its replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from time import perf_counter_ns
from typing import Any
from weakref import WeakValueDictionary

from jitviz.capture.fork import finished, known_value, recording
from jitviz.capture.numpy.traced import wrap
from jitviz.capture.recorder import Recorder
from jitviz.dialects import dialect_of, plain
from jitviz.errors import JitvizError, UsageError
from jitviz.ir import Node, Value, map_leaves, values_in
from jitviz.rpc.operators import Operator, operator_named
from jitviz.runtime.interpreter import RUNTIME_OPS, refusal
from jitviz.runtime.objects import holds_data, replace_leaves
from jitviz.runtime.trees import RETRACE

REMOTE_CALL = "rpc.call"

# By name. A node names its cluster and does not hold it, so that a trace can be saved.
CLUSTERS: WeakValueDictionary[str, Any] = WeakValueDictionary()

Send = Callable[[Sequence[Any], Mapping[str, Any]], Future[Any]]


def unrecorded() -> AbstractContextManager[Any]:
    """Keeps the ops that packing tensors runs out of the running trace."""
    if any(recorder.torch for recorder in recording()):
        return import_module("jitviz.dialects.torch.private").modes_disabled()
    return nullcontext()


def record_call(
    cluster: str,
    target: Operator | str,
    is_async: bool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    send: Send,
) -> Future[Any]:
    """Make the call and wait for it, since its node needs the types of its results."""
    is_op = isinstance(target, Operator)
    name = target.name if isinstance(target, Operator) else target
    options = {"target": name, "builtin": is_op, "asynchronous": is_async, "cluster": cluster}
    given = (tuple(args), dict(kwargs))
    calls = []
    for recorder in recording():
        recorded, keywords = map_leaves(given, lambda leaf, r=recorder: _operand(r, leaf))  # type: ignore[misc]
        operands = list(values_in((recorded, keywords)))
        recorder.prepare(operands)
        calls.append((recorder, recorded, options | {"keywords": keywords}, operands))
    passed = map_leaves(given, plain)
    start = perf_counter_ns()
    with unrecorded():
        before = _digests(passed)
        future = send(*passed)
        try:
            error = future.exception()
        finally:
            future.cancel()  # after an interrupt
        changed = _digests(passed) != before
    time_ns = perf_counter_ns() - start
    if error is not None:
        for recorder, recorded, details, operands in calls:
            recorder.failure(REMOTE_CALL, recorded, details, operands, error)
        return future
    result = future.result()
    arrays = stand_ins = _arrays_in(result)
    # A deployed graph guards its own Python numbers and shapes, but an op's follow the data.
    expected = _outline(result) if is_op else None
    for recorder, recorded, details, operands in calls:
        if changed:
            recorder.obstruct(f"the remote call of {name} wrote to one of its arguments")
        outputs = [(array, _dialect(array).type_of(array), None) for array in arrays]
        node = recorder.record(
            REMOTE_CALL, recorded, details, operands, outputs, time_ns,
            label=name, expected=expected,
        )  # fmt: skip
        stand_ins = [_bind(recorder, *pair) for pair in zip(stand_ins, node.outputs, strict=True)]
    by_id = {id(array): stand_in for array, stand_in in zip(arrays, stand_ins, strict=True)}
    return finished(replace_leaves, result, lambda leaf: by_id.get(id(leaf), leaf), {})


def _operand(recorder: Recorder, leaf: Any) -> Any:
    dialect = dialect_of(leaf)
    if dialect is None:
        if holds_data(type(leaf)) and type(leaf).__name__ != "Size":
            raise UsageError(
                "in a trace, a remote call takes arrays in plain tuples, lists and dicts, "
                f"not in a {type(leaf).__name__}"
            )
        return leaf
    if dialect.name == "torch" and hasattr(leaf, "shape"):
        return recorder.torch.tensors.value_of(leaf)
    return known_value(recorder, leaf) or recorder.constant(plain(leaf))


def _bind(recorder: Recorder, array: Any, value: Value) -> Any:
    if value.type.library == "numpy":
        return wrap(recorder, array, value)
    recorder.torch.tensors.bind(array, value)
    return array


def _dialect(array: Any) -> Any:
    return dialect_of(array)


def _arrays_in(result: Any) -> list[Any]:
    found: dict[int, Any] = {}
    replace_leaves(result, lambda x: found.setdefault(id(x), x) if dialect_of(x) else x, {})
    return list(found.values())


def _digests(arguments: Any) -> list[str]:
    return [_dialect(array).digest(array) for array in _arrays_in(arguments)]


def _outline(result: Any) -> str:
    """All of a result but its arrays."""
    return repr(map_leaves(result, lambda leaf: "array" if dialect_of(leaf) else leaf))


def _replayer(node: Node) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> list[Any]:
        name, cluster = options["target"], CLUSTERS.get(options["cluster"])
        if cluster is None or cluster._dispatcher.closed:
            reason = f"the cluster that ran {name} is closed"
            raise refusal(node, reason, "Trace again on an open one.")
        target = operator_named(name) if options["builtin"] else name
        future = cluster._call(target, args, options["keywords"], options["asynchronous"])
        try:
            result = future.result()
        except JitvizError as error:
            error.add_note(f"It was called from\n{node.stack}")
            raise
        finally:
            future.cancel()
        if node.expected is not None and (found := _outline(result)) != node.expected:
            raise refusal(
                node, f"{name} gave {node.expected} when traced, and {found} now", RETRACE
            )
        return _arrays_in(result)

    return call


RUNTIME_OPS[REMOTE_CALL] = _replayer
