"""The buffer protocol for a class written in Python, which Python 3.11 lacks.

With it `hashlib`, `file.write`, `memoryview` and Cython's typed views take a duck array.
"""

import ctypes
import sys

_GET_BUFFER_SLOT = 1  # Py_bf_getbuffer, part of the stable ABI
_SUBCLASSABLE = 1 << 10  # Py_TPFLAGS_BASETYPE

_GetBuffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_get_buffer = _GetBuffer(("PyObject_GetBuffer", ctypes.pythonapi))


class _Slot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("function", ctypes.c_void_p))


class _Spec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basic_size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


@_GetBuffer
def _export(exporter: object, view: int, flags: int) -> int:
    try:
        return _get_buffer(type(exporter).__buffer__(exporter, flags), view, flags)  # type: ignore[attr-defined]
    except (BufferError, TypeError, ValueError):
        return -1  # no exception can cross a ctypes callback


def _make_exporter() -> type:
    slots = (_Slot * 2)(_Slot(_GET_BUFFER_SLOT, ctypes.cast(_export, ctypes.c_void_p)))
    spec = _Spec(b"jitviz.BufferExporter", 0, 0, _SUBCLASSABLE, slots)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_Spec), ctypes.py_object)
    return signature(("PyType_FromSpecWithBases", ctypes.pythonapi))(spec, (object,))


# A class whose subclasses export whatever their `__buffer__` returns.
BufferExporter: type = object if sys.version_info >= (3, 12) else _make_exporter()
# In `__buffer__`, `sys._getframe` takes this to reach the code that asked.
CALLER_DEPTH = 1 if BufferExporter is object else 2
