"""The lazy array and scalar."""

import dis
import math
import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import ref

import numpy as np

from jitviz.capture.libraries import hand_over, needs_truth
from jitviz.dialects.numpy import effects, ops
from jitviz.dialects.numpy.buffer import CALLER_DEPTH
from jitviz.dialects.numpy.duck import Duck, DuckArray, DuckScalar, add_ops, named
from jitviz.errors import UsageError
from jitviz.ir import Array, Form
from jitviz.trie.lazy.base import CLASSES, LAZY_TYPES, Lazy, is_numeric, wrap
from jitviz.trie.lazy.eager import run_unrecorded
from jitviz.trie.lazy.queue import QUEUE, force
from jitviz.trie.lazy.record import record, record_simple
from jitviz.trie.lazy.shared_memory import lend
from jitviz.trie.walker import current_walker

_ZERO = bytes(32)
_DROPPED: list[tuple[ref[Lazy], BaseException]] = []


def array(data: Any, dtype: Any = None) -> "LazyArray":
    """A lazy copy of `data`. Ops on it wait until `jv.mark_step()`, or until a value is read.

    >>> np.asarray(jv.lazy.array([1.0, 2.0]) * 2)
    array([2., 4.])
    """
    copy = np.array(data, dtype)
    if not is_numeric(copy):
        raise UsageError(f"a lazy array holds numbers or booleans, not {copy.dtype}")
    QUEUE.hold(copy.nbytes)
    return wrap(copy)


def _is_shuffling(frame: FrameType) -> bool:
    """Whether NumPy's compiled `shuffle`, which has no frame, is what this frame has called."""
    code = frame.f_code
    return "shuffle" in code.co_names and "CALL" in dis.opname[code.co_code[frame.f_lasti]]


class LazyNumber(Lazy, Duck):
    """What arrays and scalars share."""

    __slots__ = ()
    _METADATA = effects.METADATA - {"numpy.may_share_memory", "numpy.shares_memory"}
    _record = staticmethod(record)
    _record_quickly = staticmethod(record_simple)
    _run_unrecorded = staticmethod(run_unrecorded)
    device = "cpu"

    def _read(self, op: str, *, lasting: bool = False) -> Array:
        current_walker().note_read(sys._getframe(2))
        return lend(force(self)) if lasting else force(self)

    def _lent(self) -> Array:
        return self._read("numpy.asarray", lasting=True)

    def _like(self, op: str) -> Array:
        if type(self) is LazyScalar:
            return self.dtype.type()
        return np.ndarray(self.shape, self.dtype, _ZERO, 0, (0,) * self.ndim)  # takes no memory

    def _text(self, convert: Callable[[Array], str], asker: FrameType) -> str:
        return convert(force(self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.type.shape  # type: ignore[return-value]

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = force(self).view()
        view.shape = shape
        self._become(view)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._value.type.dtype)

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self._value.type.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(lambda self: record_simple("numpy.transpose", np.transpose, self))

    def _become(self, data: np.ndarray) -> None:
        self._stamp, self._value, self._data = None, wrap(data)._value, data

    def __buffer__(self, flags: int) -> memoryview:
        try:
            hand_over(self, sys._getframe(CALLER_DEPTH), self._lent)
            return np.asarray(self._lent()).data
        except BaseException as error:
            # NumPy drops any error of a buffer's, and then calls `__array__`, which raises this.
            _DROPPED[:] = [(ref(self), error)]
            raise BufferError(f"the lazy array could not be computed: {error!r}") from error

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if _DROPPED and _DROPPED[0][0]() is self:
            raise _DROPPED.pop()[1]
        return super().__array__(dtype, copy)

    def __getattr__(self, name: str) -> Any:
        if hand_over(self, sys._getframe(1), self._lent) and name == "__array_interface__":
            return self._lent().__array_interface__
        return super().__getattr__(name)

    def __getitem__(self, index: Any) -> Any:
        return record_simple("numpy.getitem", operator.getitem, self, index)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((force(self).copy(order="K"),), 0)

    def __repr__(self) -> str:
        return f"lazy({force(self)!r})"


class LazyArray(LazyNumber, DuckArray):
    __slots__ = ()
    flags = property(lambda self: force(self).flags)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` consults, so that ordinary type checks pass."""
        asker = sys._getframe(1)
        passes = hand_over(self, asker, self._lent) or not needs_truth(asker)
        return np.ndarray if passes else LazyArray

    @property
    def flat(self) -> Any:
        return self._lent().flat

    @flat.setter
    def flat(self, items: Any) -> None:
        record(*named("numpy.setflat"), (self, slice(None), items))

    def __setitem__(self, index: Any, items: Any) -> None:
        if type(index) is int and type(items) is LazyArray and _is_shuffling(sys._getframe(1)):
            # It swaps the rows of anything but a true ndarray as if they were copies.
            raise UsageError(
                "shuffle would repeat some rows of a lazy array and lose others. "
                "Shuffle np.asarray(x), which shares its memory, or index it with a permutation."
            )
        record("numpy.setitem", operator.setitem, (self, index, items))

    def setflags(self, *args: Any, **kwargs: Any) -> None:
        force(self).setflags(*args, **kwargs)

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        data = force(self).copy(order="K")
        data.resize(*shape, refcheck=False)
        self._become(data)


@numbers.Number.register
class LazyScalar(LazyNumber, DuckScalar):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        hand_over(self, sys._getframe(1), self._lent)
        return self.dtype.type


def _operator(name: str, op: str, is_swapped: bool) -> ops.Function:
    function = ops.operator_function(name)
    if name in ops.UNARY_OPERATORS:
        return lambda self: record_simple(op, function, self)
    if is_swapped:
        return lambda self, other: record_simple(op, function, other, self)
    return lambda self, other: record_simple(op, function, self, other)


def _method(op: str, run: ops.Function) -> ops.Function:
    if op == "numpy.ndarray.item":
        return lambda self, *args: self._convert(op, run, (self, *args))

    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > 2:
            return record(op, run, args, kwargs)
        return record_simple(op, run, *args)

    return method


add_ops(LazyNumber, _operator, _method)
CLASSES.update({Form.ARRAY: LazyArray, Form.SCALAR: LazyScalar})
LAZY_TYPES.update(CLASSES.values())
