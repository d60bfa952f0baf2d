"""The precision of each op of an optimised graph, by what runs and not by what was asked for."""

import re
from dataclasses import replace

from onnx import TensorProto

from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, dtype_name, element_type

_INT8_MARKS = ("QLinear", "QGemm", "QAttention", "Integer", "uantizeLinear", "DynamicQuantize")
# These stand between conversions where the session has no int8 kernel to put in their place.
_ONLY_FLOAT = frozenset(
    {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "Relu", "Clip"}
)
_OTHER_WIDTHS = re.compile(r"int(2|4|16)$|float[48](?=_)")
_WIDEST_FIRST = (TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.BFLOAT16, TensorProto.FLOAT16)


def as_they_run(ops: list[Op], net: Net) -> list[Op]:
    """An op may have lost the conversions around it and work on int8 itself, or have kept them."""
    quantised: dict[str, str] = {}  # the precision of each such value
    marked = []
    for op in ops:
        is_moving = op.op_type in (*MOVERS, "MaxPool") and op.inputs[0] in quantised
        precision = op.precision
        if is_moving:
            precision = quantised[op.inputs[0]]
        elif op.op_type in ("QuantizeLinear", "DequantizeLinear"):
            precision = _converted_type(op, net)
        elif any(mark in op.op_type for mark in _INT8_MARKS):
            precision = "int8"
        elif op.op_type == "MatMulNBits":
            precision = f"int{op.attribute('bits', 4)}-weights"
        elif precision == "int8" and op.op_type in _ONLY_FLOAT:
            precision = "fp32"
        elif precision == "fp16" and _element_of(op, net) not in _WIDEST_FIRST:
            precision = "fp32"  # as in any module, for what is left as it was traced
        if is_moving or op.op_type.startswith(("QuantizeLinear", "QLinear")):
            quantised |= dict.fromkeys(op.outputs, precision)
        marked.append(replace(op, precision=precision))
    return marked


def _converted_type(op: Op, net: Net) -> str:
    """A published model may be quantised to another width, or to small floats."""
    data = op.outputs[0] if op.op_type == "QuantizeLinear" else op.inputs[0]
    dtypes = (dtype_name(_type_of(name, net)) for name in (data, *op.inputs[2:]))
    return next((found[0] for dtype in dtypes if (found := _OTHER_WIDTHS.search(dtype))), "int8")


def arithmetic_of(op: Op, net: Net) -> str:
    """The dtype that it computes in."""
    return "int8" if op.precision == "int8" else dtype_name(_element_of(op, net))


def _type_of(name: str, net: Net) -> int:
    """Values that no type is known for were made by rounding or by the session, in float32."""
    if name in net.weights:
        return element_type(net.weights[name].dtype)
    return net.types.get(name, TensorProto.FLOAT)


def _element_of(op: Op, net: Net) -> int:
    if op.holds_graphs:
        return TensorProto.FLOAT  # whatever passes its border, its body may hold floats
    found = [_type_of(name, net) for name in (*op.inputs, *op.outputs) if name]
    return next((kind for kind in _WIDEST_FIRST if kind in found), found[0])
