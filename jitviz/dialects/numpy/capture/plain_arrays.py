"""Plain arrays that reach the user's code. A cell makes them inputs; any other trace says so."""

import builtins
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

from numpy import ndarray

from jitviz import speedups
from jitviz.capture.bytecode import (
    PASS_THROUGH,
    flow_of,
    is_users_code,
    may_compute,
    resolve,
    variables_in,
)
from jitviz.capture.call_hook import HOOK
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.capture.recorder import THREAD, Recorder
from jitviz.dialects.numpy.capture.state import STATES, running_states
from jitviz.dialects.numpy.capture.traced import is_plain_numbers
from jitviz.ir import CONSTANT, Array, Kind
from jitviz.ir.tree import tree_values

_MOST_NAMED = 4


def note_unseen_ops(recorder: Recorder) -> None:
    graph = recorder.graph
    unseen = [
        path.removeprefix("['").replace("']", "", 1) if recorder.inputs.take else f"result{path}"
        for path, value in tree_values(graph.result)
        if graph.peek(value.node).op == CONSTANT and is_plain_numbers(graph.arrays.get(value.node))
    ]
    if unseen:
        more = len(unseen) - _MOST_NAMED
        names = ", ".join(unseen[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
        finding = f"{names} came from code that the trace did not see"
    elif Kind.OP not in graph.column("kind"):
        finding = "No array op was seen"
    elif source := STATES[recorder].plain_array_source:
        finding = f"{source} returned a plain array"
    else:
        return
    recorder.notice(
        f"{finding}. NumPy ops on nothing but plain arrays are not recorded. "
        f"To follow such an array, {recorder.inputs.advice}."
    )


def _note_helper(cell: FrameType) -> None:
    """Remember it if the plain array that `cell` is offering came from a function of the user's.

    Until a trace has made a stand-in, nothing else sees such a function get its arrays.
    """
    states = [state for state in running_states() if not state.plain_array_source]
    steps = reversed(flow_of(cell.f_code).steps) if states else ()
    maker = next((step for step in steps if step.is_offered and step.offset < cell.f_lasti), None)
    if maker is None or not maker.is_call:
        return
    called = resolve(maker.operands[0], variables_in(cell))
    function = called.__func__ if type(called) is MethodType else called
    code = function.__code__ if type(function) is FunctionType else None
    if code and is_users_code(code) and may_compute(code):
        for state in states:
            state.plain_array_source = f"{function.__qualname__}()"


def _gated(function: Callable[..., Any]) -> Callable[..., Any]:
    """With the speedups, other values than arrays and tuples pass by, unheard by the call hook."""
    return speedups.native.Gate(function, (ndarray, tuple)) if speedups.ENABLED else function


@_gated
def _references_of(argument: object) -> int:
    """More through a gate, or while a frame hook such as Dynamo's has callers keep arguments."""
    return sys.getrefcount(argument)


@_gated
def _offer(item: Array, name: str, is_stored: bool) -> Array:
    """What a rewritten cell calls. `is_stored` says that one of its variables holds `item`."""
    kind = type(item)
    if (kind is not ndarray and kind is not tuple) or HOOK.in_library:
        return item
    if is_plain_numbers(item) or (kind is tuple and any(map(is_plain_numbers, item[:16]))):
        _note_helper(sys._getframe(1))
    if not is_plain_numbers(item):
        return item
    # The trace must hear of writes to memory that anything else refers to.
    unshared = object()
    is_shared = sys.getrefcount(item) > _references_of((unshared,)) + is_stored
    base = item.base
    if base is not None and not is_shared:
        is_owner = type(base) is ndarray and base.base is None
        is_shared = not is_owner or sys.getrefcount(base) > sys.getrefcount(unshared) + 1
    recorder = next(reversed(THREAD.recorders), None)
    if recorder is None or not recorder.recording or recorder.inputs.offer is None:
        return item
    return recorder.inputs.offer(item, name, is_shared)


@SharedPatch
def patch(undo: Cleanup) -> None:
    set_attribute(undo, builtins, PASS_THROUGH, _offer)
