"""The precision of each op of an optimised graph, by what runs and not by what was asked for."""

from dataclasses import replace

from onnx import TensorProto

from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, dtype_name, element_type

_INT8_MARKS = ("QLinear", "QGemm", "QAttention", "Integer", "uantizeLinear", "DynamicQuantize")
# These stand between conversions where the session has no int8 kernel to put in their place.
_ONLY_FLOAT = frozenset(
    {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "Relu", "Clip"}
)
_WIDEST_FIRST = (TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.BFLOAT16, TensorProto.FLOAT16)


def as_they_run(ops: list[Op], net: Net) -> list[Op]:
    """An op may have lost the conversions around it and work on int8 itself, or have kept them."""
    quantised: set[str] = set()
    marked = []
    for op in ops:
        moves_int8 = op.op_type in (*MOVERS, "MaxPool") and op.inputs[0] in quantised
        if moves_int8 or op.op_type.startswith(("QuantizeLinear", "QLinear")):
            quantised.update(op.outputs)
        precision = op.precision
        if moves_int8 or any(mark in op.op_type for mark in _INT8_MARKS):
            precision = "int8"
        elif op.op_type == "MatMulNBits":
            precision = f"int{op.attribute('bits', 4)}-weights"
        elif precision == "int8" and op.op_type in _ONLY_FLOAT:
            precision = "fp32"
        elif precision == "fp16" and _element_of(op, net) not in _WIDEST_FIRST:
            precision = "fp32"  # as in any module, for what is left as it was traced
        marked.append(replace(op, precision=precision))
    return marked


def arithmetic_of(op: Op, net: Net) -> str:
    """The dtype that it computes in."""
    return "int8" if op.precision == "int8" else dtype_name(_element_of(op, net))


def _element_of(op: Op, net: Net) -> int:
    """Values that no type is known for were made by rounding or by the session, in float32."""

    def element(name: str) -> int:
        if name in net.weights:
            return element_type(net.weights[name].dtype)
        return net.types.get(name, TensorProto.FLOAT)

    if op.holds_graphs:
        return TensorProto.FLOAT  # whatever passes its border, its body may hold floats
    found = [element(name) for name in (*op.inputs, *op.outputs) if name]
    return next((kind for kind in _WIDEST_FIRST if kind in found), found[0])
