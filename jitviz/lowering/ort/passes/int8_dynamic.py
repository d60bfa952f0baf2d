"""int8 with no calibration: each product finds the range of its input at each call."""

from dataclasses import replace
from math import prod

import numpy as np
from onnx import TensorProto, helper

from jitviz.errors import LoweringError
from jitviz.lowering.ort.graph.net import Net, Op, Role
from jitviz.lowering.ort.graph.sharing import repeated_weights
from jitviz.lowering.ort.passes.int8_weights import (
    Rounded,
    SmallWeights,
    can_round,
    part,
    rounded,
    stored,
)
from jitviz.lowering.ort.passes.rewriter import Rewriter

_FIRST_OPSET = 11  # that has DynamicQuantizeLinear
# Without VNNI, x86 adds two uint8 × int8 products in 16 bits, and 2 × 255 × 64 just fits. Unsigned
# weights could have all 8 bits, but their kernels are slower on every x86 CPU.
PRODUCT_LEVELS = 64
_FLOAT = TensorProto.FLOAT

_Activation = tuple[str, str, str]  # the names of its data, scale and zero point


class DynamicQuantising:
    """Makes the int8-dynamic variants of one net, which share their rounded weights.

    A product of an activation and a matrix of weights runs in integers, in the standard ops that a
    session fuses into one kernel. Other weights are only stored in 8 bits.
    """

    def __init__(self, net: Net) -> None:
        self.net = net
        if net.opsets[""] < _FIRST_OPSET:
            fault = f"int8-dynamic needs ONNX opset {_FIRST_OPSET}, not {net.opsets['']}"
            raise LoweringError(fault)
        self._products = {op for op in net.ops if self._is_product(op)}
        self._rounded: dict[tuple[str, bool], Rounded] = {}
        # A table that is tied to a product's weight is rounded alike, so a file holds it once.
        repeats = repeated_weights(net.weights)
        first = {name: repeats[name].of if name in repeats else name for name in net.weights}
        multiplied = {first[op.inputs[1]] for op in self._products}
        tied = [name for name in net.weights if first[name] in multiplied]
        self._others = SmallWeights(levels=dict.fromkeys(tied, PRODUCT_LEVELS))

    def _is_product(self, op: Op) -> bool:
        if op.domain or op.op_type not in ("Gemm", "MatMul") or op.inputs[0] in self.net.weights:
            return False
        weight = self.net.weights.get(op.inputs[1])
        return weight is not None and weight.ndim == 2 and can_round(weight)

    def variant(self, keep: frozenset[int]) -> Net:
        new = Rewriter(self.net)
        activations: dict[tuple[str, bool], _Activation] = {}
        columns: dict[str, int] = {}  # of each integer product's result
        for op in self.net.ops:
            if op in self._products and keep.isdisjoint(op.handles):
                low = replace(op, precision="int8")
                key = (op.inputs[0], bool(op.attribute("transA")))
                activations[key] = activations.get(key) or self._activation(new, low)
                self._multiply(new, low, activations[key])
                weight = self.net.weights[op.inputs[1]]
                columns[op.outputs[0]] = weight.shape[0 if op.attribute("transB") else 1]
            elif self._passes_for_a_bias(op, columns):
                new.ops.append(replace(op, op_type="Sum"))
            else:
                new.ops.append(op)
        return self._others.applied(new.net(), keep)

    def _passes_for_a_bias(self, op: Op, columns: dict[str, int]) -> bool:
        """A session fuses the `Add` of any one row into the product, even if that broadcasts."""
        widths = [columns[name] for name in op.inputs if name in columns]
        if op.op_type != "Add" or not widths:
            return False
        shapes = [self.net.weights[name].shape for name in op.inputs if name in self.net.weights]
        return any(s and s != (*widths,) and prod(s) == s[-1] > 1 for s in shapes)

    def _element(self, op: Op) -> int:
        return helper.np_dtype_to_tensor_dtype(self.net.weights[op.inputs[1]].dtype)

    def _activation(self, new: Rewriter, op: Op) -> _Activation:
        name, stem = op.inputs[0], op.outputs[0]
        if self._element(op) != _FLOAT:
            name = part(new, op, "Cast", [name], _FLOAT, to=_FLOAT)
        if op.attribute("transA"):
            name = part(new, op, "Transpose", [name], _FLOAT, perm=[1, 0])
        names = (f"{stem}_input_int8", f"{stem}_input_scale", f"{stem}_input_zero")
        new.types.update(zip(names, (TensorProto.UINT8, _FLOAT, TensorProto.UINT8), strict=True))
        new.emit(op, "DynamicQuantizeLinear", [name], names[0], Role.CONVERTS)
        new.ops[-1] = replace(new.ops[-1], outputs=names)
        return names

    def _weight(self, new: Rewriter, op: Op) -> tuple[str, str]:
        """The names of the matrix, and of a scale for each of its columns."""
        name, is_transposed = key = op.inputs[1], bool(op.attribute("transB"))
        if key not in self._rounded:
            weight = self.net.weights[name]
            data, scale = rounded(weight.T if is_transposed else weight, (0,), PRODUCT_LEVELS)
            self._rounded[key] = Rounded(data, scale.ravel())
        stem, (data, scale) = f"{name}_{'rows' if is_transposed else 'columns'}", self._rounded[key]
        return stored(new, f"{stem}_int8", data), stored(new, f"{stem}_scale", scale)

    def _multiply(self, new: Rewriter, op: Op, activation: _Activation) -> None:
        (data, scale, zero_point), (weight, scales) = activation, self._weight(new, op)
        sums = part(new, op, "MatMulInteger", [data, weight, zero_point], TensorProto.INT32)
        floats = part(new, op, "Cast", [sums], _FLOAT, to=_FLOAT)
        result = part(
            new, op, "Mul", [floats, part(new, op, "Mul", [scale, scales], _FLOAT)], _FLOAT
        )
        # A session may fuse what follows into the next op, which does not make that op int8.
        rest, element = replace(op, precision="fp32"), self._element(op)
        result = _times(new, rest, result, "alpha", _FLOAT)
        if element != _FLOAT:
            result = part(new, rest, "Cast", [result], element, to=element)
        if any(op.inputs[2:]) and op.attribute("beta", 1):
            bias = _times(new, rest, op.inputs[2], "beta", element)
            part(new, rest, "Add", [result, bias], element)
        new.ops[-1] = replace(new.ops[-1], outputs=op.outputs)


def _times(new: Rewriter, gemm: Op, name: str, factor: str, element: int) -> str:
    if (number := gemm.attribute(factor, 1)) == 1:
        return name
    array = np.array(number, helper.tensor_dtype_to_np_dtype(element))
    return part(
        new, gemm, "Mul", [name, stored(new, f"{gemm.outputs[0]}_{factor}", array)], element
    )
