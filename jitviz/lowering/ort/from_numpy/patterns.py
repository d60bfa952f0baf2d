"""Softmax and GELU, as NumPy code spells them, in one kernel each. A session finds neither.

They are for lazy steps. A lowered module keeps the parts, since fp16 must overflow between them.
"""

import math

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial
from onnx_ir.passes import common as passes

_INSIDE_GELU = math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715])
_CONSTANTS_AGREE = 3e-7  # a few roundings of float32
_DEEPEST = 6  # levels of a formula


def fuse(model: ir.Model) -> None:
    """The old nodes stay only if they have other readers."""
    for node in list(model.graph):
        result = node.outputs[0]
        if result.dtype == ir.DataType.FLOAT and (fused := _softmax(result) or _gelu(result)):
            made = fused.outputs[0]
            made.name, made.type, made.shape = f"{result.name}_fused", result.type, result.shape
            model.graph.insert_after(node, fused)
            result.replace_all_uses_with(made)
    passes.RemoveUnusedNodesPass()(model)


def _operands(value: ir.Value, op_type: str) -> list[ir.Value]:
    node = value.producer()
    return [item for item in node.inputs if item] if node and node.op_type == op_type else []


def _number(value: ir.Value) -> float | None:
    constant = value.const_value
    return None if constant is None or constant.shape.rank() else float(constant.numpy())


def _row_reduction(value: ir.Value, op_type: str) -> ir.Value | None:
    """What `value` reduces along the last axis alone, if it keeps that axis."""
    match _operands(value, op_type):
        case [x, axes] if axes.const_value is not None and x.shape and value.shape:
            along_rows = axes.const_value.numpy().tolist() == [-1]
            return x if along_rows and x.shape.rank() == value.shape.rank() else None
    return None


def _softmax(result: ir.Value) -> ir.Node | None:
    match _operands(result, "Div"):
        case [powers, total] if _row_reduction(total, "ReduceSum") is powers:
            for shifted in _operands(powers, "Exp"):
                match _operands(shifted, "Sub"):
                    # NumPy's `max` is a choice between NaN and ONNX's.
                    case [x, largest] if choices := _operands(largest, "Where"):
                        is_max = _row_reduction(choices[2], "ReduceMax") is x
                        if is_max and math.isnan(_number(choices[1]) or 0):
                            return ir.node("Softmax", [x])
    return None


def _gelu(result: ir.Value) -> ir.Node | None:
    """A half, x and `1 + tanh(...)`, multiplied in any order."""
    outer = _operands(result, "Mul")
    for product, last in (outer, outer[::-1]) if outer else ():
        factors = [*_operands(product, "Mul"), last]
        arrays = [factor for factor in factors if _number(factor) != 0.5]
        if (len(factors), len(arrays)) != (3, 2):
            continue
        for x, gate in (arrays, arrays[::-1]):
            terms = _operands(gate, "Add")
            inside = [item for term in terms for item in _operands(term, "Tanh")]
            if 1 in map(_number, terms) and inside and _is_inside_gelu(inside[0], x):
                return ir.node("Gelu", [x], {"approximate": "tanh"})
    return None


def _is_inside_gelu(value: ir.Value, x: ir.Value) -> bool:
    found = _polynomial(value, x, _DEEPEST)
    if found is None or found.degree() != 3:
        return False
    return np.allclose(found.coef, _INSIDE_GELU, rtol=_CONSTANTS_AGREE, atol=0)


def _polynomial(value: ir.Value, x: ir.Value, depth: int) -> Polynomial | None:
    if value is x:
        return Polynomial([0, 1])
    if (number := _number(value)) is not None:
        return Polynomial([number])
    for op_type in ("Add", "Mul", "Pow") if depth else ():
        match [_polynomial(item, x, depth - 1) for item in _operands(value, op_type)]:
            case [Polynomial() as a, Polynomial() as b] if op_type != "Pow":
                return a + b if op_type == "Add" else a * b
            case [Polynomial() as a, Polynomial() as b] if b.coef.tolist() in ([2], [3]):
                return a ** int(b.coef[0])
    return None
