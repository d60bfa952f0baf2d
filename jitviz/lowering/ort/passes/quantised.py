"""The parts of a model that were quantised before it came, and that every precision leaves alone.

In fp16 their scales would underflow and their integer sums overflow, and a session would no
longer find the groups that it has integer kernels for.
"""

import re

from onnx import TensorProto

from jitviz.lowering.ort.graph.net import MOVERS, Net, Op

_WORKS_ON_INTEGERS = re.compile(
    r"uantizeLinear|DynamicQuantize|Integer|^Q(Linear|Gemm|Attention|Embed)"
)
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def already_quantised(net: Net) -> set[Op]:
    found = {op for op in net.ops if _WORKS_ON_INTEGERS.search(op.op_type)}
    return found and found | _rescaling(net) | _between_conversions(net)


def _rescaling(net: Net) -> set[Op]:
    """What multiplies the scales, and then an integer product's sums by them."""
    sums: set[str] = set()
    scales: set[str] = set()
    found = set()
    for op in net.ops:
        if op.op_type in ("MatMulInteger", "ConvInteger"):
            sums.update(op.outputs)
        elif op.op_type == "DynamicQuantizeLinear":
            scales.add(op.outputs[1])
        elif not sums.isdisjoint(op.inputs):
            found.add(op)
            if op.op_type in (*MOVERS, "Add", "Cast"):
                sums.update(op.outputs)
        elif not scales.isdisjoint(op.inputs):
            found.add(op)
            if all(name in scales or name in net.weights for name in op.reads):
                scales.update(op.outputs)
    return found


def _between_conversions(net: Net) -> set[Op]:
    """The ops that read only dequantised values, and multiply them or are quantised again."""
    readers: dict[str, list[Op]] = {}
    for op in net.ops:
        for name in op.reads:
            readers.setdefault(name, []).append(op)

    def is_quantised_next(op: Op) -> bool:
        after = [reader for name in op.outputs for reader in readers.get(name, ())]
        return bool(after) and all(
            item.op_type == "QuantizeLinear"
            or (item.op_type in ("Relu", "Clip") and is_quantised_next(item))
            for item in after
        )

    coarse: set[str] = set()
    found = set()
    for op in net.ops:
        floats = [n for n in op.reads if net.types.get(n) in _FLOATS and n not in net.weights]
        if op.op_type == "DequantizeLinear":
            coarse.update(op.outputs)
        elif floats and coarse.issuperset(floats):
            if op.op_type in MOVERS or is_quantised_next(op):
                found.add(op)
                coarse.update(op.outputs)
            elif op.op_type in _PRODUCTS and coarse.issuperset(op.inputs[:2]):
                found.add(op)
    return found
