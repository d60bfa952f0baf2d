"""Hearing of reads through the buffer protocol, as NumPy's are. They call nothing in Python."""

import _thread
import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from jitviz.capture.patches import Cleanup, set_attribute
from jitviz.dialects.jax import private

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_GET_BUFFER = 1  # `Py_bf_getbuffer`
_SLOT = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)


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
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = signature(("PyType_GetSlot", ctypes.pythonapi))(cls, _GET_BUFFER)
    offsets = range(0, type.__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    words = (ctypes.c_void_p.from_address(id(cls) + offset) for offset in offsets)
    read = decorate(_SLOT(address))

    def get_buffer(array: object, view: int, flags: int) -> int:
        # No exception gets through ctypes. NumPy needs none: it tries `__array__` next.
        try:
            return read(array, view, flags)
        except KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
            return -1
        except Exception:
            return -1

    return next(word for word in words if word.value == address), _SLOT(get_buffer)
