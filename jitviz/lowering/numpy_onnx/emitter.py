"""Adding ONNX nodes, in the dtypes that ONNX Runtime has kernels for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from jitviz.lowering.translation import OPSET

Shape = tuple[Any, ...]  # None is a length that depends on the data

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_ONNX_NAMES = {"float32": "float", "float64": "double"}
# The only loss is in the last resort for each kind: 64 bits, where no kernel takes them.
_CARRIERS = {
    "b": ("uint8", "int32", "int64"),
    "u": ("int32", "int64"),
    "i": ("int32", "int64"),
    "f": ("float32",),
}


@dataclass(eq=False)
class Tensor:
    """A value of the model, or an array that is known already."""

    dtype: np.dtype
    shape: Shape
    value: ir.Value | None = None
    array: np.ndarray | None = None
    nonzero: "tuple[Tensor, int] | None" = None  # a mask, and the axis whose positions these are

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


Rule = Callable[..., Tensor]

# By op. A rule takes the emitter, the traced result's type, and the op's arguments.
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            RULES[name if name.startswith(("pure.", "scipy.")) else f"numpy.{name}"] = function
        return function

    return register


@cache
def _kernel_types() -> dict[str, set[str]]:
    types: dict[str, set[str]] = defaultdict(set)
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if (
            kernel.provider == "CPUExecutionProvider"
            and not kernel.domain
            and first <= OPSET <= last
        ):
            constraints = kernel.type_constraints
            types[kernel.op_name].update(constraints.get("T") or constraints.get("T1") or ())
    return types


def carrier(op: str, dtype: np.dtype) -> np.dtype:
    """The dtype in which to run `op` on arrays of `dtype`."""
    wider = [name for name in _CARRIERS[dtype.kind] if np.can_cast(dtype, name)]
    for name in (dtype.name, *wider, _CARRIERS[dtype.kind][-1]):
        if f"tensor({_ONNX_NAMES.get(name, name)})" in _kernel_types()[op] and name != "float16":
            return np.dtype(name)
    raise NotImplementedError(f"ONNX Runtime has no {op} for {dtype}")


def known(item: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(item, dtype)
    return Tensor(array.dtype, array.shape, array=array)


def integers(items: Any) -> Tensor:
    return known(items, INT64)


def tensor_of(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    tensor = known(item)
    if type(item) is int and tensor.dtype == object:  # past 64 bits, so its partner is a float
        return known(float(item))
    if tensor.dtype.kind not in "biuf":
        raise NotImplementedError("an argument is neither an array nor a real number")
    return tensor


def broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    rank = max(tensor.ndim for tensor in tensors)
    columns = zip(*((1,) * (rank - tensor.ndim) + tensor.shape for tensor in tensors), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)


class Emitter:
    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="numpy")
        self._count = 0
        self._small: dict[tuple[Any, ...], ir.Value] = {}

    def _value(self, dtype: np.dtype, shape: Shape) -> ir.Value:
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise NotImplementedError(f"ONNX Runtime cannot compute in {dtype}")
        self._count += 1
        kind = ir.TensorType(ir.DataType.from_numpy(dtype))
        return ir.Value(name=f"v{self._count}", type=kind, shape=ir.Shape(shape))

    def input(self, dtype: np.dtype, shape: Shape) -> Tensor:
        self.graph.inputs.append(self._value(dtype, shape))
        return Tensor(dtype, shape, self.graph.inputs[-1])

    def value_of(self, tensor: Tensor) -> ir.Value:
        """A known array becomes an initializer when it is first needed."""
        if tensor.value is None:
            array = tensor.array
            assert array is not None
            key = (array.dtype, array.shape, array.tobytes() if array.size <= 8 else id(tensor))
            tensor.value = self._small.get(key)
            if tensor.value is None:
                value = tensor.value = self._value(tensor.dtype, tensor.shape)
                value.const_value = ir.Tensor(np.asarray(array, order="C"), name=value.name)
                self.graph.register_initializer(value)
                if array.size <= 8:
                    self._small[key] = value
        return tensor.value

    def outputs(
        self,
        op: str,
        inputs: Sequence[Tensor],
        types: Sequence[tuple[np.dtype, Shape]],
        **options: Any,
    ) -> list[Tensor]:
        values = [self._value(*item) for item in types]
        operands = [self.value_of(tensor) for tensor in inputs]
        self.graph.append(ir.node(op, operands, options, outputs=values, name=f"n{self._count}"))
        return [Tensor(*item, value) for item, value in zip(types, values, strict=True)]

    def node(
        self, op: str, inputs: Sequence[Tensor], shape: Shape, dtype: Any = None, **options: Any
    ) -> Tensor:
        dtype = inputs[0].dtype if dtype is None else dtype
        return self.outputs(op, inputs, [(dtype, shape)], **options)[0]

    def cast(self, item: Any, dtype: Any) -> Tensor:
        tensor, dtype = tensor_of(item), np.dtype(dtype)
        if tensor.dtype == dtype:
            return tensor
        if tensor.array is not None:
            return known(tensor.array.astype(dtype))
        return self.node(
            "Cast", [tensor], tensor.shape, dtype, to=ir.DataType.from_numpy(dtype).value
        )

    def apply(
        self, op: str, dtype: np.dtype, *items: Any, gives: Any = None, **options: Any
    ) -> Tensor:
        """An elementwise op on `items` as `dtype`."""
        tensors = [self.cast(self.cast(item, dtype), carrier(op, dtype)) for item in items]
        result = self.node(op, tensors, broadcast_shape(tensors), gives, **options)
        return self.cast(result, gives or dtype)

    def logic(self, op: str, *items: Any) -> Tensor:
        tensors = [self.cast(item, BOOL) for item in items]
        return self.node(op, tensors, broadcast_shape(tensors))

    def where(self, condition: Any, a: Any, b: Any, dtype: np.dtype) -> Tensor:
        choices = [self.cast(self.cast(item, dtype), carrier("Where", dtype)) for item in (a, b)]
        tensors = [self.cast(condition, BOOL), *choices]
        return self.cast(
            self.node("Where", tensors, broadcast_shape(tensors), choices[0].dtype), dtype
        )

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        lengths = [-1 if length is None else length for length in shape]
        if tensor.array is not None:
            return known(tensor.array.reshape(lengths))
        options = {"allowzero": 1} if 0 in shape else {}
        return self.node("Reshape", [tensor, integers(lengths)], shape, **options)

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return tensor
        if tensor.array is not None:
            return known(tensor.array.transpose(order))
        return self.node(
            "Transpose", [tensor], tuple(tensor.shape[at] for at in order), perm=list(order)
        )

    def broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return self.node("Expand", [tensor, integers(shape)], shape)

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        tensors = [tensor for tensor in tensors if tensor.shape[axis]] or tensors[:1]
        shape = list(tensors[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
        return (
            tensors[0]
            if len(tensors) == 1
            else self.node("Concat", tensors, tuple(shape), axis=axis)
        )
