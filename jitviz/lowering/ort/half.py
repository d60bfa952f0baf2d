"""fp16: for a device, or simulated by casts, since the CPU provider would compute in fp32."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto

from jitviz.lowering.accuracy import to_half
from jitviz.lowering.ort.net import MOVERS, Additions, Net, Op, Role

# Rounding commutes with a ReLU, so it can wait until after one, and the two still fuse.
_FUSE_WITH_RELU = ("Conv", "Gemm")


class Halving:
    """Makes the fp16 variants of one net. They share their rounded weights."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.rounded: dict[str, np.ndarray] = {}
        self.readers = net.sole_readers()

    def simulated(self, keep: frozenset[int]) -> Net:
        return _Variant(self, keep, real=False).build()

    def real(self, keep: frozenset[int]) -> Net:
        return _Variant(self, keep, real=True).build()


class _Variant:
    def __init__(self, halving: Halving, keep: frozenset[int], real: bool) -> None:
        self._halving = halving
        self._net = halving.net
        self._keep = keep
        self._real = real
        self._new = Additions(self._net)
        self._low: dict[str, str] = {}  # the name that an fp16 op reads for a value
        self._only_low: dict[str, Op] = {}  # values that have no fp32 form yet, and their makers
        self._precise: set[str] = set()  # made by kept ops

    def build(self) -> Net:
        for op in self._net.ops:
            # Moving data loses nothing, so it goes on in the precision that it came in.
            if self._is_kept(op) or (op.op_type in MOVERS and op.inputs[0] in self._precise):
                self._widen(op.reads)
                self._new.ops.append(op)
                self._precise.update(op.outputs)
            else:
                self._add_low(replace(op, precision="fp16"))
        self._widen(self._net.outputs)
        return replace(self._net, ops=self._new.ops, weights=self._new.weights).pruned()

    def _is_kept(self, op: Op) -> bool:
        return not self._keep.isdisjoint(op.handles)

    def _is_float(self, name: str) -> bool:
        return self._net.types.get(name) == TensorProto.FLOAT

    def _add_low(self, op: Op) -> None:
        positions = self._halvable_inputs(op)
        self._widen([name for at, name in enumerate(op.inputs) if at not in positions])
        self._widen([name for name in op.reads if name not in op.inputs])
        inputs = [self._read(n, op) if at in positions else n for at, n in enumerate(op.inputs)]
        floats = list(filter(self._is_float, op.outputs))
        native = self._real and bool(positions)
        exact = not self._real and (op.op_type in MOVERS or self._rounds_later(op))
        suffix = "" if exact else "_half" if native else "_raw"
        outputs = tuple(name + suffix if name in floats else name for name in op.outputs)
        self._new.ops.append(replace(op, inputs=tuple(inputs), outputs=outputs))
        for name in floats:
            if suffix == "_raw":
                self._cast(name + suffix, f"{name}_half", TensorProto.FLOAT16, op, Role.AFTER)
            self._low[name] = f"{name}_half" if self._real else name
            if not exact:
                self._only_low[name] = op
            if not self._real:
                self._widen([name])

    def _rounds_later(self, op: Op) -> bool:
        reader = self._halving.readers.get(op.outputs[0])
        fuses = op.op_type in _FUSE_WITH_RELU and reader is not None and reader.op_type == "Relu"
        return fuses and reader is not None and not self._is_kept(reader)

    def _read(self, name: str, reader: Op) -> str:
        if name not in self._low:
            half = f"{name}_half"
            if name in self._net.weights:
                self._new.weights[half] = self._weight(name)
            else:
                self._cast(name, half, TensorProto.FLOAT16, reader, Role.BEFORE)
                if not self._real:
                    half = self._cast(half, f"{half}_wide", TensorProto.FLOAT, reader, Role.BEFORE)
            self._low[name] = half
        return self._low[name]

    def _weight(self, name: str) -> np.ndarray:
        array, rounded = self._net.weights[name], self._halving.rounded
        if self._real:
            return to_half(array, constant=True)
        if name not in rounded:
            rounded[name] = to_half(array, constant=True).astype(np.float32)
        return rounded[name]

    def _widen(self, names: list[str]) -> None:
        for name in names:
            if maker := self._only_low.pop(name, None):
                self._cast(f"{name}_half", name, TensorProto.FLOAT, maker, Role.AFTER)

    def _cast(self, name: str, output: str, to: int, served: Op, role: Role) -> str:
        return self._new.add("Cast", [name], output, served, role, to=to)

    def _halvable_inputs(self, op: Op) -> set[int]:
        """The inputs to give in fp16. None, unless its float outputs then follow suit."""
        version = self._net.opsets.get(op.domain, 1)
        # ONNX Runtime loads an fp16 scatter that reduces, and then fails on it.
        if op.op_type in ("If", "Loop", "Scan") or op.attribute("reduction", b"none") != b"none":
            return set()
        if not onnx.defs.has(op.op_type, version, op.domain):
            return set()
        schema = onnx.defs.get_schema(op.op_type, version, op.domain)
        constraints = {}
        for at, name in enumerate(op.inputs):
            formal = schema.inputs[min(at, len(schema.inputs) - 1)]
            if self._is_float(name) and "tensor(float16)" in formal.types:
                constraints[at] = formal.type_str
        for at, name in enumerate(op.outputs):
            formal = schema.outputs[min(at, len(schema.outputs) - 1)]
            follows = formal.type_str in constraints.values()
            if name and (name not in self._net.types or self._is_float(name) != follows):
                return set()
        return set(constraints)
