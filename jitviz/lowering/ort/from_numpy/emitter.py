"""Adding ONNX nodes, in the dtypes that ONNX Runtime has kernels for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from jitviz.ir import leaves_in
from jitviz.lowering.ort.translation import OPSET

Shape = tuple[Any, ...]  # None is a length that depends on the data
Type = tuple[np.dtype, Shape]

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
_ONNX_NAMES = {"float32": "float", "float64": "double"}
# By kind, the dtypes to try where an op has no kernel for the true one. The last of each is used
# even if it is narrower: float64 then runs in float32, and uint64 in int64.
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

    def shape_with(self, axis: int, *lengths: int | None) -> Shape:
        """Its shape, with these lengths in place of one axis."""
        return (*self.shape[:axis], *lengths, *self.shape[axis + 1 :])


Operand = Tensor | ArrayLike  # an argument of an op
Inputs = Sequence[Tensor]  # of an ONNX node
NumpyRule = Callable[..., Tensor]

# By op. A rule takes the emitter, the traced result's type, and the op's arguments.
RULES: dict[str, NumpyRule] = {}


def rule(*names: str) -> Callable[[NumpyRule], NumpyRule]:
    def register(function: NumpyRule) -> NumpyRule:
        for name in names:
            RULES[name if name.startswith(("pure.", "scipy.")) else f"numpy.{name}"] = function
        return function

    return register


@cache
def _kernel_types() -> dict[str, set[str]]:
    types: dict[str, set[str]] = defaultdict(set)
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        is_standard = not kernel.domain and first <= OPSET <= last
        if is_standard and kernel.provider == "CPUExecutionProvider":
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


def known(item: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    array = np.asarray(item, dtype)
    return Tensor(array.dtype, array.shape, array=array)


def integers(items: ArrayLike) -> Tensor:
    return known(items, INT64)


def tensor_of(item: Operand) -> Tensor:
    if isinstance(item, Tensor):
        return item
    tensor = known(item)
    if type(item) is int and tensor.dtype == object:  # past 64 bits, so its partner is a float
        return known(float(item))
    if tensor.dtype.kind not in "biuf":
        raise NotImplementedError("an argument is neither an array nor a real number")
    return tensor


def tensors_in(arguments: object) -> list[Tensor]:
    return [leaf for leaf in leaves_in(arguments) if isinstance(leaf, Tensor)]


def broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    rank = max(tensor.ndim for tensor in tensors)
    columns = zip(*((1,) * (rank - tensor.ndim) + tensor.shape for tensor in tensors), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)


class Emitter:
    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="numpy")
        self._count = 0
        self._small: dict[tuple[object, ...], ir.Value] = {}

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

    def outputs(self, op: str, inputs: Inputs, types: list[Type], **options: Any) -> list[Tensor]:
        values = [self._value(*item) for item in types]
        operands = [self.value_of(tensor) for tensor in inputs]
        self.graph.append(ir.node(op, operands, options, outputs=values, name=f"n{self._count}"))
        return [Tensor(*item, value) for item, value in zip(types, values, strict=True)]

    def node(
        self, op: str, inputs: Inputs, shape: Shape, dtype: np.dtype | None = None, **options: Any
    ) -> Tensor:
        dtype = inputs[0].dtype if dtype is None else dtype
        return self.outputs(op, inputs, [(dtype, shape)], **options)[0]

    def cast(self, item: Operand, dtype: DTypeLike) -> Tensor:
        tensor, dtype = tensor_of(item), np.dtype(dtype)
        if tensor.dtype == dtype:
            return tensor
        if tensor.array is not None:
            return known(tensor.array.astype(dtype))
        element = ir.DataType.from_numpy(dtype).value
        return self.node("Cast", [tensor], tensor.shape, dtype, to=element)

    def carried(self, op: str, item: Operand, dtype: np.dtype) -> Tensor:
        """`item` as `dtype`, held in a dtype for which `op` has a kernel."""
        return self.cast(self.cast(item, dtype), carrier(op, dtype))

    def apply(self, op: str, dtype: np.dtype, *items: Operand, **options: Any) -> Tensor:
        """An elementwise op on `items` as `dtype`."""
        tensors = [self.carried(op, item, dtype) for item in items]
        return self.cast(self.node(op, tensors, broadcast_shape(tensors), **options), dtype)

    def test(self, op: str, dtype: np.dtype, *items: Operand) -> Tensor:
        """As `apply`, for an op that gives booleans."""
        tensors = [self.carried(op, item, dtype) for item in items]
        return self.node(op, tensors, broadcast_shape(tensors), BOOL)

    def logic(self, op: str, *items: Operand) -> Tensor:
        tensors = [self.cast(item, BOOL) for item in items]
        return self.node(op, tensors, broadcast_shape(tensors))

    def where(self, condition: Operand, a: Operand, b: Operand, dtype: np.dtype) -> Tensor:
        choices = [self.carried("Where", item, dtype) for item in (a, b)]
        tensors = [self.cast(condition, BOOL), *choices]
        chosen = self.node("Where", tensors, broadcast_shape(tensors), choices[0].dtype)
        return self.cast(chosen, dtype)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        lengths = [-1 if length is None else length for length in shape]
        if tensor.array is not None:
            return known(tensor.array.reshape(lengths))
        options = {"allowzero": 1} if 0 in shape else {}
        return self.node("Reshape", [tensor, integers(lengths)], shape, tensor.dtype, **options)

    def flatten(self, tensor: Tensor) -> Tensor:
        return self.reshape(tensor, (tensor.size,))

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return tensor
        if tensor.array is not None:
            return known(tensor.array.transpose(order))
        shape = tuple(tensor.shape[at] for at in order)
        return self.node("Transpose", [tensor], shape, perm=list(order))

    def broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return self.node("Expand", [tensor, integers(shape)], shape)

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        tensors = [tensor for tensor in tensors if tensor.shape[axis]] or tensors[:1]
        if len(tensors) == 1:
            return tensors[0]
        length = sum(tensor.shape[axis] for tensor in tensors)
        return self.node("Concat", tensors, tensors[0].shape_with(axis, length), axis=axis)
