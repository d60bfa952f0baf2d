"""int8, in ONNX's quantise-dequantise form. ONNX Runtime's quantiser works out each op's part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from jitviz.errors import LoweringError
from jitviz.lowering.ort.graph.net import MOVERS, Encoding, Net, Op, Role, described
from jitviz.lowering.ort.passes.int8_weights import SmallWeights, has_scale
from jitviz.lowering.ort.passes.rewriter import Rewriter

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_FIRST_OPSET, _FIRST_PER_CHANNEL_OPSET = 10, 13

_Parts = dict[str, "_Quantised"]  # of one op's inputs and its output, by name
# Runs a net on each calibration sample.
Calibrate = Callable[[Net], Iterable[Sequence[np.ndarray]]]


class _Quantised(NamedTuple):
    data: np.ndarray | None  # None for an activation
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None


class Quantising:
    """Makes the int8 variants of one net. They share one calibration and their weights.

    Matrix products give floats. A convolution gives int8, since only that has a kernel.
    """

    def __init__(self, net: Net, calibrate: Calibrate) -> None:
        if net.opsets[""] < _FIRST_OPSET:
            raise LoweringError(f"int8 needs ONNX opset {_FIRST_OPSET}, not {net.opsets['']}")
        self.net = net
        self._readers = net.sole_readers()
        self._products = {op for op in net.ops if self._is_product(op)}
        # Left as kept ops are, so that a session does not quantise them either.
        self._unscalable = {
            op
            for op in self._products
            if not all(has_scale(net.weights[name]) for name in op.inputs if name in net.weights)
        }
        self._products -= self._unscalable
        self._parts: dict[tuple[Op, str], _Parts] = {}
        self._others = SmallWeights(unsigned=True)
        names = [name for op in self._products for name in op.inputs[:2] if name not in net.weights]
        for op in self._products:
            if op.op_type == "Conv":
                names += [*op.outputs, *(self._activation_after(op) or op).outputs]
        self._ranges = _ranges(replace(net, outputs=sorted(set(names))), calibrate)

    def _is_product(self, op: Op) -> bool:
        if op.op_type not in _PRODUCTS or self.net.types.get(op.inputs[0]) != TensorProto.FLOAT:
            return False
        return op.op_type != "Conv" or all(n in self.net.weights for n in op.inputs[1:] if n)

    def _activation_after(self, conv: Op) -> Op | None:
        reader = self._readers.get(conv.outputs[0])
        clamps = reader and reader.op_type in ("Relu", "Clip")
        return reader if clamps and reader and reader.inputs[0] == conv.outputs[0] else None

    def variant(self, keep: frozenset[int]) -> Net:
        new = Rewriter(self.net)
        encodings: dict[str, Encoding] = {}
        dequantised: dict[str, str] = {}  # the name that an int8 op reads for an activation
        endings: dict[Op, _Quantised] = {}  # ops that finish a convolution
        fusable: set[str] = set()  # the session sees these come out of a DequantizeLinear
        kept = {op for op in self.net.ops if not keep.isdisjoint(op.handles)} | self._unscalable
        precise = {name for op in kept for name in op.outputs}
        for op in self.net.ops:
            changed = op
            if op in self._products and op not in kept:
                after = self._activation_after(op) if op.op_type == "Conv" else None
                last = after if after and after not in kept else op
                parts = self._parts_of(op, last.outputs[0])
                if op.op_type == "Conv":
                    endings[last] = parts[op.outputs[0]]
                low = replace(op, precision="int8")
                changed = replace(low, inputs=tuple(_read(new, low, parts, dequantised, precise)))
            elif op in kept:
                changed = replace(op, inputs=tuple(_shielded(new, op, fusable)))
            elif op.op_type in (*MOVERS, "MaxPool") and op.inputs[0] in fusable:
                fusable.update(op.outputs)
            if op not in endings:
                new.ops.append(changed)
                continue
            name, part = op.outputs[0], endings[op]
            op = replace(changed, outputs=(f"{name}_raw",), precision="int8")
            new.ops.append(op)
            dequantised[name] = _round_trip(new, op, op.outputs[0], name, part)
            encodings[f"{name}_int8"] = Encoding(name, part.scale, part.zero_point)
            fusable.add(name)
        return self._others.applied(replace(new.net(), encodings=encodings), keep)

    def _parts_of(self, op: Op, last: str) -> _Parts:
        """The output takes the range of `last`, which may come after a ReLU."""
        if (op, last) not in self._parts:
            ranges = {name: self._ranges[name] for name in op.inputs[:2] if name in self._ranges}
            if op.op_type == "Conv":
                ranges[op.outputs[0]] = self._ranges[last]
            self._parts[op, last] = _quantise(self.net, op, ranges)
        return self._parts[op, last]


def _ranges(net: Net, calibrate: Calibrate) -> dict[str, TensorData]:
    low, high = np.zeros((2, len(net.outputs)), np.float32)
    for arrays in calibrate(net.pruned()) if net.outputs else ():
        for at, array in enumerate(arrays):
            finite = np.isfinite(array)
            low[at] = array.min(initial=low[at], where=finite)
            high[at] = array.max(initial=high[at], where=finite)
    ranges = [TensorData(lowest=low[at, ...], highest=high[at, ...]) for at in range(len(low))]
    return dict(zip(net.outputs, ranges, strict=True))


def _quantise(net: Net, op: Op, ranges: Mapping[str, TensorData]) -> _Parts:
    """Give the quantiser a model of this op alone, and read back what it put around it."""
    weights = net.weights
    inputs = [name for name in op.inputs if name]
    weight = weights.get(inputs[1])
    if op.op_type == "Gemm" and not _has_plain_bias(op, weights):
        del inputs[2:]
    given = [described(name, np.float32) for name in dict.fromkeys(inputs) if name not in weights]
    alone = net.part([replace(op, inputs=tuple(inputs))], given, [])
    model = replace(alone, opsets={"": net.opsets[""]}).model([described(op.outputs[0], "float32")])
    add_infer_metadata(model)
    has_channels = weight is not None and (op.op_type == "Conv" or weight.ndim == 2)
    per_channel = has_channels and net.opsets[""] >= _FIRST_PER_CHANNEL_OPSET
    quantiser = QDQQuantizer(
        model,
        per_channel=per_channel and inputs[0] not in weights,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=ranges,
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[op.op_type],
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
    )
    made = quantiser.quantize_model().graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in made.initializer}
    nodes = {node.output[0]: Op.of(node) for node in made.node}
    product = next(node for node in nodes.values() if node.op_type == op.op_type)
    parts = {}
    for name, read in zip([*inputs, op.outputs[0]], [*product.inputs, op.outputs[0]], strict=True):
        if read in nodes and nodes[read].op_type == "DequantizeLinear":
            data, scale, zero_point = nodes[read].inputs
            axis = nodes[read].attribute("axis")
            parts[name] = _Quantised(arrays.get(data), arrays[scale], arrays[zero_point], axis)
    return {name: _unsigned(part) for name, part in parts.items()}


def _unsigned(part: _Quantised) -> _Quantised:
    """The same weights, stored as uint8 around a zero point of 128.

    Without VNNI, x86 kernels add pairs of uint8 × int8 products in 16 bits, and saturate.
    Their uint8 × uint8 kernels are exact. The quantiser can make uint8 weights itself, but
    then gives an all-zero channel another zero point, which QLinearConv refuses.
    """
    if part.data is None or part.data.dtype != np.int8:
        return part
    signed = part.data, part.zero_point
    data, zero_point = (np.asarray(array.astype(np.int16) + 128, np.uint8) for array in signed)
    return part._replace(data=data, zero_point=zero_point)


def _has_plain_bias(gemm: Op, weights: Mapping[str, np.ndarray]) -> bool:
    if not all(name in weights for name in (*gemm.inputs, "")[1:3]):
        return False
    columns = weights[gemm.inputs[1]].shape[0 if gemm.attribute("transB") else 1]
    unscaled = gemm.attribute("alpha", 1) == gemm.attribute("beta", 1) == 1
    return unscaled and weights[gemm.inputs[2]].shape == (columns,)


def _read(
    new: Rewriter, op: Op, parts: _Parts, dequantised: dict[str, str], precise: set[str]
) -> Iterable[str]:
    for at, name in enumerate(op.inputs):
        part = parts.get(name)
        if part is None:
            yield name
        elif part.data is not None:
            own = f"{op.outputs[0]}_weight{at}"
            new.weights[f"{own}_int8"] = part.data
            inputs = [f"{own}_int8", *_parameters(new, own, part)]
            axis = {} if part.axis is None else {"axis": part.axis}
            yield new.emit(op, "DequantizeLinear", inputs, own, Role.CONVERTS, **axis)
        else:
            if name not in dequantised:
                fenced = _fence(new, op, name, f"{name}_fenced") if name in precise else name
                dequantised[name] = _round_trip(new, op, fenced, f"{name}_coarse", part)
            yield dequantised[name]


def _parameters(new: Rewriter, name: str, part: _Quantised) -> list[str]:
    names = [f"{name}_scale", f"{name}_zero"]
    new.weights.update(zip(names, (part.scale, part.zero_point), strict=True))
    return names


def _round_trip(new: Rewriter, served: Op, name: str, output: str, part: _Quantised) -> str:
    parameters = _parameters(new, output, part)
    low = new.emit(served, "QuantizeLinear", [name, *parameters], f"{output}_int8", Role.CONVERTS)
    return new.emit(served, "DequantizeLinear", [low, *parameters], output, Role.CONVERTS)


def _shielded(new: Rewriter, kept: Op, fusable: set[str]) -> Iterable[str]:
    for at, name in enumerate(kept.inputs):
        yield _fence(new, kept, name, f"{kept.outputs[0]}_float{at}") if name in fusable else name


def _fence(new: Rewriter, reader: Op, name: str, output: str) -> str:
    """A session pulls ops that touch a conversion into int8, whatever their weights.

    A sum of one term between them stops that, for whoever runs the exported model too.
    """
    return new.emit(reader, "Sum", [name], output, Role.BEFORE)
