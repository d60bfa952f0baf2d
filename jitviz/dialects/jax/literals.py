"""A primitive's parameters and literal operands as plain data, which a file can hold, and back."""

from enum import Enum
from functools import cache
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import random
from jax.extend.core import Primitive

from jitviz.dialects.jax import private

_RECORDS = {
    cls._fields: cls
    for cls in (lax.ConvDimensionNumbers, lax.GatherDimensionNumbers, lax.ScatterDimensionNumbers)
}
_GENERATORS = (random.threefry_prng_impl, random.rbg_prng_impl, random.unsafe_rbg_prng_impl)
# A literal of one of these dtypes is written as a Python number.
_USUAL: dict[type, Any] = {bool: np.bool_, int: np.int32, float: np.float32}


@cache
def _named() -> dict[str, Any]:
    """The objects that a parameter gives by name, as in "Precision.HIGHEST"."""
    members = (item for module in (lax, lax.linalg) for item in vars(module).values())
    enums = [item for item in members if isinstance(item, type) and issubclass(item, Enum)]
    items = [*(item for cls in enums for item in cls), *_GENERATORS, *private.primitives().values()]
    return {_name_of(item): item for item in items}


def _name_of(item: Any) -> str:
    return f"{type(item).__name__}.{item.name}"


def encode(item: Any) -> Any:
    """What has no plain form stays as it is. It then replays here, and not from a file."""
    if isinstance(item, Enum | Primitive | type(_GENERATORS[0])):
        return _name_of(item) if _named().get(_name_of(item)) is item else item
    if type(item) is tuple:
        return tuple(map(encode, item))
    if type(item) in _RECORDS.values():
        return {name: encode(part) for name, part in item._asdict().items()}
    if isinstance(item, jax.sharding.Sharding):
        is_trivial = isinstance(item, jax.NamedSharding) and item.mesh.empty
        return None if is_trivial or isinstance(item, jax.sharding.SingleDeviceSharding) else item
    if isinstance(item, np.integer):
        return int(item)
    is_scalar_class = isinstance(item, type) and hasattr(item, "dtype")
    return np.dtype(item) if is_scalar_class else item


def decode(item: Any) -> Any:
    if type(item) is str:
        return _named().get(item, item)
    if type(item) is tuple:
        return tuple(map(decode, item))
    if type(item) is dict and tuple(item) in _RECORDS:
        return _RECORDS[tuple(item)](*map(decode, item.values()))
    return item


def written(number: Any, dtype: np.dtype) -> Any:
    """A literal operand as a node holds it."""
    scalar: Any = np.asarray(number, dtype)[()]
    if type(scalar) is np.float32:
        return float(str(scalar))  # the shortest digits that give it back
    return scalar.item() if type(scalar) in _USUAL.values() else scalar


def operand(item: Any) -> Any:
    """A node's argument as a primitive takes it, whatever JAX's default dtypes are now."""
    return _USUAL[type(item)](item) if type(item) in _USUAL else item
