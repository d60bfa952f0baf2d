"""fp16: for a device, or simulated by casts, since the CPU provider would compute in fp32."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto

from jitviz.lowering.core.accuracy import to_half
from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, Role, formal_at
from jitviz.lowering.ort.passes.rewriter import Rewriter

# Rounding commutes with a ReLU, so it can wait until after one, and the two still fuse.
_FUSE_WITH_RELU = ("Conv", "Gemm")


@dataclass(eq=False)
class Halving:
    """Builds one fp16 variant of a net."""

    net: Net
    keep: frozenset[int]
    rounded: dict[str, np.ndarray]  # a cache of weights, which the simulated variants share
    real: bool

    def __post_init__(self) -> None:
        self._new = Rewriter(self.net)
        self._readers = self.net.sole_readers()
        self._kept = {op for op in self.net.ops if not self.keep.isdisjoint(op.handles)}
        self._low: dict[str, str] = {}  # the name that an fp16 op reads for a value
        self._only_low: dict[str, Op] = {}  # values that have no fp32 form yet, and their makers
        self._precise: set[str] = set()  # made by kept ops

    def build(self) -> Net:
        for op in self.net.ops:
            # Moving data loses nothing, so it goes on in the precision that it came in.
            if op in self._kept or (op.op_type in MOVERS and op.inputs[0] in self._precise):
                self._widen(op.reads)
                self._new.ops.append(op)
                self._precise.update(op.outputs)
            else:
                self._add_low(replace(op, precision="fp16"))
        self._widen(self.net.outputs)
        return self._new.net().pruned()

    def _is_float(self, name: str) -> bool:
        return self.net.types.get(name) == TensorProto.FLOAT

    def _add_low(self, op: Op) -> None:
        positions = self._halvable_inputs(op)
        self._widen([name for at, name in enumerate(op.inputs) if at not in positions])
        self._widen([name for name in op.reads if name not in op.inputs])
        inputs = [self._read(n, op) if at in positions else n for at, n in enumerate(op.inputs)]
        floats = list(filter(self._is_float, op.outputs))
        native = self.real and bool(positions)
        exact = not self.real and (op.op_type in MOVERS or self._rounds_later(op))
        suffix = "" if exact else "_half" if native else "_raw"
        outputs = tuple(name + suffix if name in floats else name for name in op.outputs)
        self._new.ops.append(replace(op, inputs=tuple(inputs), outputs=outputs))
        for name in floats:
            if suffix == "_raw":
                self._cast(name + suffix, f"{name}_half", TensorProto.FLOAT16, op, Role.AFTER)
            self._low[name] = f"{name}_half" if self.real else name
            if not exact:
                self._only_low[name] = op
            if not self.real:
                self._widen([name])

    def _rounds_later(self, op: Op) -> bool:
        reader = self._readers.get(op.outputs[0])
        fuses = op.op_type in _FUSE_WITH_RELU and reader is not None and reader.op_type == "Relu"
        return fuses and reader not in self._kept

    def _read(self, name: str, reader: Op) -> str:
        if name not in self._low:
            half = f"{name}_half"
            if name in self.net.weights:
                self._new.weights[half] = self._weight(name)
            else:
                self._cast(name, half, TensorProto.FLOAT16, reader, Role.BEFORE)
                if not self.real:
                    half = self._cast(half, f"{half}_wide", TensorProto.FLOAT, reader, Role.BEFORE)
            self._low[name] = half
        return self._low[name]

    def _weight(self, name: str) -> np.ndarray:
        if self.real:
            return to_half(self.net.weights[name], constant=True)
        if name not in self.rounded:
            self.rounded[name] = to_half(self.net.weights[name], constant=True).astype(np.float32)
        return self.rounded[name]

    def _widen(self, names: list[str]) -> None:
        for name in names:
            if maker := self._only_low.pop(name, None):
                self._cast(f"{name}_half", name, TensorProto.FLOAT, maker, Role.AFTER)

    def _cast(self, name: str, output: str, to: int, served: Op, role: Role) -> str:
        return self._new.emit(served, "Cast", [name], output, role, to=to)

    def _halvable_inputs(self, op: Op) -> set[int]:
        """The inputs to give in fp16. None, unless its float outputs then follow suit."""
        version = self.net.opsets.get(op.domain, 1)
        # ONNX Runtime loads an fp16 scatter that reduces, and then fails on it.
        if op.op_type in ("If", "Loop", "Scan") or op.attribute("reduction", b"none") != b"none":
            return set()
        if not onnx.defs.has(op.op_type, version, op.domain):
            return set()
        schema = onnx.defs.get_schema(op.op_type, version, op.domain)
        constraints = {}
        for at, name in enumerate(op.inputs):
            formal = formal_at(schema.inputs, at)
            if self._is_float(name) and "tensor(float16)" in formal.types:
                constraints[at] = formal.type_str
        for at, name in enumerate(op.outputs):
            follows = formal_at(schema.outputs, at).type_str in constraints.values()
            if name and (name not in self.net.types or self._is_float(name) != follows):
                return set()
        return set(constraints)
