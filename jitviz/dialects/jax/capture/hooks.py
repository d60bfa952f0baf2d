"""What is patched while a trace runs: reads of an array's data, and JAX's idea of its top level."""

import sys
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jitviz.capture.frames import outwards
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.capture.stand_ins import StandIn
from jitviz.capture.text import is_showing
from jitviz.dialects import plain
from jitviz.dialects.jax import arrays, names, private
from jitviz.dialects.jax.capture.buffers import wrap_reads
from jitviz.ir import Array
from jitviz.runtime.state.contents import INTERCHANGEABLE, WRAPPERS

Function = Callable[..., Any]
_GUARDS = {
    **{f"__{name}__": f"python.{name}" for name in ("bool", "int", "float", "complex", "index")},
    "item": f"jax.{names.ITEM}",
}
# They give other objects with the same memory, or its address.
_EXPORTS = ("__dlpack__", "addressable_data", "unsafe_buffer_pointer")


class Listener(Protocol):
    trace: Any

    def sees(self) -> bool: ...

    def guard(self, op: str, array: Array, result: object) -> None: ...

    def escape(self, op: str, array: Array) -> None: ...

    def note_read_elsewhere(self, array: Array) -> None: ...

    def convert(self, stand_in: StandIn, array: Array) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.is_reading = False


THREAD = _Thread()
LISTENERS: list[Listener] = []  # of all threads


def _listeners() -> list[Listener]:
    if THREAD.is_reading or arrays.THREAD.is_unseen:
        return []
    return [listener for listener in THREAD.listeners if listener.sees()]


def _tell_other_threads(array: Array) -> None:
    """A traced program may hand an array to a worker, and go on with what that has read."""
    if THREAD.listeners or THREAD.is_reading or arrays.THREAD.is_unseen:
        return
    *_, outermost = outwards(sys._getframe())
    if not outermost.f_globals.get("__name__", "").startswith("jax."):  # as for a callback
        for listener in list(LISTENERS):
            listener.note_read_elsewhere(array)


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
        _tell_other_threads(array)
        return result

    return read


def _escaping(op: str, original: Function) -> Function:
    def read(array: Array, *args: Any, **kwargs: Any) -> Any:
        result = unheard(original, array, *args, **kwargs)
        for listener in _listeners():
            listener.escape(op, array)
        _tell_other_threads(array)
        return result

    return read


def _as_numpy(original: Function) -> Function:
    return _escaping("numpy.asarray", original)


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


@SharedPatch
def patch(undo: Cleanup) -> None:
    cls, key = private.ArrayImpl, private.KeyArray
    for name, op in _GUARDS.items():
        set_attribute(undo, cls, name, _guarded(op, getattr(cls, name)))
    for owner in (cls, key):
        for name in {"__repr__", "__str__", "__format__"} & vars(owner).keys():
            set_attribute(undo, owner, name, _text(getattr(owner, name)))
    for name in _EXPORTS:
        set_attribute(undo, cls, name, _escaping(f"jax.Array.{name}", getattr(cls, name)))
    shards = _escaping("jax.Array.addressable_shards", cls.addressable_shards.__get__)
    set_attribute(undo, cls, "addressable_shards", property(shards))
    data = _as_numpy(getattr(cls, private.DATA_PROPERTY).fget)
    set_attribute(undo, cls, private.DATA_PROPERTY, property(data))
    wrap_reads(undo, _as_numpy)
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


# None of these touches what a program does outside a trace, so they stay.
private.accept_class(StandIn, plain, _converted)
WRAPPERS[private.JITTED] = ("__wrapped__",)
WRAPPERS[jax.tree_util.Partial] = WRAPPERS[partial]
INTERCHANGEABLE.add(("flax.nnx.pytreelib", "PytreeState"))  # `nnx.jit` gives a module a new one
