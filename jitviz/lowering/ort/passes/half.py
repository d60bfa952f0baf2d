"""fp16: for a device, or simulated by casts, since the CPU provider would compute in fp32.

A float value has up to two forms. The one of its declared type keeps its name, so a net's inputs,
outputs and bodies are as they were, and the other is made when an op first reads it.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from jitviz.lowering.core.accuracy import to_half
from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, Role, all_ops
from jitviz.lowering.ort.graph.schemas import Formal, signature_of
from jitviz.lowering.ort.passes.quantised import already_quantised
from jitviz.lowering.ort.passes.rewriter import Rewriter

_WIDE, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_FLOATS = (_WIDE, _HALF, TensorProto.DOUBLE, TensorProto.BFLOAT16)
# Rounding commutes with a ReLU, so it can wait until after one, and the two still fuse.
_FUSE_WITH_RELU = ("Conv", "Gemm")


class _Places(NamedTuple):
    """The inputs that an op takes in either form, and the outputs that then follow suit."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


def has_halves(net: Net) -> bool:
    return _HALF in net.types.values()


def widened(net: Net) -> Net:
    """Computing in fp32 wherever it was in fp16."""
    everything = frozenset(handle for op in all_ops(net.ops) for handle in op.handles)
    return Halving(net, everything, {}, real=True).build() if has_halves(net) else net


@dataclass(eq=False)
class Halving:
    """Builds one fp16 variant of a graph. A kept op is in fp32, even if it was declared in fp16."""

    net: Net
    keep: frozenset[int]
    rounded: dict[str, np.ndarray]  # a cache of weights, which the simulated variants share
    real: bool
    only_declared: bool = False  # what was declared in fp32 stays so

    def __post_init__(self) -> None:
        self._new = Rewriter(self.net)
        self._sources = dict(self.net.sources)
        self._readers = self.net.sole_readers()
        self._kept = {op for op in self.net.ops if not self.keep.isdisjoint(op.handles)}
        self._forms: dict[str, set[int]] = {}  # those that exist, if not just the declared one
        self._makers: dict[str, Op] = {}
        self._precise: set[str] = set()  # they hold more than fp16 can
        self._coarse: dict[str, str] = {}  # the name of each value that is rounded, in fp32

    def build(self) -> Net:
        quantised = already_quantised(self.net)
        for op in self.net.ops:
            places = None if op in quantised else self._places(op)
            if places is None:
                self._add_as_written(op)
            elif self._stays_precise(op):
                self._add_precise(op, places)
            else:
                self._add_low(replace(op, precision="fp16"), places)
        for name in self.net.outputs:
            if name in self._makers:
                self._declared(name, None)
        return replace(self._new.net(), sources=self._sources).pruned()

    def _type(self, name: str) -> int | None:
        return self.net.types.get(name)

    def _is_lowered(self, name: str) -> bool:
        return self._type(name) == _HALF or (self._type(name) == _WIDE and not self.only_declared)

    def _has_half(self, op: Op) -> bool:
        return _HALF in map(self._type, (*op.inputs, *op.outputs))

    def _stays_precise(self, op: Op) -> bool:
        """Moving data loses nothing, so it goes on in the precision that it came in."""
        if op in self._kept or (self.only_declared and not self._has_half(op)):
            return True
        moves = op.op_type in MOVERS or (op.op_type == "Cast" and self._type(op.inputs[0]) == _HALF)
        return moves and op.inputs[0] in self._precise

    def _add_as_written(self, op: Op) -> None:
        op = replace(op, precision="fp16") if self._has_half(op) else op
        for name in op.reads:
            self._declared(name, op)
        self._new.ops.append(op)

    def _add_precise(self, op: Op, places: _Places) -> None:
        if op.op_type == "Cast" and self._has_half(op):
            is_float = (self._type(name) in (_WIDE, _HALF) for name in (*op.inputs, *op.outputs))
            places = _Places(*(frozenset([0] if answer else []) for answer in is_float))
            op = op.with_attribute("to", _WIDE) if places.outputs else op
        inputs = [
            self._form(name, _WIDE, op) if at in places.inputs else self._declared(name, op)
            for at, name in enumerate(op.inputs)
        ]
        outputs = [
            self._made(name, _WIDE, op) if at in places.outputs else name
            for at, name in enumerate(op.outputs)
        ]
        self._new.ops.append(replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
        self._precise.update(op.outputs)

    def _add_low(self, op: Op, places: _Places) -> None:
        # ONNX Runtime loads an fp16 scatter that reduces, and then fails on it.
        if self.real and op.attribute("reduction", b"none") != b"none":
            places = _Places()
        inputs = [
            self._low(name, op)
            if at in places.inputs and self._is_lowered(name)
            else self._declared(name, op)
            for at, name in enumerate(op.inputs)
        ]
        is_exact = not self.real and (op.op_type in MOVERS or self._rounds_later(op))
        outputs, raw = list(op.outputs), []
        for at, name in enumerate(op.outputs):
            if not self._is_lowered(name):
                continue
            element = (_HALF if self.real else _WIDE) if at in places.outputs else self._type(name)
            if element == _HALF or is_exact:
                outputs[at] = self._made(name, element or _WIDE, op)
            else:
                outputs[at] = f"{name}_raw"
                self._new.types[outputs[at]] = _WIDE
                raw.append(name)
        self._new.ops.append(replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
        for name in raw:
            self._cast(f"{name}_raw", self._made(name, _HALF, op), _HALF, op, Role.AFTER)
        for name in filter(self._is_lowered, () if self.real else op.outputs):
            self._coarse[name] = self._form(name, _WIDE, op)

    def _rounds_later(self, op: Op) -> bool:
        reader = self._readers.get(op.outputs[0])
        fuses = op.op_type in _FUSE_WITH_RELU and reader is not None and reader.op_type == "Relu"
        return fuses and reader not in self._kept

    def _name(self, name: str, element: int) -> str:
        form = (
            name
            if element == self._type(name)
            else f"{name}_{'half' if element == _HALF else 'wide'}"
        )
        self._new.types[form] = element
        if element == _WIDE and name in self._sources:  # it is the form that later kernels read
            self._sources[form] = self._sources[name]
        return form

    def _made(self, name: str, element: int, maker: Op) -> str:
        self._forms[name], self._makers[name] = {element}, maker
        return self._name(name, element)

    def _declared(self, name: str, reader: Op | None) -> str:
        return self._form(name, self.net.types[name], reader) if name in self._makers else name

    def _form(self, name: str, element: int, reader: Op | None) -> str:
        forms = self._forms.setdefault(name, {self.net.types[name]})
        form = self._name(name, element)
        if element in forms:
            return form
        if name in self.net.weights:
            weight = self.net.weights[name]
            self._new.weights[form] = (
                to_half(weight, constant=True) if element == _HALF else self._rounded(name)
            )
        else:
            other, maker = self._name(name, *forms), self._makers.get(name)
            if reader and (maker is None or name in self._precise):
                self._cast(other, form, element, reader, Role.BEFORE)
            else:
                self._cast(other, form, element, self._makers[name], Role.AFTER)
        forms.add(element)
        return form

    def _low(self, name: str, reader: Op) -> str:
        """The name that an fp16 op reads for a value."""
        if self.real:
            return self._form(name, _HALF, reader)
        if name not in self._coarse:
            coarse = self._coarse[name] = f"{name}_rounded"
            self._new.types[coarse] = _WIDE
            if name in self.net.weights:
                self._new.weights[coarse] = self._rounded(name)
            else:
                self._cast(self._form(name, _HALF, reader), coarse, _WIDE, reader, Role.BEFORE)
        return self._coarse[name]

    def _rounded(self, name: str) -> np.ndarray:
        if name not in self.rounded:
            self.rounded[name] = to_half(self.net.weights[name], constant=True).astype(np.float32)
        return self.rounded[name]

    def _cast(self, name: str, output: str, to: int, served: Op, role: Role) -> str:
        return self._new.emit(served, "Cast", [name], output, role, to=to)

    def _places(self, op: Op) -> _Places | None:
        """None for an op that no device could run in fp16, or whose types are not known."""
        signature = signature_of(op, self.net.opsets)
        is_typed = all(name in self.net.types for name in op.outputs if name)
        # Classical models hold their numbers in attributes.
        is_fixed = op.holds_graphs or op.op_type == "BitCast" or op.domain == "ai.onnx.ml"
        if signature is None or is_fixed or not is_typed:
            return None
        inputs = {
            at: formal.constraint
            for at, formal in enumerate(signature.inputs)
            if self._type(op.inputs[at]) in (_WIDE, _HALF) and _takes_both(formal)
        }
        floats = [at for at, name in enumerate(op.outputs) if self._type(name) in (_WIDE, _HALF)]
        outputs = [at for at in floats if signature.outputs[at].constraint in inputs.values()]
        if floats and floats[0] not in outputs:  # an attribute sets its type, or nothing can
            is_moved = any(name and name not in self.net.types for name in op.inputs)
            return _Places() if _takes_both(signature.outputs[floats[0]]) and not is_moved else None
        if not inputs and any(self._type(name) in _FLOATS for name in (*op.inputs, *op.outputs)):
            return None
        return _Places(frozenset(inputs), frozenset(outputs))


def _takes_both(formal: Formal) -> bool:
    return {"tensor(float)", "tensor(float16)"} <= formal.types
