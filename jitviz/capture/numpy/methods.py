"""The operators and methods of traced arrays and scalars, made from the dialect's tables."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from jitviz.capture.numpy.arguments import is_basic_index
from jitviz.capture.numpy.calls import apply, apply_simple
from jitviz.dialects import plain
from jitviz.dialects.numpy import effects, ops
from jitviz.ir import NO_KWARGS

Method = Callable[..., Any]


def call(op: str, args: tuple[Any, ...], kwargs: Any = NO_KWARGS) -> Any:
    """Record a call of the named op from the frame that called our caller."""
    function = ops.function_named(op)
    assert function is not None
    written = effects.written_by(op, args, kwargs)
    return apply(op, function, args, kwargs, sys._getframe(2), written)


def _operator(name: str, ufunc: str, *, reflected: bool = False) -> Method:
    op, function = f"numpy.{ufunc}", ops.operator_function(name)

    def method(self: Any, *other: Any) -> Any:
        args = (other[0], self) if reflected else (self, *other[:1])
        return apply_simple(op, function, args, self._recorder(), sys._getframe(1))

    return method


def _scalar_operator(name: str, ufunc: str, *, reflected: bool = False) -> Method:
    op, function = f"numpy.{ufunc}", ops.operator_function(name)

    def method(self: Any, *other: Any) -> Any:
        args = (other[0], self) if reflected else (self, *other[:1])
        kinds = [type(plain(item)) for item in args]
        if ndarray in kinds or not _has_own_arithmetic(kinds):
            return apply_simple(op, function, args, self._recorder(), sys._getframe(1))
        return apply(f"numpy.operator.{name}", function, args, NO_KWARGS, sys._getframe(1))

    return method


def _has_own_arithmetic(kinds: list[type]) -> bool:
    """Whether the operator on these scalars may differ from its ufunc."""
    if not any(issubclass(kind, np.generic) for kind in kinds):
        return True
    return any(
        issubclass(kind, complex | np.complexfloating | list | tuple | str) for kind in kinds
    )


def _in_place(name: str, ufunc: str) -> Method:
    if name in ("pow", "matmul"):
        return lambda self, other: call(f"numpy.i{name}", (self, other))
    return lambda self, other: call(f"numpy.{ufunc}", (self, other), {"out": (self,)})


def _method(name: str, op: str) -> Method:
    def run(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(receiver, name)(*args, **kwargs)

    usual = op not in effects.DYNAMIC and not effects.written_by(op, (None,), {})

    def method(*args: Any, **kwargs: Any) -> Any:
        # With more arguments, one may be `out`, or a traced size.
        if usual and not kwargs and len(args) <= 2 and is_basic_index(args[1:]):
            return apply_simple(op, run, args, args[0]._recorder(), sys._getframe(1))
        return apply(op, run, args, kwargs, sys._getframe(1), effects.written_by(op, args, kwargs))

    return method


def _conversion(op: str) -> Method:
    return lambda self: call(op, (self,))


def add_operators(array_class: type, scalar_class: type) -> None:
    for cls, make in ((array_class, _operator), (scalar_class, _scalar_operator)):
        for name, ufunc in (ops.OPERATORS | ops.COMPARISONS | ops.UNARY_OPERATORS).items():
            setattr(cls, f"__{name}__", make(name, ufunc))
        for name, ufunc in ops.OPERATORS.items():
            setattr(cls, f"__r{name}__", make(name, ufunc, reflected=True))
    for name, ufunc in ops.OPERATORS.items():
        setattr(array_class, f"__i{name}__", _in_place(name, ufunc))


def add_methods(cls: type) -> None:
    for name in ops.METHODS_AS_FUNCTIONS:
        setattr(cls, name, _method(name, f"numpy.{name}"))
    for name in ops.METHODS:
        setattr(cls, name, _method(name, f"numpy.ndarray.{name}"))
    for name in ("bool", "int", "float", "complex", "index"):
        setattr(cls, f"__{name}__", _conversion(f"python.{name}"))
