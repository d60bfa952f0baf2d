"""The lazy array and scalar. They are no subclasses of NumPy's, so every read passes here."""

from __future__ import annotations

import dis
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from jitviz.capture.numpy.traced import needs_truth
from jitviz.dialects.numpy import effects, ops
from jitviz.errors import UsageError
from jitviz.ir import NO_KWARGS, Form, map_leaves
from jitviz.trie.lazy.base import Lazy, is_numeric, wrap
from jitviz.trie.lazy.eager import run_on_loans
from jitviz.trie.lazy.libraries import hand_over
from jitviz.trie.lazy.loans import lend
from jitviz.trie.lazy.queue import QUEUE, force
from jitviz.trie.lazy.record import record, record_simple, register
from jitviz.trie.walker import current_walker

Method = Callable[..., Any]

_OF_TYPES_ALONE = effects.METADATA - {"numpy.may_share_memory", "numpy.shares_memory"}


def array(data: Any, dtype: Any = None) -> LazyArray:
    """A lazy copy of `data`. Ops on it wait until `jv.mark_step()`, or until a value is read."""
    copy = np.array(data, dtype)
    if not is_numeric(copy):
        raise UsageError(f"a lazy array holds numbers or booleans, not {copy.dtype}")
    QUEUE.hold(copy.nbytes)
    return wrap(copy)


def _call(op: str, args: tuple[Any, ...], kwargs: Any = NO_KWARGS) -> Any:
    function = ops.function_named(op)
    assert function is not None
    return record(op, function, args, kwargs)


def _read(lazy: Lazy) -> Any:
    current_walker().note_read(sys._getframe(2))
    return force(lazy)


def _lent(lazy: Lazy) -> Any:
    return lend(_read(lazy))


def _is_shuffling(frame: FrameType) -> bool:
    """Whether NumPy's compiled `shuffle`, which has no frame, is what this frame has called."""
    code = frame.f_code
    return "shuffle" in code.co_names and "CALL" in dis.opname[code.co_code[frame.f_lasti]]


def _like(leaf: Any) -> Any:
    """Something of the same shape and dtype, which takes no memory."""
    if isinstance(leaf, LazyNumber):
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
    return leaf


class LazyNumber(Lazy):
    """What arrays and scalars share."""

    __slots__ = ()
    device = "cpu"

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
    mT = property(lambda self: _call("numpy.matrix_transpose", (self,)))

    def _become(self, data: np.ndarray) -> None:
        self._stamp, self._value, self._data = None, wrap(data)._value, data

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        op = ops.name_of(ufunc)
        if op is None:
            return run_on_loans(getattr(ufunc, method), args, kwargs)
        if method != "__call__":
            return record(f"{op}.{method}", getattr(ufunc, method), args, kwargs)
        if kwargs or len(args) > 2:
            return record(op, ufunc, args, kwargs)
        return record_simple(op, ufunc, *args)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        op = ops.name_of(function)
        if op is None:
            return run_on_loans(function, args, kwargs)
        if op in _OF_TYPES_ALONE:
            args, kwargs = map_leaves((args, kwargs), _like)
            return function(*args, **kwargs)
        return record(op, function, args, kwargs)

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        return np.zeros(()).__array_namespace__(api_version=api_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = _read(self)
        return np.array(data if copy else lend(data), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if hand_over(self, sys._getframe(1), _lent) and name == "__array_interface__":
            return _lent(self).__array_interface__
        is_private = name.startswith("_") and name not in ("__dlpack__", "__dlpack_device__")
        real = np.ndarray if type(self) is LazyArray else self.dtype.type
        if is_private or not hasattr(real, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if not callable(getattr(real, name)):
            return getattr(lend(_read(self)), name)

        def method(*args: Any, **kwargs: Any) -> Any:
            _read(self)
            return run_on_loans(getattr(real, name), (self, *args), kwargs)

        return method

    def __getitem__(self, index: Any) -> Any:
        return record_simple("numpy.getitem", operator.getitem, self, index)

    def transpose(self, *axes: Any) -> Any:
        one_sequence = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        return _call("numpy.transpose", (self, *axes) if one_sequence or not axes else (self, axes))

    def item(self, *args: Any) -> Any:
        return _read(self).item(*args)

    def __divmod__(self, other: Any) -> Any:
        return record("numpy.divmod", divmod, (self, other))

    def __rdivmod__(self, other: Any) -> Any:
        return record("numpy.divmod", divmod, (other, self))

    def __copy__(self) -> Any:
        return _call("numpy.ndarray.copy", (self,), {"order": "K"})

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((force(self).copy(order="K"),), 0)

    def __format__(self, spec: str) -> str:
        return format(force(self), spec)

    def __str__(self) -> str:
        return str(force(self))

    def __repr__(self) -> str:
        return f"lazy({force(self)!r})"


def _part(name: str) -> property:
    def assign(self: Any, items: Any) -> None:
        getattr(self, name)[...] = items

    return property(lambda self: _call(f"numpy.{name}", (self,)), assign)


class LazyArray(LazyNumber):
    """Stands for an `ndarray`."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    real, imag = _part("real"), _part("imag")
    flags = property(lambda self: force(self).flags)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` consults, so that ordinary type checks pass."""
        asker = sys._getframe(1)
        return np.ndarray if hand_over(self, asker, _lent) or not needs_truth(asker) else LazyArray

    @property
    def flat(self) -> Any:
        return lend(_read(self)).flat

    @flat.setter
    def flat(self, items: Any) -> None:
        _call("numpy.setflat", (self, slice(None), items))

    def __len__(self) -> int:
        return len(_like(self)) if not self.shape else self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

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
class LazyScalar(LazyNumber):
    """Stands for a NumPy scalar, such as a sum."""

    __slots__ = ()
    __iter__ = None
    real, imag = _part("real"), _part("imag")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        hand_over(self, sys._getframe(1), _lent)
        return self.dtype.type

    def __hash__(self) -> int:
        return hash(_read(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(_read(self), digits)

    def __trunc__(self) -> int:
        return math.trunc(_read(self))


def _unary(op: str, function: Method) -> Method:
    return lambda self: record_simple(op, function, self)


def _binary(op: str, function: Method) -> Method:
    return lambda self, other: record_simple(op, function, self, other)


def _reflected(op: str, function: Method) -> Method:
    return lambda self, other: record_simple(op, function, other, self)


def _in_place(name: str, ufunc: str) -> Method:
    if name in ("pow", "matmul"):
        return lambda self, other: _call(f"numpy.i{name}", (self, other))
    op, function = f"numpy.{ufunc}", getattr(np, ufunc)
    return lambda self, other: record(op, function, (self, other), {"out": (self,)})


def _method(name: str, op: str) -> Method:
    def run(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > 2:
            return record(op, run, args, kwargs)
        return record_simple(op, run, *args)

    return method


def _conversion(convert: Method) -> Method:
    return lambda self: convert(_read(self))


def _add_methods() -> None:
    for table, make, prefix in (
        (ops.UNARY_OPERATORS, _unary, ""),
        (ops.OPERATORS | ops.COMPARISONS, _binary, ""),
        (ops.OPERATORS, _reflected, "r"),
    ):
        for name, ufunc in table.items():
            method = make(f"numpy.{ufunc}", ops.operator_function(name))
            setattr(LazyNumber, f"__{prefix}{name}__", method)
    for name, ufunc in ops.OPERATORS.items():
        setattr(LazyArray, f"__i{name}__", _in_place(name, ufunc))
    for name in ops.METHODS_AS_FUNCTIONS:
        setattr(LazyNumber, name, _method(name, f"numpy.{name}"))
    for name in set(ops.METHODS) - {"item"}:
        setattr(LazyNumber, name, _method(name, f"numpy.ndarray.{name}"))
    for convert in (bool, int, float, complex, operator.index):
        setattr(LazyNumber, f"__{convert.__name__}__", _conversion(convert))


_add_methods()
register({Form.ARRAY: LazyArray, Form.SCALAR: LazyScalar})
