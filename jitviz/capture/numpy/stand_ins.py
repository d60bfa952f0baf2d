"""The traced array, scalar and random generator.

They are not subclasses of NumPy's: compiled code reads a subclass's memory unseen, whereas
every read of these goes through a method here.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
from numpy import ndarray

from jitviz.capture.bytecode import running_step
from jitviz.capture.libraries import is_followed
from jitviz.capture.numpy.calls import apply, apply_simple
from jitviz.capture.numpy.escapes import call_untraced, release
from jitviz.capture.numpy.methods import Method, add_methods, add_operators, call
from jitviz.capture.numpy.traced import STAND_INS, Traced, recorder_of
from jitviz.capture.operands import being_called
from jitviz.capture.text import is_showing
from jitviz.dialects import plain
from jitviz.dialects.numpy import effects, ops
from jitviz.ir import NO_KWARGS, Form, map_leaves

_FIXED_ATTRIBUTES = frozenset({"dtype", "ndim", "itemsize", "device"})
_SHAPE_ATTRIBUTES = frozenset({"shape", "size", "nbytes"})
_LAYOUT_ATTRIBUTES = frozenset({"strides", "flags"})
_VIEW_ATTRIBUTES = {"T": "transpose", "mT": "matrix_transpose", "real": "real", "imag": "imag"}
_ONLY_READING = frozenset({"tolist", "tobytes", "tofile", "dump", "dumps"})


def note_read(traced: Any, aspect: str) -> None:
    """Python is reading `shape` or `strides`: guard that, where other inputs could change it."""
    while isinstance(traced, Traced):
        recorder = recorder_of(traced)
        varies = aspect == "strides" or traced._value.type.dynamic
        if recorder and varies and (traced._value, aspect) not in recorder.numpy.guarded:
            recorder.numpy.guarded.add((traced._value, aspect))
            recorder.guard(f"python.{aspect}", (traced._value,), getattr(plain(traced), aspect))
        traced = traced._data


class TracedNumber(Traced):
    """What arrays and scalars share."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        op = ops.name_of(ufunc)
        if op is None:
            return call_untraced(ufunc.__name__, function, args, kwargs)
        if method != "__call__":
            op = f"{op}.{method}"
        elif not kwargs and ufunc.nout == 1:
            return apply_simple(op, function, args, self._recorder(), sys._getframe(1))
        written = effects.written_by(op, args, kwargs)
        return apply(op, function, args, kwargs, sys._getframe(1), written)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        op = ops.name_of(function)
        if op is None:
            return call_untraced(f"numpy.{function.__name__}", function, args, kwargs)
        if op in effects.METADATA:
            if op in ("numpy.shape", "numpy.size"):
                map_leaves((args, kwargs), lambda leaf: note_read(leaf, "shape"))
            args, kwargs = map_leaves((args, kwargs), plain)
            return function(*args, **kwargs)
        written = effects.written_by(op, args, kwargs)
        return apply(op, function, args, kwargs, sys._getframe(1), written)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return plain(self).__array_namespace__(api_version=api_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(release(self, "numpy.asarray", lasting=not copy), dtype, copy=copy)

    def __buffer__(self, flags: int) -> memoryview:
        memoryview(plain(self))  # some dtypes have no buffer
        return memoryview(release(self, "numpy.asarray"))

    def __conform__(self, protocol: type) -> Any:
        """SQLite asks this of a parameter whose class it does not know."""
        data = release(self, "sqlite3.adapt", lasting=False)
        return import_module("sqlite3").adapt(data, protocol, data)

    @property
    def __torch_function__(self) -> Any:
        # `torch.FloatTensor(x)` and its kin take whatever has this for a storage.
        frame = sys._getframe(1)
        step = running_step(frame)
        names = {load.argument for load in step.operands[0]} if step and step.is_call else ()
        if "new" in names or isinstance(being_called(frame), type):
            raise AttributeError("__torch_function__")
        return import_module("jitviz.capture.torch.bridge").Bridge.handle

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__dlpack__", "__dlpack_device__"):
            raise AttributeError(f"{type(plain(self)).__name__!r} object has no attribute {name!r}")
        data = plain(self)
        found = getattr(data, name)
        if name in _SHAPE_ATTRIBUTES:
            note_read(self, "shape")
        elif name in _LAYOUT_ATTRIBUTES:
            note_read(self, "strides")
        elif name in _VIEW_ATTRIBUTES:
            return call(f"numpy.{_VIEW_ATTRIBUTES[name]}", (self,))
        elif name == "flat":
            return Flat(self)
        elif callable(found):
            return self._untraced_method(name)
        elif name not in _FIXED_ATTRIBUTES and found is not None:
            release(self, f"numpy.ndarray.{name}", lasting=False)
            self._lend_for_good()
        return found

    def _lend_for_good(self) -> None:
        if recorder := recorder_of(self):
            recorder.loans.lend(self._value, plain(self), recorder)

    def _untraced_method(self, name: str) -> Method:
        def method(*args: Any, **kwargs: Any) -> Any:
            op = f"numpy.ndarray.{name}"
            data = release(self, op, lasting=name not in (*_ONLY_READING, "setflags", "resize"))
            if name == "resize" and (recorder := recorder_of(self)):
                recorder.obstruct("an array was resized in place")
                kwargs["refcheck"] = False
            return call_untraced(op, getattr(data, name), args, kwargs)

        return method

    def transpose(self, *axes: Any) -> Any:
        one_sequence = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        return call("numpy.transpose", (self, *axes) if one_sequence or not axes else (self, axes))

    def __divmod__(self, other: Any) -> Any:
        return call("numpy.divmod", (self, other))

    def __rdivmod__(self, other: Any) -> Any:
        return call("numpy.divmod", (other, self))

    def __copy__(self) -> Any:
        return call("numpy.ndarray.copy", (self,), {"order": "K"})

    def __deepcopy__(self, memo: Any) -> Any:
        return call("numpy.ndarray.copy", (self,), {"order": "K"})

    def __reduce_ex__(self, protocol: Any) -> Any:
        data = release(self, "python.pickle", lasting=False)
        return operator.getitem, ((data,), 0)

    def _as_text(self, convert: Callable[[Any], str]) -> str:
        showing = is_showing(sys._getframe(2))
        return convert(plain(self) if showing else release(self, "python.str", lasting=False))

    def __repr__(self) -> str:
        return self._as_text(repr)

    def __str__(self) -> str:
        return self._as_text(str)

    def __format__(self, spec: str) -> str:
        return self._as_text(lambda data: format(data, spec))


class TracedArray(TracedNumber):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, ...]:
        if self._value.type.dynamic or type(self._data) is not ndarray:
            note_read(self, "shape")
        return plain(self).shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        call("numpy.setshape", (self, shape))

    def _set_part(name: str) -> property:
        def assign(self: Any, items: Any) -> None:
            self.__getattr__(name)[...] = items

        return property(lambda self: self.__getattr__(name), assign)

    real, imag, flat = _set_part("real"), _set_part("imag"), _set_part("flat")
    del _set_part

    def __len__(self) -> int:
        note_read(self, "shape")
        return len(plain(self))

    def __iter__(self) -> Iterator[Any]:
        iter(plain(self))  # a 0-d array refuses
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __getitem__(self, index: Any) -> Any:
        args, frame = (self, index), sys._getframe(1)
        if isinstance(index, Traced) and index._value.type.dtype == "bool":
            return apply("numpy.getitem", operator.getitem, args, NO_KWARGS, frame)
        return apply_simple("numpy.getitem", operator.getitem, args, self._recorder(), frame)

    def __setitem__(self, index: Any, items: Any) -> None:
        args, frame = (self, index, items), sys._getframe(1)
        apply_simple("numpy.setitem", operator.setitem, args, self._recorder(), frame, (self,))


class TracedScalar(TracedNumber):
    __slots__ = ()
    __iter__ = None

    def __getitem__(self, index: Any) -> Any:
        return call("numpy.getitem", (self, index))

    def __hash__(self) -> int:
        return hash(release(self, "python.hash"))

    def __round__(self, digits: int | None = None) -> Any:
        return call("python.round", (self,) if digits is None else (self, digits))

    def __trunc__(self) -> int:
        return math.trunc(release(self, "python.trunc"))


class Flat:
    """`array.flat`."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Any:
        return call("numpy.getflat", (self._array, index))

    def __setitem__(self, index: Any, items: Any) -> None:
        call("numpy.setflat", (self._array, index, items))

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array.ravel(), dtype, copy=copy)


class TracedGenerator(Traced):
    """Records the user's draws. A library that is handed it gets plain numbers."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        data = plain(self)
        op = f"numpy.random.{type(data).__name__}.{name}"
        if op not in ops.random_ops():
            found = getattr(data, name)
            return found if name.startswith("__") else getattr(release(self, op), name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            drawn = call(op, (self, *args), kwargs)
            if is_followed(sys._getframe(1)):
                return drawn
            return map_leaves(drawn, lambda leaf: release(leaf, op))

        return draw

    def __repr__(self) -> str:
        return repr(plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((release(self, "python.pickle"),), 0)


add_operators(TracedArray, TracedScalar)
add_methods(TracedNumber)
STAND_INS.update(
    {Form.ARRAY: TracedArray, Form.SCALAR: TracedScalar, Form.GENERATOR: TracedGenerator}
)
