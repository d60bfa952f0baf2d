"""Python's arithmetic on sizes, in ONNX.

The exporter's own rounds a negative quotient up, and has float32 for Python's floats. Then
`int(0.7 * length)` is off by one at some lengths, which no check on a few of them would find.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnx_ir import DataType
from onnxscript import opset18

op: Any = opset18

Number = onnx_ir.Value | int | float
_EXACT = "jitviz_exact"  # the exporter wants a float in float32, so that holds the float64 too


def _is_float(x: Number) -> bool:
    return x.dtype is DataType.FLOAT if isinstance(x, onnx_ir.Value) else isinstance(x, float)


def _double(x: Number) -> onnx_ir.Value:
    if not isinstance(x, onnx_ir.Value):
        return op.Constant(value=onnx_ir.tensor(np.array(x, np.float64)))
    return x.meta[_EXACT] if _EXACT in x.meta else op.Cast(x, to=DataType.DOUBLE)


def _float(exact: onnx_ir.Value) -> onnx_ir.Value:
    single = op.Cast(exact, to=DataType.FLOAT)
    single.meta[_EXACT] = exact
    return single


def _arithmetic(name: str, *operands: Number) -> onnx_ir.Value:
    if name == "Div" or any(map(_is_float, operands)):
        return _float(getattr(op, name)(*map(_double, operands)))
    return getattr(op, name)(*operands)


def _power(base: Number, exponent: Number) -> onnx_ir.Value:
    exact = op.Pow(_double(base), _double(exponent))
    is_float = _is_float(base) or _is_float(exponent)
    return _float(exact) if is_float else op.Cast(op.Round(exact), to=DataType.INT64)


def _whole(name: str, x: Number) -> onnx_ir.Value:
    return op.Cast(getattr(op, name)(_double(x)), to=DataType.INT64)


def _formula(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The exporter reads a function's name, which a `partial` lacks."""
    bound = partial(function, name)
    return lambda *operands: bound(*operands)


FORMULAS: dict[Callable[..., Any], Callable[..., Any]] = {
    operator.add: _formula(_arithmetic, "Add"),
    operator.sub: _formula(_arithmetic, "Sub"),
    operator.mul: _formula(_arithmetic, "Mul"),
    operator.truediv: _formula(_arithmetic, "Div"),
    operator.neg: _formula(_arithmetic, "Neg"),
    operator.abs: _formula(_arithmetic, "Abs"),
    torch.sym_min: _formula(_arithmetic, "Min"),
    torch.sym_max: _formula(_arithmetic, "Max"),
    operator.floordiv: lambda a, b: op.Div(op.Sub(a, op.Mod(a, b)), b),
    operator.pow: _power,
    torch.sym_float: lambda x: _float(_double(x)),
    math.floor: _formula(_whole, "Floor"),
    math.ceil: _formula(_whole, "Ceil"),
    round: lambda x, digits=None: _whole("Round", x),  # a formula has no digits
    math.trunc: _formula(_whole, "Identity"),
}
