"""What is patched while a trace runs: reads of an array's data, and JAX's idea of its top level."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.capture.stand_ins import StandIn
from jitviz.capture.text import is_showing
from jitviz.dialects import plain
from jitviz.dialects.jax import arrays, names, private
from jitviz.ir import Array
from jitviz.runtime.state.contents import WRAPPERS

Function = Callable[..., Any]
_GUARDS = {
    **{f"__{name}__": f"python.{name}" for name in ("bool", "int", "float", "complex", "index")},
    "item": f"jax.{names.ITEM}",
}
_GET_BUFFER = 1  # `Py_bf_getbuffer`


class Listener(Protocol):
    trace: Any

    def sees(self) -> bool: ...

    def guard(self, op: str, array: Array, result: object) -> None: ...

    def escape(self, op: str, array: Array) -> None: ...

    def convert(self, stand_in: StandIn, array: Array) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.is_reading = False


THREAD = _Thread()


def _listeners() -> list[Listener]:
    if THREAD.is_reading or arrays.THREAD.is_unseen:
        return []
    return [listener for listener in THREAD.listeners if listener.sees()]


def unheard(function: Function, *args: Any, **kwargs: Any) -> Any:
    before = THREAD.is_reading
    try:
        THREAD.is_reading = True
        return function(*args, **kwargs)
    finally:
        THREAD.is_reading = before


def _guarded(op: str, original: Function) -> Function:
    def read(array: Array, *args: Any) -> Any:
        if args:  # `item` with an index, which escapes
            return original(array, *args)
        result = unheard(original, array)
        for listener in _listeners():
            listener.guard(op, array, result)
        return result

    return read


def _escaping(op: str, original: Function) -> Function:
    def read(array: Array, *args: Any, **kwargs: Any) -> Any:
        result = unheard(original, array, *args, **kwargs)
        for listener in _listeners():
            listener.escape(op, array)
        return result

    return read


def _text(original: Function) -> Function:
    escaping = _escaping("python.str", original)

    def read(array: Array, *args: Any) -> Any:
        is_heard = _listeners() and not is_showing(sys._getframe(1))
        return escaping(array, *args) if is_heard else unheard(original, array, *args)

    return read


def _at_top_level(original: Function) -> Function:
    """JAX refuses this under any trace, taking that for a `jit`."""

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(listener.trace is find_top_trace(()) for listener in THREAD.listeners):
            return original(*args, **kwargs)
        with jax.core.eval_context():
            return original(*args, **kwargs)

    return call


def _as_evaluation(original: Function) -> Function:
    """Flax lets a variable change only under the trace that made it. Ours must not count."""

    def make(state: object, reference: Callable[[], Any]) -> None:
        trace = reference()
        while hasattr(type(trace), "stands_for"):
            trace = trace.stands_for
        original(state, private.reference_to(trace) if trace else reference)

    return make


@cache
def _buffer_slot() -> ctypes.c_void_p | None:
    """Where the class keeps the function by which NumPy reads an array with no call in Python."""
    cls = private.ArrayImpl
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    function = signature(("PyType_GetSlot", ctypes.pythonapi))(cls, _GET_BUFFER)
    offsets = range(0, type.__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    words = (ctypes.c_void_p.from_address(id(cls) + offset) for offset in offsets)
    return next((word for word in words if function and word.value == function), None)


@SharedPatch
def patch(undo: Cleanup) -> None:
    cls, key = private.ArrayImpl, private.KeyArray
    for name, op in _GUARDS.items():
        set_attribute(undo, cls, name, _guarded(op, getattr(cls, name)))
    for owner in (cls, key):
        for name in {"__repr__", "__str__", "__format__"} & vars(owner).keys():
            set_attribute(undo, owner, name, _text(getattr(owner, name)))
    set_attribute(undo, cls, "__dlpack__", _escaping("jax.Array.__dlpack__", cls.__dlpack__))
    data = _escaping("numpy.asarray", getattr(cls, private.DATA_PROPERTY).fget)
    set_attribute(undo, cls, private.DATA_PROPERTY, property(data))
    # Without it NumPy calls `__array__`, as for an array on a GPU, and gets the same memory.
    if (slot := _buffer_slot()) is not None:
        undo.callback(setattr, slot, "value", slot.value)
        slot.value = None
    state = private.TRACE_STATE
    set_attribute(undo, state, "__init__", _as_evaluation(state.__init__))
    set_attribute(undo, jax.set_mesh, "__init__", _at_top_level(jax.set_mesh.__init__))
    set_attribute(undo, jax.sharding, "get_mesh", _at_top_level(jax.sharding.get_mesh))


def _converted(stand_in: StandIn) -> Any:
    """A traced NumPy array as JAX's, so that what follows from it stays in the graph."""
    data = plain(stand_in)
    if not (listeners := _listeners()):
        return private.canonical(data)
    with arrays.unseen():
        array = jax.device_put(data.copy() if isinstance(data, np.ndarray) else data)
    for listener in listeners:
        listener.convert(stand_in, array)
    return array


# Neither touches what a program does outside a trace, so both stay.
private.accept_class(StandIn, plain, _converted)
WRAPPERS[private.JITTED] = ("__wrapped__",)
