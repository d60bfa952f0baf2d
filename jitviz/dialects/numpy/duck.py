"""The base of traced and lazy arrays: NumPy's operators, methods, protocols and conversions.

These are duck arrays, and no subclasses of NumPy's. Compiled code would read a subclass's memory
unseen, whereas every read of a duck array goes through `_read`.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from jitviz.dialects.numpy import ops
from jitviz.dialects.numpy.buffer import BufferExporter
from jitviz.dialects.numpy.ops import Function
from jitviz.ir import NO_KWARGS, Array, map_leaves

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]

# Methods that neither keep the array's memory nor write to it.
_ONLY_READING = frozenset({"tolist", "tobytes", "tofile", "dump", "dumps"})


def named(op: str) -> tuple[str, Function]:
    """An op's name with its function, as `_record` takes them."""
    function = ops.function_named(op)
    assert function is not None
    return op, function


def _part(name: str) -> property:
    def assign(self: "Duck", items: Array) -> None:
        getattr(self, name)[...] = items

    return property(lambda self: self._record(*named(f"numpy.{name}"), (self,)), assign)


class Duck(BufferExporter):
    """What arrays and scalars share. A subclass says how a call is recorded and data is read."""

    __slots__ = ()
    _METADATA: frozenset[str]  # the array functions that `_like` is enough for

    @staticmethod
    def _record(op: str, function: Function, args: Arguments, kwargs: Keywords = NO_KWARGS) -> Any:
        """Record the call `function(*args, **kwargs)`, which our caller's caller has made."""
        raise NotImplementedError

    def _record_quickly(self, op: str, function: Function, /, *args: Array) -> Any:
        """`_record`, for one or two operands and one result."""
        raise NotImplementedError

    @staticmethod
    def _run_unrecorded(op: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Call code that is no op, on the real arrays."""
        raise NotImplementedError

    def _read(self, op: str, *, lasting: bool = False) -> Array:
        """The real object, for `op` to read. With `lasting` it may keep or write the memory."""
        raise NotImplementedError

    def _like(self, op: str) -> Array:
        """A real object of the same class, shape and dtype, for `op` to ask those of."""
        raise NotImplementedError

    def _convert(self, op: str, function: Function, args: Arguments) -> Any:
        """The Python number that `function(*args)` makes of this."""
        return function(self._read(op), *args[1:])

    def _text(self, convert: Callable[[Array], str], asker: FrameType) -> str:
        raise NotImplementedError

    def _attribute(self, name: str) -> Any:
        """A property of the real object that the class does not have itself, such as `base`."""
        return getattr(self._read(f"numpy.ndarray.{name}", lasting=True), name)

    real, imag = _part("real"), _part("imag")
    T = property(lambda self: self._record(*named("numpy.transpose"), (self,)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        op = ops.name_of(ufunc)
        if op and method == "__call__" and not kwargs and len(args) <= 2 and ufunc.nout == 1:
            return self._record_quickly(op, ufunc, *args)
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if op is None:
            return self._run_unrecorded(ufunc.__name__, function, args, kwargs)
        return self._record(op if function is ufunc else f"{op}.{method}", function, args, kwargs)

    def __array_function__(
        self, function: Function, types: object, args: Arguments, kwargs: Keywords
    ) -> Any:
        op = ops.name_of(function)
        if op is None:
            return self._run_unrecorded(f"numpy.{function.__name__}", function, args, kwargs)
        if op not in self._METADATA:
            return self._record(op, function, args, kwargs)

        def like(leaf: object) -> object:
            return leaf._like(op) if isinstance(leaf, Duck) and op in leaf._METADATA else leaf

        args, kwargs = map_leaves((args, kwargs), like)
        return function(*args, **kwargs)

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        return np.zeros(()).__array_namespace__(api_version=api_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._read("numpy.asarray", lasting=not copy), dtype, copy=copy)

    def __buffer__(self, flags: int) -> memoryview:
        """`np.asarray` tries this first. It must not get a scalar's buffer, which is read-only."""
        np.asarray(self._like("numpy.asarray")).data  # noqa: B018  # some dtypes have no buffer
        return np.asarray(self._read("numpy.asarray", lasting=True)).data

    def __conform__(self, protocol: type) -> Any:
        """SQLite asks this of a parameter whose class it does not know."""
        data = self._read("sqlite3.adapt")
        return import_module("sqlite3").adapt(data, protocol, data)

    def __getattr__(self, name: str) -> Any:
        op = f"numpy.ndarray.{name}"
        real = type(self._like(op))
        is_private = name.startswith("_") and name not in ("__dlpack__", "__dlpack_device__")
        member = None if is_private else getattr(real, name, None)
        if member is None:
            raise AttributeError(f"{real.__name__!r} object has no attribute {name!r}")
        if not callable(member):
            return self._attribute(name)

        def method(*args: Any, **kwargs: Any) -> Any:
            data = self._read(op, lasting=name not in _ONLY_READING)
            return self._run_unrecorded(op, getattr(data, name), args, kwargs)

        return method

    def transpose(self, *axes: Any) -> Any:
        is_whole = not axes or (len(axes) == 1 and not isinstance(axes[0], int | np.integer))
        return self._record(*named("numpy.transpose"), (self, *axes) if is_whole else (self, axes))

    def __divmod__(self, other: Array) -> Any:
        return self._record(*named("numpy.divmod"), (self, other))

    def __rdivmod__(self, other: Array) -> Any:
        return self._record(*named("numpy.divmod"), (other, self))

    def __deepcopy__(self, memo: object = None) -> Any:
        return self._record(*named("numpy.ndarray.copy"), (self,), {"order": "K"})

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: object) -> tuple[Function, Arguments]:
        return operator.getitem, ((self._read("python.pickle"),), 0)

    def __repr__(self) -> str:
        return self._text(repr, sys._getframe(1))

    def __str__(self) -> str:
        return self._text(str, sys._getframe(1))

    def __format__(self, spec: str) -> str:
        return self._text(lambda data: format(data, spec), sys._getframe(1))


class DuckArray(Duck):
    """Stands for an `ndarray`."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    mT = property(lambda self: self._record(*named("numpy.matrix_transpose"), (self,)))

    def __len__(self) -> int:
        return shape[0] if (shape := self.shape) else len(np.zeros(()))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self))) if self.shape else iter(np.zeros(()))

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))


class DuckScalar(Duck):
    """Stands for a scalar, such as a sum."""

    __slots__ = ()
    __iter__ = None

    def __hash__(self) -> int:
        return hash(self._read("python.hash"))

    def __round__(self, digits: int | None = None) -> Any:
        return self._convert("python.round", round, (self,) if digits is None else (self, digits))

    def __trunc__(self) -> int:
        return math.trunc(self._read("python.trunc"))


def add_ops(
    cls: type[Duck],
    make_operator: Callable[[str, str, bool], Function],
    make_method: Callable[[str, Function], Function],
) -> None:
    """Give `cls` the commonest calls, each of which takes its own short way to the recorder.

    `make_operator` gets Python's name for one, its op, and whether the operands are swapped.
    `make_method` gets an op and its function.
    """
    for name, ufunc in (ops.OPERATORS | ops.COMPARISONS | ops.UNARY_OPERATORS).items():
        setattr(cls, f"__{name}__", make_operator(name, f"numpy.{ufunc}", False))
    for name, ufunc in ops.OPERATORS.items():
        setattr(cls, f"__r{name}__", make_operator(name, f"numpy.{ufunc}", True))
    for prefix, names in (("numpy", ops.METHODS_AS_FUNCTIONS), ("numpy.ndarray", ops.METHODS)):
        for name in names:
            setattr(cls, name, make_method(f"{prefix}.{name}", ops.method_function(name)))


def _in_place(name: str, ufunc: str) -> Function:
    is_own_op = name in ("pow", "matmul")
    op, function = named(f"numpy.i{name}" if is_own_op else f"numpy.{ufunc}")
    if is_own_op:
        return lambda self, other: self._record(op, function, (self, other))
    return lambda self, other: self._record(op, function, (self, other), {"out": (self,)})


def _conversion(function: Function) -> Function:
    op = f"python.{function.__name__}"
    return lambda self: self._convert(op, function, (self,))


for _name, _ufunc in ops.OPERATORS.items():
    setattr(DuckArray, f"__i{_name}__", _in_place(_name, _ufunc))
for _function in (bool, int, float, complex, operator.index):
    setattr(Duck, f"__{_function.__name__}__", _conversion(_function))
