"""Running a NumPy call that involves traced arrays, and recording it.

Nested traces wrap each other's arrays. The innermost takes one layer off and makes the call,
which the next one out then records in its turn.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter_ns
from types import FrameType
from typing import Any

import numpy as np
from numpy import ndarray  # by name, since a running trace slows `np.ndarray` down

from jitviz.capture.numpy.escapes import call_untraced
from jitviz.capture.numpy.traced import Traced, recorder_of
from jitviz.capture.recorder import THREAD, Output, Recorder
from jitviz.dialects import Wrapper, arrays_in, plain
from jitviz.dialects.numpy import DIALECT, array_type, is_array
from jitviz.dialects.numpy.effects import DYNAMIC, SIZED_BY_ARGUMENT
from jitviz.errors import UsageError
from jitviz.ir import NO_KWARGS, Form, Kind, Value, map_leaves
from jitviz.runtime.objects import PRIMITIVES, new_tuple

_LITERALS = PRIMITIVES | {range, type(vars(np)["_NoValue"])}
_NUMBERS = (np.number, np.bool_)
_SHAPED_BY_ANY_OPERAND = ("numpy.random.", "numpy.zeros", "numpy.ones", "numpy.arange")
# A small draw is kept, since that takes less room than the generator's state.
_KEPT_DRAW_BYTES = 2500

# Filled by the module that defines them: the class that stands in for each form of array.
STAND_INS: dict[Form, type[Traced]] = {}
_CLASSES: dict[type, type[Traced]] = {}  # by the class of the real object


class Foreign(Exception):
    """An argument is of a kind that a graph cannot hold."""


def wrap(recorder: Recorder, data: Any, value: Value) -> Any:
    traced = object.__new__(_CLASSES.get(type(data)) or _class_for(data, value.type.form))
    traced._data = data
    traced._value = value
    traced._recorder = recorder.weak
    recorder.numpy.alive[id(traced)] = weakref.ref(traced)
    return traced


def _class_for(data: Any, form: Form) -> type[Traced]:
    """One class for each real one, so that `type(x)(0)` makes what it would have made."""
    real, base = type(plain(data)), STAND_INS[form]
    members = {"__slots__": (), "__new__": lambda _, *args, **kwargs: real(*args, **kwargs)}
    return _CLASSES.setdefault(type(data), type(base.__name__, (base,), members))


def innermost_recorder(arguments: Any) -> Recorder | None:
    """The trace that should record a call with these arguments."""
    found: set[Recorder] = set()
    pending = [arguments]
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind is tuple or kind is list:
            pending += item
        elif issubclass(kind, Traced):
            pending.append(item._data)
            if recorder := recorder_of(item):
                found.add(recorder)
        elif kind is slice:
            pending += (item.start, item.stop, item.step)
        elif kind is dict:
            pending += item.values()
    if len(found) <= 1:
        return found.pop() if found else None
    if not found <= set(THREAD.recorders):
        raise UsageError(
            "this op mixes arrays from traces that are running in different threads. "
            "Let one trace end first, or pass it a plain array."
        )
    return max(found, key=lambda recorder: recorder.depth)


class Call:
    """One call's arguments, as the library and as the graph should see them."""

    __slots__ = ("arrays", "operands", "recorder", "sources")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.operands: list[Value] = []
        self.sources: list[Any] = []  # each operand as it was passed
        self.arrays: list[Any] = []  # and as it is passed on

    def split(self, item: Any) -> tuple[Any, Any]:
        """The argument to pass on, and the one to record."""
        kind = type(item)
        if kind in _LITERALS:
            return item, item
        if kind is tuple or kind is list:
            if _LITERALS.issuperset(map(type, item)):
                return item, kind(item)
            passed, recorded = zip(*map(self.split, item), strict=True)
            return kind(passed), kind(recorded)
        if kind is slice:
            passed, recorded = self.split((item.start, item.stop, item.step))
            return slice(*passed), slice(*recorded)
        if kind is dict:
            passed, recorded = self.split(tuple(item.values()))
            return dict(zip(item, passed, strict=True)), dict(zip(item, recorded, strict=True))
        if issubclass(kind, Traced):
            return self._split_traced(item)
        if kind is ndarray and is_array(item):
            return item, self._operand(item, item, self.recorder.numpy.constant(item))
        if isinstance(item, np.dtype | np.generic | type) and kind is not np.void:
            return item, item
        if issubclass(kind, tuple):
            return self.split(tuple(item))
        raise Foreign

    def _split_traced(self, item: Traced) -> tuple[Any, Any]:
        owner = recorder_of(item)
        if owner is self.recorder:
            return item._data, self._operand(item, item._data, item._value)
        if owner is None:
            return self.split(item._data)
        if owner.depth >= self.recorder.depth:
            raise Foreign
        return item, self._operand(item, item, self.recorder.numpy.constant(plain(item)))

    def _operand(self, source: Any, array: Any, value: Value) -> Value:
        self.operands.append(value)
        self.sources.append(source)
        self.arrays.append(array)
        return value

    def position_of(self, array: Any, among: list[Any]) -> int | None:
        return next((index for index, item in enumerate(among) if item is array), None)

    def base_of(self, array: Any) -> int | None:
        """The position of the operand whose memory `array` shares."""
        array = plain(array)
        if getattr(array, "base", None) is None:
            return None
        views = (_is_view(array, plain(operand)) for operand in self.arrays)
        return next((index for index, is_view in enumerate(views) if is_view), None)


def apply(
    op: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] = NO_KWARGS,
    frame: FrameType | None = None,
    written: Sequence[Any] = (),
    recorder: Recorder | None = None,
) -> Any:
    """Call `function` on the real arrays, record that as `op`, and wrap what it returns.

    `written` lists the arguments that it changes in place.
    """
    recorder = recorder or innermost_recorder((args, tuple(kwargs.values())))
    if recorder is None:
        return call_untraced(op, function, args, kwargs)
    call = Call(recorder)
    try:
        passed, recorded = call.split(args)
        passed_kwargs, recorded_kwargs = call.split(dict(kwargs)) if kwargs else (kwargs, NO_KWARGS)
        targets = [call.position_of(item, call.sources) for item in written]
    except Foreign:
        return call_untraced(op, function, args, kwargs)
    # Code that we cannot see holds a plain array, and will read what is written there.
    if any(at is None or call.arrays[at] is call.sources[at] for at in targets):
        return call_untraced(op, function, args, kwargs)
    operands = call.operands
    writes = tuple(dict.fromkeys(operands[at] for at in targets if at is not None))
    recorder.prepare(operands, writes)
    if recorder.observer:
        for value, array in zip(operands, call.arrays, strict=True):
            if recorder.is_stale(value):
                recorder.observer.see_read(len(recorder.graph), value, array)
    draws = op.startswith("numpy.random.")
    state = DIALECT.random_state("cpu") if draws and op.count(".") == 2 else None
    start = perf_counter_ns()
    try:
        result = function(*passed, **passed_kwargs)
    except BaseException as error:
        recorder.failure(op, recorded, recorded_kwargs, operands, error)
        raise
    time_ns = perf_counter_ns() - start
    if result is NotImplemented:
        return result
    arrays = _outputs_of(op, result)
    if arrays is None:
        return _unrecordable(op, result, call, recorded, recorded_kwargs)
    for value in writes:
        target = call.arrays[operands.index(value)]
        if call.position_of(target, arrays) is None:
            arrays.append(target)
    dynamic = _is_dynamic(op, recorded, operands)
    outputs: list[Output] = []
    origins = []
    for array in arrays:
        same = call.position_of(array, call.arrays)
        shared = call.base_of(array) if same is None else same
        origins.append((same, shared))
        observed = DIALECT.type_of(array)
        if dynamic and observed.shape:
            observed = observed._replace(dynamic=True)
        outputs.append((array, observed, None if shared is None else operands[shared].buffer))
    node = recorder.record(op, recorded, recorded_kwargs, operands, outputs, time_ns, frame, writes)
    if state is not None:
        _remember_draw(recorder, node.id, node.outputs, arrays, state)
    stand_ins = {}
    for array, value, (same, shared) in zip(arrays, node.outputs, origins, strict=True):
        source = None if shared is None else call.sources[shared]
        if same is not None and source is not array:
            source._value = value  # type: ignore[union-attr]
            stand_ins[id(array)] = source
            continue
        stand_ins[id(array)] = wrap(recorder, array, value)
        if shared is not None and source is call.arrays[shared] and value.type.form is Form.ARRAY:
            recorder.numpy.forget(plain(source))
            recorder.loans.lend(value, plain(array), plain(source))
    if dynamic and not any(value.type.dynamic for value in operands):
        for value in node.outputs:
            if value.type.dynamic:
                recorder.guard("python.ndim", (value,), len(value.type.shape or ()))
    return _substitute(result, stand_ins)


def apply_simple(
    op: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    recorder: Recorder | None,
    frame: FrameType,
    written: tuple[Any, ...] = (),
) -> Any:
    """`apply`, made quick for the usual call: flat arguments, and one result of a fixed shape.

    Only the first argument may be viewed or written.
    """
    if recorder is None or not recorder.recording or recorder.is_elaborate or recorder.loans.open:
        return apply(op, function, args, NO_KWARGS, frame, written)
    passed, recorded, operands = [], [], []
    for item in args:
        if isinstance(item, Traced):
            value = item._value
            if item._recorder is not recorder.weak or value.type.dynamic:
                return apply(op, function, args, NO_KWARGS, frame, written)
            passed.append(item._data)
            recorded.append(value)
            operands.append(value)
        elif type(item) in _LITERALS or is_basic_index(item):
            passed.append(item)
            recorded.append(item)
        else:
            return apply(op, function, args, NO_KWARGS, frame, written)
    writes = (operands[0],) if written else ()
    if writes:
        recorder.prepare(operands, writes)
    start = perf_counter_ns()
    try:
        result = function(*passed)
    except BaseException as error:
        recorder.failure(op, tuple(recorded), NO_KWARGS, operands, error)
        raise
    time_ns = perf_counter_ns() - start
    base = None
    if writes:
        result, observed, base = passed[0], writes[0].type, writes[0].buffer
    elif type(result) is ndarray and not result.dtype.hasobject:
        observed = array_type(result.dtype, result.shape)
        source = passed[0]
        if result is source or (result.base is not None and _is_view(result, source)):
            base = operands[0].buffer
    elif isinstance(result, _NUMBERS):
        observed = array_type(result.dtype, (), Form.SCALAR)
    else:
        call = Call(recorder)
        return _unrecordable(op, result, call, call.split(args)[1], NO_KWARGS)
    outputs = ((result, observed, base),)
    node = recorder.record(
        op, tuple(recorded), NO_KWARGS, operands, outputs, time_ns, frame, writes
    )
    if result is passed[0] and isinstance(args[0], Traced):
        args[0]._value = node.outputs[0]
        return args[0]
    return wrap(recorder, result, node.outputs[0])


def is_basic_index(item: Any) -> bool:
    """Whether this is made of nothing but literal numbers and slices, and cannot change."""
    for part in item if type(item) is tuple else (item,):
        if type(part) is slice:
            if not _LITERALS.issuperset((type(part.start), type(part.stop), type(part.step))):
                return False
        elif type(part) not in _LITERALS:
            return False
    return True


def _is_view(array: Any, source: Any) -> bool:
    if type(source) is not ndarray:
        return False
    return array.base is source or array.base is source.base or np.may_share_memory(array, source)


def _outputs_of(op: str, result: Any) -> list[Any] | None:
    """The arrays in a result, or None if it holds anything else that may depend on the data."""
    if result is None:
        return []
    if isinstance(result, Wrapper) or is_array(result):
        return [result]
    if type(result) in (int, float) and op.startswith(("numpy.random.", "numpy.operator.")):
        return [result]  # a drawn number stays traced, so that a replay draws it afresh
    if not isinstance(result, tuple | list):
        return None
    leaves: list[Any] = []
    map_leaves(list(result), leaves.append)
    arrays = arrays_in(result)
    return arrays if len(arrays) == len(leaves) else None


def _unrecordable(
    op: str, result: Any, call: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """A plain Python answer is a guard. Anything else has left the trace."""
    recorder = call.recorder
    if op.startswith("numpy.random."):
        recorder.obstruct(f"{op} drew something other than numbers")
    elif type(result) in PRIMITIVES:
        recorder.record(op, args, kwargs, call.operands, (), kind=Kind.GUARD, expected=result)
        return result
    for value, array in zip(call.operands, call.arrays, strict=True):
        recorder.escape(op, value, array)
        if isinstance(result, ndarray) and np.may_share_memory(result, plain(array)):
            recorder.loans.lend(value, plain(array), result)
        elif type(result) is np.void and result.base is not None:
            recorder.loans.lend(value, plain(array), plain(array))
    return result


def _is_dynamic(op: str, args: tuple[Any, ...], operands: list[Value]) -> bool:
    """Whether other data could give the results other lengths."""
    if op in DYNAMIC or any(value.type.dynamic for value in operands):
        return op != "numpy.setitem" or args[0].type.dynamic
    if op == "numpy.getitem":
        index = args[1] if type(args[1]) is tuple else (args[1],)
        return any(
            item.type.dtype == "bool"
            if type(item) is Value
            else type(item) is slice and Value in map(type, (item.start, item.stop, item.step))
            for item in index
        )
    if op == "numpy.where":
        return len(args) == 1
    if op in SIZED_BY_ARGUMENT or op == "numpy.ndarray.reshape":
        return len(operands) > 1
    sizes = (value.type.form is Form.SCALAR and "int" in value.type.dtype for value in operands)
    return op.startswith(_SHAPED_BY_ANY_OPERAND) and any(sizes)


def _remember_draw(
    recorder: Recorder, node_id: int, values: Sequence[Value], arrays: list[Any], state: Any
) -> None:
    small = all(
        value.base is None and value.type.size * value.type.itemsize <= _KEPT_DRAW_BYTES
        for value in values
    )
    if small:
        recorder.recall.kept.update(zip(values, map(DIALECT.copy, arrays), strict=True))
    else:
        recorder.recall.random_states[node_id] = ("numpy", "cpu", state)


def _substitute(result: Any, stand_ins: dict[int, Any]) -> Any:
    if isinstance(result, tuple | list):
        items = [_substitute(item, stand_ins) for item in result]
        return items if type(result) is list else new_tuple(type(result), dict(enumerate(items)))
    return stand_ins.get(id(result), result)
