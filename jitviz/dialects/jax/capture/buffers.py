"""Hearing of reads through the buffer protocol, as NumPy's are. They call nothing in Python."""

import ctypes
import dis
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

from jitviz.capture.patches import Cleanup, set_attribute
from jitviz.dialects.jax import private

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_GET_BUFFER = 1  # `Py_bf_getbuffer`
_SLOT = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_FAILED = -1
_AFTER_YIELD_FROM = 2  # the kind of `RESUME` instruction at which Python handles no signal


def wrap_reads(undo: Cleanup, decorate: Decorator) -> None:
    cls: Any = private.ArrayImpl
    if sys.version_info >= (3, 12):
        set_attribute(undo, cls, "__buffer__", decorate(cls.__buffer__))
    else:
        slot, replacement = _slot_and_replacement(decorate)
        undo.callback(setattr, slot, "value", slot.value)
        slot.value = ctypes.cast(replacement, ctypes.c_void_p).value


@cache  # another thread may still be inside the replacement when a trace ends
def _slot_and_replacement(decorate: Decorator) -> tuple[ctypes.c_void_p, Any]:
    """Python 3.11 has no `__buffer__`, so this finds where the class keeps the C function."""
    cls = private.ArrayImpl
    get_slot = _c_function("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = get_slot(cls, _GET_BUFFER)
    offsets = range(0, type.__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    words = (ctypes.c_void_p.from_address(id(cls) + offset) for offset in offsets)
    slot = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _untraced_pointer(), ctypes.c_int)
    replacement = slot(_callback(_SLOT(address), decorate))
    return next(word for word in words if word.value == address), replacement


def _callback(original: Callable[..., int], decorate: Decorator) -> Callable[..., int]:
    """ctypes drops an exception that leaves this, and returns garbage for a view that is not set.

    Python handles signals where a function starts, after a call, and at a loop's end. None of
    those is outside a `try` here, so Ctrl-C lets the read finish and is raised just after it.
    """

    def fill(array: object, view: int, flags: int, status: list[int]) -> None:
        if not status:
            status += map(original, [array], [view], [flags])  # called and noted in one step

    read, later = decorate(fill), _later()

    def get_buffer(array: object, view: Any, flags: int) -> int:
        view = view.value  # a traceback must not keep the pointer alive
        status: list[int] = []
        try:
            read(array, view, flags, status)
        except BufferError:
            pass  # NumPy tries `__array__` next
        except BaseException as error:
            try:
                if threading.current_thread() is not threading.main_thread():
                    return _FAILED
                read(array, view, flags, status)
            except BaseException:
                pass
            later.error = error
            _ = later.scheduled
        return status[0] if status else _FAILED

    code = get_buffer.__code__
    start = next(item for item in dis.get_instructions(code) if item.opname == "RESUME")
    changed = bytearray(code.co_code)
    changed[start.offset + 1] = _AFTER_YIELD_FROM
    get_buffer.__code__ = code.replace(co_code=bytes(changed))
    return get_buffer


def _untraced_pointer() -> type:
    """An argument's type. Profile and trace functions are off for as long as an instance lives.

    They would meet a signal at the callback's call and return. So would a method in Python here.
    """
    thread_states = iter(_c_function("PyThreadState_Get", ctypes.c_void_p), None)

    def method(name: str) -> Any:
        function = _c_function(name, None, ctypes.c_void_p)
        return staticmethod(partial(next, map(function, thread_states)))

    class Pointer(ctypes.c_void_p):
        __init__ = method("PyThreadState_EnterTracing")
        __del__ = method("PyThreadState_LeaveTracing")

    return Pointer


def _c_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _later() -> Any:
    """Reading its `scheduled` has the main thread raise its `error` as a signal handler would."""
    add_pending = _c_function("Py_AddPendingCall", ctypes.c_int, ctypes.c_void_p, ctypes.py_object)

    class Later:
        scheduled = property(partial(add_pending, ctypes.pythonapi.PyObject_IsTrue))

        def __bool__(self) -> NoReturn:
            raise vars(self).pop("error")

    return Later()
