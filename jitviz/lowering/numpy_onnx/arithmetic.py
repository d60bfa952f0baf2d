"""Rules for elementwise ops and `matmul`, with NumPy's own choice of dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitviz.lowering.numpy_onnx.emitter import (
    BOOL,
    INT64,
    Emitter,
    Tensor,
    carrier,
    rule,
    tensor_of,
)

_DIRECT = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg"},
    **{"absolute": "Abs", "sign": "Sign", "sqrt": "Sqrt", "exp": "Exp", "log": "Log"},
    **{"sin": "Sin", "cos": "Cos", "tanh": "Tanh", "arcsin": "Asin", "arccos": "Acos"},
    **{"arctan": "Atan", "reciprocal": "Reciprocal", "minimum": "Min", "invert": "BitwiseNot"},
    **{"bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor"},
    **{"scipy.special.erf": "Erf"},
}
_ON_BOOLEANS = {
    **{"Add": "Or", "Mul": "And", "Min": "And", "BitwiseNot": "Not"},
    **{"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"},
}
_COMPARISONS = {
    **{"equal": "Equal", "less": "Less", "greater": "Greater"},
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not"}

# These rules hold for any lengths.
ELEMENTWISE: set[str] = set()


def _elementwise(name: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        def without_options(
            emitter: Emitter, out: Tensor, *args: Any, dtype: Any = None, casting: Any = None
        ) -> Tensor:
            return function(emitter, out.dtype, *args)

        ELEMENTWISE.add(name if "." in name else f"numpy.{name}")
        rule(name)(without_options)
        return function

    return register


def _direct(op: str, emitter: Emitter, dtype: np.dtype, *args: Any) -> Tensor:
    if dtype == BOOL and op in _ON_BOOLEANS:
        return emitter.logic(_ON_BOOLEANS[op], *args)
    return emitter.apply(op, dtype, *args)


def _compare(op: str, emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    # A Python number takes the array's dtype, unless it is an integer that does not fit.
    common = np.result_type(*(x if type(x) in (int, float) else tensor_of(x).dtype for x in (a, b)))
    if common.kind in "iu" and any(
        type(x) is int and not np.iinfo(common).min <= x <= np.iinfo(common).max for x in (a, b)
    ):
        common = INT64
    return emitter.apply(op, common, a, b, gives=BOOL)


def _logic(op: str, emitter: Emitter, dtype: np.dtype, *args: Any) -> Tensor:
    return emitter.logic(op, *args)


def _rounding(op: str, emitter: Emitter, dtype: np.dtype, x: Tensor) -> Tensor:
    return emitter.apply(op, dtype, x) if x.dtype.kind == "f" else x


def _test(op: str, emitter: Emitter, dtype: np.dtype, x: Tensor) -> Tensor:
    return emitter.apply(op, np.result_type(x.dtype, np.float32), x, gives=BOOL)


for _table, _function in (
    (_DIRECT, _direct),
    (_COMPARISONS, _compare),
    (_LOGIC, _logic),
    ({"floor": "Floor", "ceil": "Ceil", "rint": "Round"}, _rounding),
    ({"isnan": "IsNaN", "isinf": "IsInf"}, _test),
):
    for _name, _op in _table.items():
        _elementwise(_name)(partial(_function, _op))


@_elementwise("not_equal")
def _not_equal(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    return emitter.logic("Not", _compare("Equal", emitter, dtype, a, b))


def _number(item: Any) -> Any:
    """The number, if `item` is one that is known."""
    tensor = tensor_of(item)
    return tensor.array.item() if tensor.array is not None and not tensor.shape else None


@_elementwise("maximum")
def _maximum(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    if dtype == np.float32 and 0 in (_number(a), _number(b)):
        return emitter.apply("Relu", dtype, a if _number(b) == 0 else b)  # this one fuses
    return emitter.apply("Max", dtype, a, b)


@_elementwise("power")
def _power(emitter: Emitter, dtype: np.dtype, base: Any, exponent: Any) -> Tensor:
    number = _number(exponent)
    if number == 0.5:
        return emitter.apply("Sqrt", dtype, base)
    if dtype.kind == "f" or number is None or not 0 < number < 64:
        return emitter.apply("Pow", dtype, base, exponent)
    result = emitter.cast(base, dtype)  # `Pow` takes integers through floats
    for bit in f"{int(number):b}"[1:]:
        result = emitter.apply("Mul", dtype, result, result)
        result = emitter.apply("Mul", dtype, result, base) if bit == "1" else result
    return result


@_elementwise("scipy.special.expit")
def _expit(emitter: Emitter, dtype: np.dtype, x: Any) -> Tensor:
    """Not `Sigmoid`, whose small results are too coarse to take the logarithm of."""
    decay = emitter.apply("Exp", dtype, emitter.apply("Neg", dtype, x))
    return emitter.apply("Reciprocal", dtype, emitter.apply("Add", dtype, decay, 1))


def _dividing_integers(
    emitter: Emitter, dtype: np.dtype, divisor: Any, divide: Callable[[Any], Tensor]
) -> Tensor:
    """NumPy gives 0 for a division by 0, where ONNX Runtime fails."""
    if _number(divisor):
        return divide(divisor)
    zero = emitter.apply("Equal", dtype, divisor, 0, gives=BOOL)
    return emitter.where(zero, 0, divide(emitter.where(zero, 1, divisor, dtype)), dtype)


@_elementwise("fmod")
def _fmod(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    if dtype.kind == "f":
        return emitter.apply("Mod", dtype, a, b, fmod=1)

    def truncated(b: Any) -> Tensor:
        whole = emitter.apply("Mul", dtype, emitter.apply("Div", dtype, a, b), b)
        return emitter.apply("Sub", dtype, a, whole)

    return _dividing_integers(emitter, dtype, b, truncated)


@_elementwise("remainder")
def _remainder(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    if dtype.kind != "f":
        return _dividing_integers(emitter, dtype, b, partial(emitter.apply, "Mod", dtype, a))
    rest = _fmod(emitter, dtype, a, b)
    signed = emitter.apply("Mul", dtype, rest, emitter.apply("Sign", dtype, b))
    opposed = emitter.apply("Less", dtype, signed, 0, gives=BOOL)
    return emitter.where(opposed, emitter.apply("Add", dtype, rest, b), rest, dtype)


@_elementwise("floor_divide")
def _floor_divide(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    def quotient(b: Any) -> Tensor:
        whole = emitter.apply("Sub", dtype, a, _remainder(emitter, dtype, a, b))
        return emitter.apply("Div", dtype, whole, b)

    if dtype.kind != "f":
        return _dividing_integers(emitter, dtype, b, quotient)
    zero = emitter.apply("Equal", dtype, b, 0, gives=BOOL)
    rounded = emitter.apply("Round", dtype, quotient(b))
    return emitter.where(zero, emitter.apply("Div", dtype, a, b), rounded, dtype)


@_elementwise("where")
def _where(emitter: Emitter, dtype: np.dtype, *args: Any) -> Tensor:
    if len(args) != 3:
        raise NotImplementedError("the length of its result depends on the data")
    return emitter.where(args[0], args[1], args[2], dtype)


@rule("ndarray.astype")
def _astype(emitter: Emitter, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    if x.dtype.kind == "f" and out.dtype.kind in "iu":
        x = emitter.cast(x, INT64) if out.dtype.itemsize < 4 else x
    return emitter.cast(x, out.dtype)


ELEMENTWISE.add("numpy.ndarray.astype")


@rule("matmul")
def _matmul(emitter: Emitter, out: Tensor, a: Any, b: Any, dtype: Any = None) -> Tensor:
    wide = carrier("MatMul", out.dtype)
    a, b = (emitter.cast(emitter.cast(item, out.dtype), wide) for item in (a, b))
    if not a.size or not b.size:
        return tensor_of(np.zeros(out.shape, out.dtype))
    # ONNX Runtime's fusions take both factors for matrices.
    a = emitter.reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    b = emitter.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return emitter.reshape(emitter.node("MatMul", [a, b], shape), out.shape)


@rule("linalg.det")
def _det(emitter: Emitter, out: Tensor, a: Tensor) -> Tensor:
    return emitter.node("Det", [emitter.cast(a, carrier("Det", out.dtype))], out.shape)
