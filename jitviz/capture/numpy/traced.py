"""The base of the objects that stand in for NumPy's while a trace runs."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from jitviz.capture.numpy.buffer import BufferExporter
from jitviz.dialects import plain
from jitviz.ir import Form, Value
from jitviz.runtime.objects import COMPILED_PACKAGES

if TYPE_CHECKING:
    from jitviz.capture.recorder import Recorder

# Told that it is an ndarray, these would pass it to compiled code without converting it.
_TOLD_THE_TRUTH = COMPILED_PACKAGES | {"copyreg", "pickle", "xarray", "dask"}

# Filled by the module that defines them: the class that stands in for each form of array.
STAND_INS: dict[Form, type[Traced]] = {}
_CLASSES: dict[type, type[Traced]] = {}  # by the class of the real object


class Traced(BufferExporter):  # type: ignore[valid-type, misc]
    """Holds the real object in `_data`. Its trace is held weakly; after that it only forwards."""

    __slots__ = ("__weakref__", "_recorder", "_value")
    _data: Any
    _recorder: weakref.ref[Recorder]
    _value: Value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` consults, so that ordinary type checks pass."""
        real = type(plain(self))
        return type(self) if real.__name__ == "ndarray" and needs_truth(sys._getframe(1)) else real


def needs_truth(frame: FrameType) -> bool:
    """Whether the code that asks for a stand-in's class must not take it for an ndarray."""
    if frame.f_code.co_name == "__instancecheck__" and frame.f_back:
        frame = frame.f_back
    module = frame.f_globals.get("__name__") or ""
    return module.partition(".")[0] in _TOLD_THE_TRUTH or module.startswith("numpy.ma.")


def is_plain_numbers(item: Any) -> bool:
    """Whether this is a real array of a kind that could become an input."""
    return type(item) is ndarray and item.dtype.kind in "biufc"


def recorder_of(traced: Traced) -> Recorder | None:
    """The trace that `traced` belongs to, if that is still recording."""
    recorder = traced._recorder()
    return recorder if recorder is not None and recorder.recording else None


def wrap(recorder: Recorder, data: Any, value: Value) -> Any:
    if not recorder.numpy.alive:
        recorder.numpy.guard_border()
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
