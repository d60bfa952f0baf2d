"""Weights in 8 bits, for ops that do no integer arithmetic. Both int8 precisions use this."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from jitviz.lowering.core.backend import INT8_WEIGHTS
from jitviz.lowering.ort.graph.net import Net, Op, Role, element_type
from jitviz.lowering.ort.passes.rewriter import Rewriter

LEVELS = 127  # on each side of zero
_OFFSET = 128  # of unsigned weights
_MASK = 1e30  # a table of such numbers, or of NaN, has no useful scale
_FEWEST_FOR_A_SCALE = 4  # with fewer weights for each, the scales take what 8 bits save

Axes = tuple[int, ...]  # those along which one scale serves


def _all_but(axis: int) -> Callable[[int], Axes]:
    return lambda rank: tuple(other for other in range(rank) if other != axis)


def _along(axis: int) -> Callable[[int], Axes]:
    return lambda rank: (rank + axis,)


# By op type and input, the axes that the op sums over or hands out whole, given the weight's rank.
_WEIGHTS: dict[str, dict[int, Callable[[int], Axes]]] = {
    **{name: {1: _all_but(0)} for name in ("Conv", "FusedConv")},
    **{name: {0: _along(-1), 1: _along(-2)} for name in ("MatMul", "FusedMatMul", "Gemm")},
    **{name: {1: _along(-1), 2: _along(-1)} for name in ("LSTM", "GRU", "RNN")},
    **{name: {0: _along(-1)} for name in ("Gather", "GatherND")},
    "ConvTranspose": {1: _all_but(1)},
    "Einsum": {0: _along(-1), 1: _along(-1)},
    "EmbedLayerNormalization": {2: _along(-1), 3: _along(-1), 4: _along(-1)},
    "com.microsoft.Attention": {1: _along(-2)},
}


class Rounded(NamedTuple):
    """The weight is about `data * scale`."""

    data: np.ndarray
    scale: np.ndarray


def can_round(weight: np.ndarray | None) -> bool:
    if weight is None or weight.dtype not in (np.float32, np.float16) or not weight.size:
        return False
    return weight.ndim >= 2 and has_scale(weight)


def has_scale(weight: np.ndarray) -> bool:
    return -_MASK < float(weight.min(initial=0)) <= float(weight.max(initial=0)) < _MASK


def rounded(weight: np.ndarray, axes: Axes, levels: int) -> Rounded:
    weight = weight.astype(np.float32, copy=False)
    scale = np.abs(weight).max(axes, keepdims=True) / np.float32(levels)
    scale[scale < np.finfo(np.float32).tiny] = 1
    data = np.asarray(np.rint(weight / scale), np.int8, order="C")
    return Rounded(data, np.ascontiguousarray(scale))


def is_lookup(op: Op, net: Net) -> bool:
    """Whether it takes whole rows of a weight, as an embedding does."""
    table = net.weights.get(op.inputs[0]) if op.op_type == "Gather" else None
    return table is not None and table.ndim == 2 and op.attribute("axis", 0) in (0, -2)


def part(
    new: Rewriter, op: Op, op_type: str, inputs: list[str], gives: int, **settings: Any
) -> str:
    """A step of the quantised `op`, whose result has the element type `gives`."""
    name = f"{op.outputs[0]}_step{len(new.types)}"
    new.types[name] = gives
    return new.emit(op, op_type, inputs, name, Role.WORK, **settings)


def stored(new: Rewriter, name: str, array: np.ndarray) -> str:
    new.weights[name], new.types[name] = array, element_type(array.dtype)
    return name


@dataclass(eq=False)
class SmallWeights:
    """Rewrites the variants of one net, which share the rounded weights.

    A lookup takes its rows in 8 bits and scales only those. Any other weight is scaled by ops that
    a session runs once, on loading: its integer convolution is several times slower than fp32.
    """

    unsigned: bool = False  # as the static quantiser stores a product's, so that ties survive
    levels: dict[str, int] = field(default_factory=dict)  # for weights that must have fewer
    _rounded: dict[tuple[str, Axes], Rounded | None] = field(default_factory=dict)

    def applied(self, net: Net, keep: Collection[int]) -> Net:
        new = Rewriter(net)
        widened: dict[tuple[str, Axes], str] = {}
        for op in net.ops:
            found = {} if any(h in keep for h in op.handles) else self._weights_of(op, net)
            if not found:
                new.ops.append(op)
            elif is_lookup(op, net):
                self._look_up(new, replace(op, precision="int8"), found[0])
            else:
                low, inputs = replace(op, precision=INT8_WEIGHTS), list(op.inputs)
                for at, key in found.items():
                    widened[key] = inputs[at] = widened.get(key) or self._widen(new, low, key)
                new.ops.append(replace(low, inputs=tuple(inputs)))
        return new.net().pruned()

    def _weights_of(self, op: Op, net: Net) -> dict[int, tuple[str, Axes]]:
        places = _WEIGHTS.get(op.op_type) or _WEIGHTS.get(f"{op.domain}.{op.op_type}", {})
        found = {}
        for at, name in enumerate(op.inputs):
            if at in places and name in net.weights and net.weights[name].ndim >= 2:
                key = (name, places[at](net.weights[name].ndim))
                if key not in self._rounded:
                    self._rounded[key] = self._round(name, net.weights[name], key[1])
                if self._rounded[key]:
                    found[at] = key
        return found

    def _round(self, name: str, weight: np.ndarray, axes: Axes) -> Rounded | None:
        if not can_round(weight) or np.take(weight.shape, axes).prod() < _FEWEST_FOR_A_SCALE:
            return None
        data, scale = rounded(weight, axes, self.levels.get(name, LEVELS))
        return Rounded(data.view(np.uint8) ^ _OFFSET if self.unsigned else data, scale)

    def _stored(self, new: Rewriter, key: tuple[str, Axes]) -> tuple[str, str]:
        stem, found = f"{key[0]}_by{'_'.join(map(str, key[1]))}", self._rounded[key]
        assert found
        return stored(new, f"{stem}_int8", found.data), stored(new, f"{stem}_scale", found.scale)

    def _look_up(self, new: Rewriter, op: Op, key: tuple[str, Axes]) -> None:
        data, scale = self._stored(new, key)
        rows = part(new, op, "Gather", [data, op.inputs[1]], new.types[data])
        scales = part(new, op, "Gather", [scale, op.inputs[1]], TensorProto.FLOAT)
        self._scale(new, op, key[0], rows, scales)
        new.ops[-1] = replace(new.ops[-1], outputs=op.outputs)

    def _widen(self, new: Rewriter, op: Op, key: tuple[str, Axes]) -> str:
        return self._scale(new, op, key[0], *self._stored(new, key))

    def _scale(self, new: Rewriter, op: Op, weight: str, data: str, scale: str) -> str:
        single, wanted = TensorProto.FLOAT, element_type(new.weights[weight].dtype)
        result = part(new, op, "Cast", [data], single, to=single)
        if self.unsigned:
            offset = stored(new, f"{weight}_offset", np.array(_OFFSET, np.float32))
            result = part(new, op, "Sub", [result, offset], single)
        result = part(new, op, "Mul", [result, scale], single)
        return result if wanted == single else part(new, op, "Cast", [result], wanted, to=wanted)
