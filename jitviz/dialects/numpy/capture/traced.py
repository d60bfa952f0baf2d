"""The base of NumPy's stand-ins: wrapping an array in one, and releasing it to unseen code."""

import sys
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray

from jitviz.capture.call_hook import HOOK
from jitviz.capture.libraries import needs_truth
from jitviz.capture.recorder import Recorder, recording
from jitviz.capture.stand_ins import StandIn, call_on_real
from jitviz.dialects import plain
from jitviz.dialects.numpy.dialect import is_generator
from jitviz.ir import Array, Form, Value

# Filled by the module that defines them: the class that stands in for each form of array.
STAND_INS: dict[Form, type["Traced"]] = {}
_CLASSES: dict[type, type["Traced"]] = {}  # by the class of the real object


class Traced(StandIn):
    """Holds the real object in `_data`. Its trace is held weakly; after that it only forwards."""

    __slots__ = ()
    _recorder: weakref.ref[Recorder]
    _value: Value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` consults, so that ordinary type checks pass."""
        real = type(plain(self))
        return type(self) if real.__name__ == "ndarray" and needs_truth(sys._getframe(1)) else real


def is_plain_numbers(item: object) -> bool:
    """Whether this is a real array of a kind that could become an input."""
    return type(item) is ndarray and item.dtype.kind in "biufc"


def recorder_of(traced: Traced) -> Recorder | None:
    """The trace that `traced` belongs to, if that is still recording."""
    recorder = traced._recorder()
    return recorder if recorder is not None and recorder.recording else None


def wrap(recorder: Recorder, data: Array, value: Value) -> Array:
    stand_ins = recorder.stand_ins
    if stand_ins.before_first:
        stand_ins.expect()
    traced = object.__new__(_CLASSES.get(type(data)) or _class_for(data, value.type.form))
    traced._data = data
    traced._value = value
    traced._recorder = recorder.weak
    stand_ins.alive[id(traced)] = weakref.ref(traced)
    return traced


def _class_for(data: Array, form: Form) -> type[Traced]:
    """One class for each real one, so that `type(x)(0)` makes what it would have made."""
    real, base = type(plain(data)), STAND_INS[form]
    members = {"__slots__": (), "__new__": lambda _, *args, **kwargs: real(*args, **kwargs)}
    return _CLASSES.setdefault(type(data), type(base.__name__, (base,), members))


def release(item: object, op: str, *, lasting: bool = True) -> Array:
    """The real object behind `item`, recorded as an escape by each trace that holds it.

    Where the receiver may keep or write the memory, that is `lasting`.
    """
    if not isinstance(item, Traced):
        return item
    lent = data = plain(item)
    if lasting and type(data) is np.ndarray:
        # Views of an array that is made this way keep it alive, so it ends with the last.
        lent = np.asarray(SimpleNamespace(of=data, __array_interface__=data.__array_interface__))
    while isinstance(item, Traced):
        if recorder := recorder_of(item):
            if is_generator(data):
                recorder.obstruct(f"a random generator was handed to untraced code ({op})")
            else:
                digest = recorder.escape(op, item._value, data)
                if lent is not data:
                    recorder.shared_memory.lend(item._value, data, lent, digest)
        item = item._data
    return lent


def call_untraced(
    op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Make a call that no graph can hold: every traced argument escapes."""
    result, own = call_on_real(
        function, args, kwargs, Traced, lambda x: release(x, op, lasting=bool(recorder_of(x)))
    )
    return result if own is None or HOOK.in_library or type(result) is not np.ndarray else own


def note_unseen_callback(name: str, op: str) -> None:
    for recorder in recording():
        recorder.notice(
            f"The NumPy ops in {name} were not recorded, since {op} calls it and needs real "
            "arrays back. To see them, trace a call of it by itself."
        )
