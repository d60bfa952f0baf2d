"""The traced array, scalar and random generator."""

import operator
import sys
from collections.abc import Callable, Iterator
from operator import methodcaller
from types import FrameType
from typing import Any

import numpy as np
from numpy import ndarray

from jitviz.capture.libraries import is_followed
from jitviz.capture.text import is_showing
from jitviz.dialects import plain
from jitviz.dialects.numpy import duck, effects, ops
from jitviz.dialects.numpy.capture import memory
from jitviz.dialects.numpy.capture.arguments import is_basic_index
from jitviz.dialects.numpy.capture.calls import apply, apply_simple
from jitviz.dialects.numpy.capture.memory import REUSED_BYTES
from jitviz.dialects.numpy.capture.state import STATES
from jitviz.dialects.numpy.capture.traced import (
    STAND_INS,
    Traced,
    call_untraced,
    recorder_of,
    release,
)
from jitviz.dialects.numpy.duck import Arguments, Keywords, named
from jitviz.dialects.numpy.ops import Function
from jitviz.ir import NO_KWARGS, Array, Form, map_leaves

_FIXED_ATTRIBUTES = frozenset({"dtype", "ndim", "itemsize", "device"})
_SHAPE_ATTRIBUTES = frozenset({"shape", "size", "nbytes"})
_LAYOUT_ATTRIBUTES = frozenset({"strides", "flags"})


def _record(op: str, function: Function, args: Arguments, kwargs: Keywords = NO_KWARGS) -> Any:
    written = effects.written_by(op, args, kwargs)
    return apply(op, function, args, kwargs, sys._getframe(2), written)


def note_read(traced: object, aspect: str) -> None:
    """Python is reading `shape` or `strides`: guard that, where other inputs could change it."""
    while isinstance(traced, Traced):
        recorder = recorder_of(traced)
        varies = aspect == "strides" or traced._value.type.dynamic
        if recorder and varies and (traced._value, aspect) not in STATES[recorder].guarded:
            STATES[recorder].guarded.add((traced._value, aspect))
            recorder.guard(f"python.{aspect}", (traced._value,), getattr(plain(traced), aspect))
        traced = traced._data


class TracedNumber(Traced, duck.Duck):
    """What arrays and scalars share."""

    __slots__ = ()
    _METADATA = effects.METADATA
    _record = staticmethod(_record)
    _run_unrecorded = staticmethod(call_untraced)
    _convert = staticmethod(_record)

    def _record_quickly(self, op: str, function: Function, /, *args: Array) -> Any:
        return apply_simple(op, function, args, self._recorder(), sys._getframe(2))

    def _read(self, op: str, *, lasting: bool = False) -> Array:
        return release(self, op, lasting=lasting)

    def _like(self, op: str) -> Array:
        if op in ("numpy.shape", "numpy.size"):
            note_read(self, "shape")
        return plain(self)

    def _text(self, convert: Callable[[Array], str], asker: FrameType) -> str:
        return convert(plain(self) if is_showing(asker) else self._read("python.str"))

    def _attribute(self, name: str) -> Any:
        found = getattr(plain(self), name)
        if name in _SHAPE_ATTRIBUTES:
            note_read(self, "shape")
        elif name in _LAYOUT_ATTRIBUTES:
            note_read(self, "strides")
        elif name not in _FIXED_ATTRIBUTES and found is not None:
            self._read(f"numpy.ndarray.{name}")
            if recorder := recorder_of(self):  # it may hold the memory for the rest of the trace
                recorder.shared_memory.lend(self._value, plain(self), recorder)
        return found

    @property
    def flat(self) -> "Flat":
        return Flat(self)

    @flat.setter
    def flat(self, items: Array) -> None:
        _record(*named("numpy.setflat"), (self, ..., items))


class TracedArray(TracedNumber, duck.DuckArray):
    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        if self._value.type.dynamic or type(self._data) is not ndarray:
            note_read(self, "shape")
        return plain(self).shape

    @shape.setter
    def shape(self, shape: object) -> None:
        _record(*named("numpy.setshape"), (self, shape))

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        self._read("numpy.ndarray.setflags").setflags(*args, **kwargs)

    def resize(self, *shape: object, refcheck: bool = True) -> None:
        op = "numpy.ndarray.resize"
        data, recorder = self._read(op), recorder_of(self)
        if recorder:
            recorder.obstruct("an array was resized in place")
        with memory.resizing(data):
            call_untraced(op, data.resize, shape, {"refcheck": refcheck and not recorder})

    def __getitem__(self, index: object) -> Array:
        args, frame = (self, index), sys._getframe(1)
        if isinstance(index, Traced) and index._value.type.dtype == "bool":
            return apply("numpy.getitem", operator.getitem, args, NO_KWARGS, frame)
        return apply_simple("numpy.getitem", operator.getitem, args, self._recorder(), frame)

    def __setitem__(self, index: object, items: object) -> None:
        args, frame = (self, index, items), sys._getframe(1)
        apply_simple("numpy.setitem", operator.setitem, args, self._recorder(), frame, (self,))


class TracedScalar(TracedNumber, duck.DuckScalar):
    __slots__ = ()

    def __getitem__(self, index: object) -> Array:
        return _record(*named("numpy.getitem"), (self, index))


class Flat:
    """`array.flat`."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: object) -> Array:
        return _record(*named("numpy.getflat"), (self._array, index))

    def __setitem__(self, index: object, items: object) -> None:
        _record(*named("numpy.setflat"), (self._array, index, items))

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Array]:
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
            drawn = _record(*named(op), (self, *args), kwargs)
            if is_followed(sys._getframe(1)):
                return drawn
            return map_leaves(drawn, lambda leaf: release(leaf, op))

        return draw

    def __repr__(self) -> str:
        return repr(plain(self))

    def __reduce_ex__(self, protocol: object) -> Any:
        return operator.getitem, ((release(self, "python.pickle"),), 0)


def _operator(name: str, op: str, is_swapped: bool) -> Function:
    function = ops.operator_function(name)

    def method(self: Traced, *other: Array) -> Any:
        args = (other[0], self) if is_swapped else (self, *other[:1])
        return apply_simple(op, function, args, self._recorder(), sys._getframe(1))

    def reusing(self: Traced, *other: Array) -> Any:
        if type(self._data) is not ndarray or self._data.nbytes < REUSED_BYTES:
            args = (other[0], self) if is_swapped else (self, *other[:1])
            return apply_simple(op, function, args, self._recorder(), sys._getframe(1))
        counts = [sys.getrefcount(self), sys.getrefcount(other[0]) if other else 0]
        args = (self, *other[:1])
        is_temporary = [count == memory.TEMPORARY_REFERENCES for count in counts[: len(args)]]
        if is_swapped:
            args, is_temporary = args[::-1], is_temporary[::-1]
        result = apply_simple(op, function, args, self._recorder(), sys._getframe(1))
        memory.note_reuse(name, args, is_temporary, result)
        return result

    return reusing if name in memory.ON_TEMPORARIES else method


def _scalar_operator(name: str, op: str, is_swapped: bool) -> Function:
    function = ops.operator_function(name)

    def method(self: Traced, *other: Array) -> Any:
        args = (other[0], self) if is_swapped else (self, *other[:1])
        kinds = [type(plain(item)) for item in args]
        if ndarray in kinds or not _has_own_arithmetic(kinds):
            return apply_simple(op, function, args, self._recorder(), sys._getframe(1))
        return apply(f"numpy.operator.{name}", function, args, NO_KWARGS, sys._getframe(1))

    return method


def _has_own_arithmetic(kinds: list[type]) -> bool:
    """Whether the operator on these scalars may differ from its ufunc."""
    has_numpy = any(issubclass(kind, np.generic) for kind in kinds)
    unusual = (complex, np.complexfloating, list, tuple, str)
    return not has_numpy or any(issubclass(kind, unusual) for kind in kinds)


def _method(op: str, run: Function) -> Function:
    usual = op not in effects.DYNAMIC and not effects.written_by(op, (None,), {})

    def method(*args: Any, **kwargs: Any) -> Any:
        # With more arguments, one may be `out`, or a traced size.
        if usual and not kwargs and len(args) <= 2 and is_basic_index(args[1:]):
            return apply_simple(op, run, args, args[0]._recorder(), sys._getframe(1))
        return _record(op, run, args, kwargs)

    return method


for _name in (*_FIXED_ATTRIBUTES, *_SHAPE_ATTRIBUTES):  # quicker than through `__getattr__`
    setattr(TracedNumber, _name, property(methodcaller("_attribute", _name)))
duck.add_ops(TracedArray, _operator, _method)
duck.add_ops(TracedScalar, _scalar_operator, _method)
STAND_INS.update(
    {Form.ARRAY: TracedArray, Form.SCALAR: TracedScalar, Form.GENERATOR: TracedGenerator}
)
