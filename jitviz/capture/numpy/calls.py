"""Running a NumPy call that involves traced arrays, and recording it.

Nested traces wrap each other's arrays. The innermost takes one layer off and makes the call,
which the next one out then records in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter_ns
from types import FrameType
from typing import Any

import numpy as np
from numpy import ndarray  # by name, since a running trace slows `np.ndarray` down

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.call_hook import HOOK, unheard
from jitviz.capture.numpy.arguments import (
    LITERALS,
    Call,
    Foreign,
    innermost_recorder,
    is_basic_index,
    is_view,
)
from jitviz.capture.numpy.escapes import call_untraced, note_unseen_callback
from jitviz.capture.numpy.traced import Traced, wrap
from jitviz.capture.recorder import Output, Recorder
from jitviz.dialects import Wrapper, arrays_in, plain
from jitviz.dialects.numpy import DIALECT, array_type, is_array
from jitviz.dialects.numpy.effects import is_dynamic
from jitviz.ir import NO_KWARGS, Form, Kind, Value, map_leaves
from jitviz.runtime.objects import PRIMITIVES, new_tuple

_CONTIGUOUS = ("numpy.ascontiguousarray", "numpy.asfortranarray")
_NUMBERS = (np.number, np.bool_)
# A small draw is kept, since that takes less room than the generator's state.
_KEPT_DRAW_BYTES = 2500


@unheard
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
    if HOOK.in_library and not op.startswith("numpy.random."):
        if frame is not None and is_users_frame(frame):
            note_unseen_callback(frame.f_code.co_qualname, HOOK.in_library)
        return call_untraced(HOOK.in_library, function, args, kwargs)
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
    if state is not None:
        recorder.streams["numpy"].settle()
    start = perf_counter_ns()
    try:
        result = function(*passed, **passed_kwargs)
    except BaseException as error:
        recorder.failure(op, recorded, recorded_kwargs, operands, error)
        raise
    time_ns = perf_counter_ns() - start
    if state is not None:
        recorder.streams["numpy"].mark()
    if result is NotImplemented:
        return result
    arrays = _outputs_of(op, result)
    if arrays is None:
        return _unrecordable(op, result, call, recorded, recorded_kwargs)
    for value in writes:
        target = call.arrays[operands.index(value)]
        if call.position_of(target, arrays) is None:
            arrays.append(target)
    dynamic = is_dynamic(op, recorded, operands)
    holders = [call.holder_of(array) for array in arrays]
    outputs: list[Output] = []
    for array, holder in zip(arrays, holders, strict=True):
        observed = DIALECT.type_of(array)
        if dynamic and observed.shape:
            observed = observed._replace(dynamic=True)
        outputs.append((array, observed, None if holder is None else operands[holder].buffer))
    node = recorder.record(op, recorded, recorded_kwargs, operands, outputs, time_ns, frame, writes)
    if state is not None:
        _remember_draw(recorder, node.id, node.outputs, arrays, state)
    if dynamic and not any(value.type.dynamic for value in operands):
        for value in node.outputs:
            if value.type.dynamic:
                recorder.guard("python.ndim", (value,), len(value.type.shape or ()))
    # Given other strides these would copy, so their result must not pass for their operand.
    may_copy = not writes and (op in _CONTIGUOUS or "order" in kwargs)
    made = zip(arrays, node.outputs, holders, strict=True)
    return _substitute(result, iter([_stand_in(call, *output, may_copy) for output in made]))


def _stand_in(call: Call, array: Any, value: Value, holder: int | None, may_copy: bool) -> Any:
    """What to return for `array`, which shares the memory of the operand at `holder`."""
    recorder = call.recorder
    if holder is not None:
        source, operand = call.sources[holder], call.arrays[holder]
        if source is operand:  # a view of a plain array
            recorder.numpy.forget(plain(source))
            recorder.loans.lend(value, plain(array), plain(source))
        elif array is operand and not may_copy:
            source._value = value
            return source
    return wrap(recorder, array, value)


@unheard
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
    if HOOK.in_library:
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
        elif type(item) in LITERALS or is_basic_index(item):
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
        if result is source or (result.base is not None and is_view(result, source)):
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
    if base is not None and result is passed[0]:
        args[0]._value = node.outputs[0]
        return args[0]
    return wrap(recorder, result, node.outputs[0])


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


def _substitute(result: Any, stand_ins: Iterator[Any]) -> Any:
    if isinstance(result, tuple | list):
        items = [_substitute(item, stand_ins) for item in result]
        return items if type(result) is list else new_tuple(type(result), dict(enumerate(items)))
    return None if result is None else next(stand_ins)
