"""Rules for elementwise ops and `matmul`, with NumPy's own choice of dtypes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitviz.lowering.ort.from_numpy import integers
from jitviz.lowering.ort.from_numpy.emitter import BOOL, Emitter, Operand, Tensor, rule, tensor_of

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
ELEMENTWISE = {"numpy.ndarray.astype"}


def _register(name: str, function: Callable[..., Tensor]) -> None:
    """`function` takes the emitter, the result's dtype, and the operands."""
    ELEMENTWISE.add(name if "." in name else f"numpy.{name}")

    @rule(name)
    def without_options(
        emitter: Emitter, out: Tensor, *args: Operand, dtype: object = None, casting: object = None
    ) -> Tensor:
        return function(emitter, out.dtype, *args)


def _direct(op: str, emitter: Emitter, dtype: np.dtype, *args: Operand) -> Tensor:
    op = _ON_BOOLEANS.get(op, op) if dtype == BOOL else op
    return emitter.logic(op, *args) if op in _LOGIC.values() else emitter.apply(op, dtype, *args)


def _compare(op: str, emitter: Emitter, dtype: np.dtype, a: Any, b: Any) -> Tensor:
    # A Python number takes the array's dtype.
    common = np.result_type(*(x if type(x) in (int, float) else tensor_of(x).dtype for x in (a, b)))
    if common.kind in "iu" and not all(_fits(x, common) for x in (a, b)):
        # It lies beyond every element, as an infinity does.
        a, b = (x if _fits(x, common) else (np.inf if x > 0 else -np.inf) for x in (a, b))
        return emitter.test(op, np.dtype(np.float32), a, b)
    kinds = [x.dtype.kind for x in (a, b) if isinstance(x, Tensor)]
    if common.kind != "f" or sorted(kinds) != ["i", "u"]:
        return emitter.test(op, common, a, b)
    # uint64 beside a signed integer: floats get the sign right, and uint64 the rest.
    negative = emitter.test("Less", np.dtype("i8"), (a, b)[kinds.index("i")], 0)
    rough, exact = (emitter.test(op, np.dtype(kind), a, b) for kind in ("f8", "u8"))
    return emitter.where(negative, rough, exact, BOOL)


def _fits(item: Any, dtype: np.dtype) -> bool:
    return type(item) is not int or np.iinfo(dtype).min <= item <= np.iinfo(dtype).max


def _rounding(op: str, emitter: Emitter, dtype: np.dtype, x: Tensor) -> Tensor:
    return emitter.apply(op, dtype, x) if x.dtype.kind == "f" else x


def _test(op: str, emitter: Emitter, dtype: np.dtype, x: Tensor) -> Tensor:
    return emitter.test(op, np.result_type(x.dtype, np.float32), x)


def _number(item: Operand) -> float | None:
    """The number, if `item` is one that is known."""
    tensor = tensor_of(item)
    return tensor.array.item() if tensor.array is not None and not tensor.shape else None


def _maximum(emitter: Emitter, dtype: np.dtype, a: Operand, b: Operand) -> Tensor:
    if dtype == np.float32 and 0 in (_number(a), _number(b)):
        return emitter.apply("Relu", dtype, a if _number(b) == 0 else b)  # this one fuses
    return emitter.apply("Max", dtype, a, b)


def _power(emitter: Emitter, dtype: np.dtype, base: Operand, exponent: Operand) -> Tensor:
    if dtype.kind != "f":
        return integers.power(emitter, dtype, base, exponent)
    if _number(exponent) == 0.5:
        return emitter.apply("Sqrt", dtype, base)
    return emitter.apply("Pow", dtype, base, exponent)


def _expit(emitter: Emitter, dtype: np.dtype, x: Operand) -> Tensor:
    """Not `Sigmoid`, whose small results are too coarse to take the logarithm of."""
    decay = emitter.apply("Exp", dtype, emitter.apply("Neg", dtype, x))
    return emitter.apply("Reciprocal", dtype, emitter.apply("Add", dtype, decay, 1))


def _divmod(emitter: Emitter, dtype: np.dtype, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """The quotient is rounded down, so the rest has the divisor's sign."""
    if dtype.kind == "f":
        rest = emitter.apply("Mod", dtype, a, b, fmod=1)
        whole = emitter.apply("Div", dtype, emitter.apply("Sub", dtype, a, rest), b)
        zero = emitter.test("Equal", dtype, b, 0)
        by_zero, rounded = emitter.apply("Div", dtype, a, b), emitter.apply("Round", dtype, whole)
        quotient = emitter.where(zero, by_zero, rounded, dtype)
    else:
        quotient, rest = integers.divmod_truncated(emitter, dtype, a, b)
    if dtype.kind == "u":
        return quotient, rest
    signed = emitter.apply("Mul", dtype, rest, emitter.apply("Sign", dtype, b))
    opposed = emitter.test("Less", dtype, signed, 0)
    quotient = emitter.apply("Sub", dtype, quotient, opposed)
    return quotient, emitter.where(opposed, emitter.apply("Add", dtype, rest, b), rest, dtype)


def _fmod(emitter: Emitter, dtype: np.dtype, a: Operand, b: Operand) -> Tensor:
    if dtype.kind == "f":
        return emitter.apply("Mod", dtype, a, b, fmod=1)
    return integers.divmod_truncated(emitter, dtype, a, b)[1]


for _table, _function in (
    (_DIRECT | _LOGIC, _direct),
    (_COMPARISONS, _compare),
    ({"floor": "Floor", "ceil": "Ceil", "rint": "Round"}, _rounding),
    ({"left_shift": "LEFT", "right_shift": "RIGHT"}, integers.shift),
    ({"isnan": "IsNaN", "isinf": "IsInf"}, _test),
):
    for _name, _op in _table.items():
        _register(_name, partial(_function, _op))
_register("not_equal", lambda emitter, *xs: emitter.logic("Not", _compare("Equal", emitter, *xs)))
_register("where", lambda emitter, dtype, *operands: emitter.where(*operands, dtype=dtype))
_register("maximum", _maximum)
_register("power", _power)
_register("scipy.special.expit", _expit)
_register("floor_divide", lambda *args: _divmod(*args)[0])
_register("remainder", lambda *args: _divmod(*args)[1])
_register("fmod", _fmod)


@rule("ndarray.astype")
def _astype(emitter: Emitter, out: Tensor, x: Tensor, *_: object, **__: object) -> Tensor:
    if x.dtype.kind == "f" and out.dtype.kind in "iu" and out.dtype.itemsize < 4:
        x = emitter.cast(x, np.int64)
    return emitter.cast(x, out.dtype)


@rule("matmul")
def _matmul(emitter: Emitter, out: Tensor, a: Operand, b: Operand, dtype: object = None) -> Tensor:
    a, b = (emitter.carried("MatMul", item, out.dtype) for item in (a, b))
    if not a.size or not b.size:
        return tensor_of(np.zeros(out.shape, out.dtype))
    # ONNX Runtime's fusions take both factors for matrices.
    a = emitter.reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    b = emitter.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return emitter.reshape(emitter.node("MatMul", [a, b], shape), out.shape)


@rule("linalg.det")
def _det(emitter: Emitter, out: Tensor, a: Tensor) -> Tensor:
    return emitter.node("Det", [emitter.carried("Det", a, out.dtype)], out.shape)
