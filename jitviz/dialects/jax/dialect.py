"""The JAX dialect. A node has a primitive's operands as `args`, and its parameters as `kwargs`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

from jitviz.dialects.base import Dialect
from jitviz.dialects.jax import ops, private
from jitviz.dialects.jax.arrays import allowing, array_type, duplicate, from_numpy, to_numpy
from jitviz.ir import Array, ArrayType, Node

_UNCHECKED = (
    "JAX ran in this watch, and is not checked for NaN. Use jax_debug_nans, or "
    "jv.trace(step, args).first_nonfinite()."
)


class JaxDialect(Dialect):
    name = "jax"
    array_name = "jax.Array"
    array_module = "jax.numpy"
    capture = f"{__package__}.capture.capture:JaxCapture"
    retraces = f"{__package__}.capture.retraces:listen"
    codec = f"{__package__}.codec:JaxCodec"
    copy_op = "jax.copy"
    is_immutable = True

    def function(self, node: Node) -> Callable[..., Any]:
        return ops.function_of(node)

    def parameter_names(self, node: Node) -> list[str]:
        return []

    def type_of(self, array: Array) -> ArrayType:
        return array_type(jax.typeof(array))

    def has_type(self, array: Array, expected: ArrayType) -> bool:
        """A loop's state may be weak before its first round, and strong after it."""
        found = self.type_of(array)
        return (found.dtype, found.shape) == (expected.dtype, expected.shape)

    def to_numpy(self, array: Array) -> np.ndarray:
        return to_numpy(array)

    def from_numpy(self, data: np.ndarray, kind: ArrayType) -> Array:
        return from_numpy(data, kind)

    def copy_together(self, arrays: Sequence[Array]) -> list[Array]:
        return list(map(duplicate, arrays))

    def digest(self, array: Array) -> str:
        return "donated" if array.is_deleted() else super().digest(array)

    def fingerprint(self, array: Array) -> object:
        """Nothing changes an array, but giving it to a jitted function to reuse."""
        return array.is_deleted()

    def is_trainable(self, array: Array) -> bool:
        return jnp.issubdtype(array.dtype, jnp.inexact)

    def unchecked_use(self) -> Callable[[], str | None]:
        older = {id(array): weakref.ref(array) for array in private.live_arrays()}

        def is_new(array: Array) -> bool:
            return id(array) not in older or older[id(array)]() is not array

        return lambda: _UNCHECKED if any(map(is_new, private.live_arrays())) else None

    def is_intercepted(self) -> bool:
        return find_top_trace(()) is not private.EVALUATION

    # These two go through NumPy, which compiles nothing, unless a trace must see them.
    def take(self, array: Array, index: int, axis: int) -> Array:
        kind = self.type_of(array)
        if not self.is_intercepted():
            return self.from_numpy(self.to_numpy(array).take(index, axis), kind)
        with allowing(kind):
            return jax.lax.index_in_dim(array, index, axis, keepdims=False)

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        if not self.is_intercepted():
            return super().stack(arrays, axis)
        with allowing(self.type_of(arrays[0])):
            return jnp.stack(arrays, axis)


DIALECT = JaxDialect()
