"""NumPy's arrays, dtypes and generators as records."""

import json
from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib import format as npy

from jitviz.dialects.codec import ArrayRecord, Codec, Described, Memory, check
from jitviz.dialects.numpy.dialect import generator_state
from jitviz.ir import Array

# Each with the position in its state that its C code indexes by unchecked, and the most it may be.
_BIT_GENERATORS = {
    "MT19937": ("pos", 624),
    "Philox": ("buffer_pos", 4),
    **dict.fromkeys(("PCG64", "PCG64DXSM", "SFC64"), ("", 0)),
}
_EXTENDED = "ml_dtypes."  # bfloat16 and its kin, as ONNX models hold them


def describe_dtype(dtype: np.dtype) -> Any:
    """As a `.npy` header has it, or None if its elements are Python objects."""
    if dtype.type.__module__.startswith("ml_dtypes"):
        return _EXTENDED + dtype.name
    return None if dtype.hasobject else npy.dtype_to_descr(dtype)


def dtype_from(description: Any) -> np.dtype:
    if isinstance(description, str) and description.startswith(_EXTENDED):
        import_module("ml_dtypes")
        description = description.removeprefix(_EXTENDED)
    dtype = npy.descr_to_dtype(_as_written(description))
    check(not dtype.hasobject, "an array holds Python objects")
    return dtype


def _as_written(description: Any) -> Any:
    """Bring back the tuples in a structured dtype's fields."""
    if isinstance(description, str):
        return description
    return [
        (name if isinstance(name, str) else tuple(name), _as_written(kind), *map(tuple, shape))
        for name, kind, *shape in description
    ]


class NumpyCodec(Codec):
    def describe(self, array: Array) -> Described | None:
        if isinstance(array, np.ndarray | np.generic):
            if (dtype := describe_dtype(array.dtype)) is None:
                return None
            if isinstance(array, np.generic):
                return ArrayRecord("numpy", "scalar"), [np.asarray(array)]
            strides = array.strides if array.size else (0,) * array.ndim
            return ArrayRecord("numpy", "strided", dtype, array.shape, strides, array.itemsize), []
        legacy = isinstance(array, np.random.RandomState)
        state = generator_state(array)
        if state.get("bit_generator") not in _BIT_GENERATORS:
            return None
        # JSON, because the state holds integers of 128 bits.
        details = json.dumps(state, default=np.ndarray.tolist)
        return ArrayRecord("numpy", "RandomState" if legacy else "Generator", details=details), []

    def build(self, record: ArrayRecord, memory: Memory | None, components: list[Array]) -> Array:
        if record.form == "scalar":
            return components[0][()]
        if record.form != "strided":
            return _generator(record)
        dtype = dtype_from(record.dtype)
        check(dtype.itemsize == record.itemsize, "an array's dtype is not of its stated size")
        if memory is None:
            return np.zeros(record.shape, dtype)
        return np.ndarray(record.shape, dtype, memory.data, record.offset, record.strides)


def _generator(record: ArrayRecord) -> Any:
    state = json.loads(record.details)
    position, limit = _BIT_GENERATORS[state["bit_generator"]]
    for part in (state, state["state"]):
        check(0 <= part.get(position, 0) <= limit, "a generator's position is out of range")
    bits = getattr(np.random, state["bit_generator"])(0)
    if record.form == "Generator":
        bits.state = state
        return np.random.Generator(bits)
    generator = np.random.RandomState(bits)
    generator.set_state(state)
    return generator
