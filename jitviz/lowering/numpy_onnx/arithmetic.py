"""Rules for elementwise ops and `matmul`, with NumPy's own choice of dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitviz.lowering.numpy_onnx import integers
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
    # A Python number takes the array's dtype.
    common = np.result_type(*(x if type(x) in (int, float) else tensor_of(x).dtype for x in (a, b)))
    if common.kind in "iu" and not all(_fits(x, common) for x in (a, b)):
        # It lies beyond every element, as an infinity does.
        a, b = (x if _fits(x, common) else (np.inf if x > 0 else -np.inf) for x in (a, b))
        return emitter.apply(op, np.dtype(np.float32), a, b, gives=BOOL)
    kinds = [x.dtype.kind for x in (a, b) if isinstance(x, Tensor)]
    if common.kind != "f" or sorted(kinds) != ["i", "u"]:
        return emitter.apply(op, common, a, b, gives=BOOL)
    # uint64 beside a signed integer: floats get the sign right, and uint64 the rest.
    negative = emitter.apply("Less", INT64, (a, b)[kinds.index("i")], 0, gives=BOOL)
    rough, exact = (emitter.apply(op, np.dtype(kind), a, b, gives=BOOL) for kind in ("f8", "u8"))
    return emitter.where(negative, rough, exact, BOOL)


def _fits(item: Any, dtype: np.dtype) -> bool:
    return type(item) is not int or np.iinfo(dtype).min <= item <= np.iinfo(dtype).max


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
    ({"left_shift": "LEFT", "right_shift": "RIGHT"}, integers.shift),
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
    if dtype.kind != "f":
        return integers.power(emitter, dtype, base, exponent)
    if _number(exponent) == 0.5:
        return emitter.apply("Sqrt", dtype, base)
    return emitter.apply("Pow", dtype, base, exponent)


@_elementwise("scipy.special.expit")
def _expit(emitter: Emitter, dtype: np.dtype, x: Any) -> Tensor:
    """Not `Sigmoid`, whose small results are too coarse to take the logarithm of."""
    decay = emitter.apply("Exp", dtype, emitter.apply("Neg", dtype, x))
    return emitter.apply("Reciprocal", dtype, emitter.apply("Add", dtype, decay, 1))


def _divmod(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """The quotient is rounded down, so the rest has the divisor's sign."""
    if dtype.kind == "f":
        rest = emitter.apply("Mod", dtype, a, b, fmod=1)
        whole = emitter.apply("Div", dtype, emitter.apply("Sub", dtype, a, rest), b)
        zero = emitter.apply("Equal", dtype, b, 0, gives=BOOL)
        quotient = emitter.where(
            zero, emitter.apply("Div", dtype, a, b), emitter.apply("Round", dtype, whole), dtype
        )
    else:
        quotient, rest = integers.divmod_truncated(emitter, dtype, a, b)
    if dtype.kind == "u":
        return quotient, rest
    signed = emitter.apply("Mul", dtype, rest, emitter.apply("Sign", dtype, b))
    opposed = emitter.apply("Less", dtype, signed, 0, gives=BOOL)
    return (
        emitter.apply("Sub", dtype, quotient, opposed),
        emitter.where(opposed, emitter.apply("Add", dtype, rest, b), rest, dtype),
    )


_elementwise("floor_divide")(lambda *args: _divmod(*args)[0])
_elementwise("remainder")(lambda *args: _divmod(*args)[1])


@_elementwise("fmod")
def _fmod(emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    if dtype.kind == "f":
        return emitter.apply("Mod", dtype, a, b, fmod=1)
    return integers.divmod_truncated(emitter, dtype, a, b)[1]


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
