"""The NumPy dialect."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from jitviz.dialects.base import Dialect, Wrapper, plain
from jitviz.dialects.numpy.ops import function_named
from jitviz.errors import ReplayError
from jitviz.ir import ArrayType, Form, Layout, Node, Stats

_GENERATORS = ("Generator", "RandomState")
_SCALARS = (np.number, np.bool_)


def is_generator(obj: Any) -> bool:
    kind = type(obj)
    return kind.__name__ in _GENERATORS and kind.__module__.startswith("numpy.random")


def is_array(obj: Any) -> bool:
    """Subclasses and arrays of objects run code of their own, so they are not traced."""
    if type(obj) is ndarray:
        return not obj.dtype.hasobject
    return issubclass(type(obj), _SCALARS) or is_generator(obj)


@lru_cache(maxsize=4096)
def array_type(dtype: np.dtype, shape: tuple[int, ...], form: Form = Form.ARRAY) -> ArrayType:
    return ArrayType("numpy", str(dtype), shape, dtype.itemsize, form=form)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


class NumpyDialect(Dialect):
    name = "numpy"

    def accepts(self, obj: Any) -> bool:
        return is_array(obj) or isinstance(obj, Wrapper)

    def function(self, node: Node) -> Callable[..., Any]:
        function = function_named(node.op)
        if function is None:
            raise ReplayError(f"{node.op} is not an array op of NumPy {np.__version__}")
        return function

    def literal(self, name: str) -> Any:
        """A scalar type by its name, or the marker for an argument that was left out."""
        return vars(np)["_NoValue"] if name == "_NoValue" else np.dtype(name).type

    def type_of(self, array: Any) -> ArrayType:
        array = plain(array)
        if type(array) is ndarray:
            return array_type(array.dtype, array.shape)
        if isinstance(array, np.generic):
            return array_type(array.dtype, (), Form.SCALAR)
        # A generator, or a Python number that one drew.
        form = Form.GENERATOR if is_generator(array) else Form.SCALAR
        return ArrayType("numpy", type(array).__name__, (), form=form)

    def layout(self, array: Any) -> Layout:
        return Layout(getattr(plain(array), "strides", ()))

    def extent(self, array: Any) -> tuple[int, int] | None:
        array = plain(array)
        return byte_bounds(array) if type(array) is ndarray and array.size else None

    def copy_together(self, arrays: Sequence[Any]) -> list[Any]:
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

    def assign(self, target: Any, source: Any) -> None:
        if not is_generator(plain(target)):
            target[...] = source
        elif isinstance(target, np.random.RandomState):
            target.set_state(_state(source))
        else:
            target.bit_generator.state = _state(source)

    def digest(self, array: Any) -> str:
        array = plain(array)
        if is_generator(array):
            array = copy.deepcopy(array).random(4)
        data = np.asarray(array, order="C")
        digest = xxhash.xxh3_128(f"{data.dtype.str}{data.shape}".encode())
        digest.update(data.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def stats(self, array: Any) -> Stats | None:
        data = np.asarray(plain(array))
        if data.dtype.kind not in "biufc":
            return None
        if not data.size:
            return Stats(math.nan, math.nan, 0, 0)
        with np.errstate(all="ignore"):
            sizes = np.abs(data) if data.dtype.kind == "c" else data
            low, high = float(sizes.min()), float(sizes.max())
        if math.isfinite(low) and math.isfinite(high):
            return Stats(low, high, 0, 0)
        finite = sizes[np.isfinite(sizes)]
        low, high = (finite.min(), finite.max()) if finite.size else (math.nan, math.nan)
        nan = int(np.count_nonzero(np.isnan(data)))
        return Stats(float(low), float(high), nan, data.size - finite.size - nan)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(plain(array))

    def running(self) -> AbstractContextManager[Any]:
        # Whether the traced code silenced a warning is not recorded.
        warned: Any = {name: "ignore" for name, action in np.geterr().items() if action == "warn"}
        return np.errstate(**warned)

    def random_state(self, device: str) -> Any:
        return np.random.get_state(legacy=False)

    def set_random_state(self, device: str, state: Any) -> None:
        np.random.set_state(state)


DIALECT = NumpyDialect()
