"""JAX's arrays and their types, to and from NumPy's."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import primitives

from jitviz.ir import Array, ArrayType

# The generator behind each dtype of keys.
KEY_KINDS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
_WIDE = frozenset({"float64", "int64", "uint64", "complex128"})


class _Thread(threading.local):
    is_unseen = False
    replayed_ops = 0  # how many a running trace could have seen


THREAD = _Thread()


@contextmanager
def unseen() -> Iterator[None]:
    """No running trace sees this block's ops, or its reads of data."""
    before = THREAD.is_unseen
    try:
        THREAD.is_unseen = True
        with jax.core.eval_context():
            yield
    finally:
        THREAD.is_unseen = before


def is_wide(kind: ArrayType) -> bool:
    return kind.library == "jax" and kind.dtype in _WIDE


def allowing(*kinds: ArrayType) -> AbstractContextManager[object]:
    """Without its 64-bit mode, JAX would narrow such arrays."""
    return jax.enable_x64(True) if any(map(is_wide, kinds)) else nullcontext()


def is_array_type(aval: object) -> bool:
    """As opposed to that of a mutable reference or a token."""
    return type(aval) is jax.core.ShapedArray


def array_type(aval: Any) -> ArrayType:
    return _array_type(aval.dtype, aval.shape, aval.weak_type)


@lru_cache(maxsize=4096)
def _array_type(dtype: Any, shape: tuple[Any, ...], weak: bool) -> ArrayType:
    lengths = tuple(n if isinstance(n, int) else str(n) for n in shape)
    return ArrayType("jax", str(dtype), lengths, dtype.itemsize, _device(), weak=weak)


@cache
def _device() -> str:
    return jax.default_backend()


def is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_numpy(array: Array) -> np.ndarray:
    """A key becomes one element: an integer, or raw bytes if it has more than 64 bits."""
    with unseen():
        if is_key(array):
            words = np.ascontiguousarray(jax.random.key_data(array))
            size = words.shape[-1] * words.itemsize
            return words.view(np.uint64 if size == 8 else f"V{size}")[..., 0]
        data = np.asarray(array)
    if data.dtype.type.__module__.startswith("ml_dtypes"):
        return data.astype(np.int32 if "int" in data.dtype.name else np.float32)
    return data


def from_numpy(data: np.ndarray, kind: ArrayType) -> Array:
    """It copies `data`, whose memory JAX might otherwise share."""
    with unseen(), allowing(kind):
        if kind.dtype in KEY_KINDS:
            words = np.array(data, order="C")[..., None].view(np.uint32)
            return jax.random.wrap_key_data(words, impl=KEY_KINDS[kind.dtype])
        return with_weakness(jax.device_put(np.array(data, np.dtype(kind.dtype))), kind.weak)


def with_weakness(array: Array, weak: bool) -> Array:
    if jax.typeof(array).weak_type == weak:
        return array
    convert = primitives.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=weak, sharding=None)


def duplicate(array: Array) -> Array:
    """Another object with memory of its own, so that donating one leaves the other."""
    with unseen(), allowing(array_type(jax.typeof(array))):
        if is_key(array):
            words = jax.device_put(jax.random.key_data(array), may_alias=False)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
        return with_weakness(jax.device_put(array, may_alias=False), array.weak_type)
