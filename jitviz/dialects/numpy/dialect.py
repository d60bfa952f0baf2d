"""The NumPy dialect."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from jitviz.dialects.base import Dialect, Operator, Wrapper, plain, unmatched
from jitviz.dialects.facts import OpInfo
from jitviz.dialects.numpy.ops import function_named
from jitviz.errors import ReplayError
from jitviz.ir import Array, ArrayType, Form, Graph, Layout, Node

_GENERATORS = ("Generator", "RandomState")
_REAL_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)")
_SCALARS = (np.number, np.bool_)


def is_generator(obj: object) -> bool:
    kind = type(obj)
    return kind.__name__ in _GENERATORS and kind.__module__.startswith("numpy.random")


def is_array(obj: object) -> bool:
    """Subclasses and arrays of objects run code of their own, so they are not traced."""
    if type(obj) is ndarray:
        return not obj.dtype.hasobject
    return issubclass(type(obj), _SCALARS) or is_generator(obj)


@lru_cache(maxsize=4096)
def array_type(dtype: np.dtype, shape: tuple[int, ...], form: Form = Form.ARRAY) -> ArrayType:
    return ArrayType("numpy", str(dtype), shape, dtype.itemsize, form=form)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


class NumpyDialect(Dialect):
    name = "numpy"
    codec = "jitviz.dialects.numpy.codec:NumpyCodec"
    copy_op = "numpy.copy"
    capture = "jitviz.dialects.numpy.capture.capture:NumpyCapture"
    array_name = "numpy.ndarray"
    needs_stand_ins = True

    def accepts(self, obj: object) -> bool:
        return is_array(obj) or isinstance(obj, Wrapper)

    def function(self, node: Node) -> Callable[..., Any]:
        if (function := function_named(node.op)) is None:
            raise ReplayError(f"{node.op} is not an array op of NumPy {np.__version__}")
        return function

    def parameter_names(self, node: Node) -> list[str]:
        if node.op in ("numpy.getitem", "numpy.setitem"):  # Python calls these `a`, `b` and `c`
            return ["array", "index", "value"]
        return super().parameter_names(node)

    def operator(self, name: str, schema: str | None = None) -> Operator:
        function = function_named(name)
        if function is None or name.endswith(".seed"):
            raise LookupError(f"unknown op {name!r}: it is not an array op of NumPy")
        if schema not in (None, name):
            raise unmatched(str(schema), f"The schema of {name} is its name.")
        return Operator(self.running, name, name, name, function)

    def draws(self, graph: Graph, node: Node, info: OpInfo) -> bool:
        if node.op == "numpy.random.default_rng":
            return all(seed is None for seed in (*node.args, *node.kwargs.values()))
        # A generator that the program made itself gives the same numbers at each call.
        makers = [graph.nodes[value.buffer.node].op for value in node.operands[:1]]
        return info.is_random and makers != ["numpy.random.default_rng"]

    def literal(self, name: str) -> Any:
        """A scalar type by its name, or the marker for an argument that was left out."""
        return vars(np)["_NoValue"] if name == "_NoValue" else np.dtype(name).type

    def type_of(self, array: Array) -> ArrayType:
        array = plain(array)
        if type(array) is ndarray:
            return array_type(array.dtype, array.shape)
        if isinstance(array, np.generic):
            return array_type(array.dtype, (), Form.SCALAR)
        # A generator, or a Python number that one drew.
        form = Form.GENERATOR if is_generator(array) else Form.SCALAR
        return ArrayType("numpy", type(array).__name__, (), form=form)

    def layout(self, array: Array) -> Layout:
        return Layout(getattr(plain(array), "strides", ()))

    def extent(self, array: Array) -> tuple[int, int] | None:
        array = plain(array)
        return byte_bounds(array) if type(array) is ndarray and array.size else None

    def copy_together(self, arrays: Sequence[Array]) -> list[Array]:
        arrays = [plain(array) for array in arrays]
        first = arrays[0]
        if len(arrays) == 1 and (self.extent(first) is None or first.flags.forc):
            return [copy.deepcopy(first)]
        starts, ends = zip(*map(byte_bounds, arrays), strict=True)
        memory = np.empty(max(ends) - min(starts), np.uint8)
        copies = []
        for array in arrays:
            offset = array.__array_interface__["data"][0] - min(starts)
            copies.append(np.ndarray(array.shape, array.dtype, memory, offset, array.strides))
            copies[-1][...] = array
        return copies

    def assign(self, target: Array, source: Array) -> None:
        if not is_generator(plain(target)):
            target[...] = source
        elif isinstance(target, np.random.RandomState):
            target.set_state(generator_state(source))
        else:
            target.bit_generator.state = generator_state(source)

    def digest(self, array: Array) -> str:
        array = plain(array)
        return super().digest(copy.deepcopy(array).random(4) if is_generator(array) else array)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(plain(array))

    def from_numpy(self, data: np.ndarray, kind: ArrayType) -> Array:
        if _REAL_DTYPE.fullmatch(kind.dtype):  # an imported graph may not know a dtype
            data = data.astype(kind.dtype, copy=False)
        return data[()] if kind.form is Form.SCALAR else data

    def running(self) -> AbstractContextManager[object]:
        # Whether the traced code silenced a warning is not recorded.
        warned: Any = {name: "ignore" for name, action in np.geterr().items() if action == "warn"}
        return np.errstate(**warned)

    def random_state(self, device: str) -> Any:
        return np.random.get_state(legacy=False)

    def set_random_state(self, device: str, state: Any) -> None:
        # A file holds it as a generator in that state.
        np.random.set_state(generator_state(state) if is_generator(state) else state)


DIALECT = NumpyDialect()
