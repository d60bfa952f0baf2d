"""ONNX's values in Python, and running a session on any of them.

A tensor is a NumPy array: of objects for text, and of an `ml_dtypes` type for bfloat16, float8,
int4 and their kin. A sequence is a list, a map is a dict, and an absent optional is None. Their
"dtypes" read like `sequence(float32)`.
"""

import ctypes
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from jitviz.errors import require

Shape = Sequence[int | str | None]

# The types that NumPy lacks, and so ONNX Runtime's `run` too, by ONNX's number for each.
SMALL_TYPES = {
    **{16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2"},
    **{20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn"},
    **{24: "float8_e8m0fnu", 25: "uint2", 26: "int2"},
}
_NUMBERS = {name: number for number, name in SMALL_TYPES.items()}
_PACKED_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
_SMALL_PREFIXES = tuple(
    f"tensor({name}" for name in ("bf", "float8", "float4", "int4", "uint4", "int2", "uint2")
)


def is_container(dtype: str) -> bool:
    return dtype.endswith(")")


def is_small(item: object) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.type.__module__.startswith("ml_dtypes")


def dtype_named(name: str) -> np.dtype:
    if name in _NUMBERS:
        require("ml_dtypes", "onnx")
    return np.dtype(object if name == "string" else name)


def converted(item: Any, dtype: str) -> Any:
    """As a session takes and gives it. It may share memory."""
    if is_container(dtype):
        return contiguous(item)
    return np.asarray(item, dtype_named(dtype), order="C")


def contiguous(item: Any) -> Any:
    """A session reads the arrays of a sequence as if they were."""
    if isinstance(item, list):
        return list(map(contiguous, item))
    return np.asarray(item, order="C") if isinstance(item, np.ndarray | np.generic) else item


def as_keywords(
    dtypes: Mapping[str, str], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Sequence[object], Mapping[str, object]]:
    """A call of a model with these inputs, with a feed dict spread and absent optionals as None."""
    if len(args) == 1 and not kwargs and isinstance(feed := args[0], Mapping):
        takes_a_map = next(iter(dtypes.values()), "").startswith("map")
        is_nested = any(isinstance(item, Mapping) for item in feed.values())
        if (is_nested or not takes_a_map) and all(isinstance(name, str) for name in feed):
            args, kwargs = (), feed
    optional = [name for name in list(dtypes)[len(args) :] if dtypes[name].startswith("optional")]
    return args, {**dict.fromkeys(optional), **kwargs}


def misfit(item: object, dtype: str, shape: Shape | None) -> str | None:
    """Why `item` cannot be a model's input of this type, as a sentence without its subject."""
    kind, _, inner = dtype.removesuffix(")").partition("(")
    found = f"a {type(item).__name__}"
    if isinstance(item, np.ndarray | np.generic):
        found = f"a {item.dtype}{list(item.shape)}"
    if kind == "optional":
        return None if item is None else misfit(item, inner, None)
    if kind == "map":
        return None if isinstance(item, dict) else f"must be a dict, and is {found}"
    if kind == "sequence":
        if not isinstance(item, list):
            return f"must be a list of {inner}, and is {found}"
        faults = (misfit(part, inner, None) for part in item)
        return next((f"has an item that {fault}" for fault in faults if fault), None)
    if dtype == "string" and isinstance(item, list | tuple | str):
        item = np.array(item, object)
    if isinstance(item, np.ndarray | np.generic):
        own = "string" if item.dtype.kind in "OUS" else str(item.dtype)
        if own == dtype and fits(item.shape, shape):
            return None
    lengths = "..." if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"must be a NumPy array of {dtype}[{lengths}], and is {found}"


def fits(shape: Sequence[int], allowed: Shape | None) -> bool:
    if allowed is None:
        return True
    return len(shape) == len(allowed) and all(
        length == wanted or not isinstance(wanted, int)
        for length, wanted in zip(shape, allowed, strict=True)
    )


def joined(items: Sequence[Any]) -> np.ndarray:
    """Arrays as one: stacked, or end to end if their shapes differ."""
    if len({np.shape(item) for item in items}) == 1:
        return np.stack(items)
    return np.concatenate([np.ravel(item) for item in items])


def elements(item: object) -> np.ndarray:
    """All that a value holds, as one array. A map's values come in the order of its keys."""
    if isinstance(item, dict):
        return np.array([item[key] for key in sorted(item)])
    if isinstance(item, list) and item:
        return joined(list(map(elements, item)))
    return np.asarray(() if item is None else item)


def packed(array: np.ndarray) -> np.ndarray:
    """The array's bytes as ONNX lays them out, with 4-bit and 2-bit numbers sharing a byte."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (bits := _PACKED_BITS.get(array.dtype.name)) is None:
        return data
    groups = np.pad(data & (2**bits - 1), (0, -len(data) % (8 // bits))).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(groups << np.arange(0, 8, bits, dtype=np.uint8), axis=1)


def unpacked(data: np.ndarray, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    if bits := _PACKED_BITS.get(dtype.name):
        data = (data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        data = data.reshape(-1)[: np.prod(shape, dtype=int)]
    return np.frombuffer(data, dtype).reshape(shape)


def ort_value(array: np.ndarray) -> Any:
    """It may share the array's memory."""
    values = import_module("onnxruntime").OrtValue
    if not is_small(array):
        return values.ortvalue_from_numpy(array)
    # It takes the shape from this array, and reads only as many of its bytes as it needs.
    memory, data = np.empty(array.shape, f"u{array.itemsize}"), packed(array)
    memory.reshape(-1).view(np.uint8)[: len(data)] = data
    return values.ortvalue_from_numpy_with_onnx_type(memory, _NUMBERS[array.dtype.name])


def small_outputs(session: Any) -> set[str]:
    outputs = session.get_outputs()
    return {item.name for item in outputs if item.type.lower().startswith(_SMALL_PREFIXES)}


def run(
    session: Any,
    names: Sequence[str],
    feeds: Mapping[str, Any],
    small: set[str],
    options: Any = None,
) -> list[Any]:
    """As `session.run`, for small types too. `small` are the session's `small_outputs`."""
    feeds = {name: ort_value(item) if is_small(item) else item for name, item in feeds.items()}
    if small.isdisjoint(names):
        return session.run(names, feeds, options)
    binding = session.io_binding()
    feeds = {n: ort_value(item) if type(item) is np.ndarray else item for n, item in feeds.items()}
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_output(name)
    session.run_with_iobinding(binding, options)
    # Python can read a sequence or map only from an ordinary run.
    return [
        _array_of(value) if value.is_tensor() else session.run([name], feeds, options)[0]
        for name, value in zip(names, binding.get_outputs(), strict=True)
    ]


def _array_of(value: Any) -> np.ndarray:
    if value.element_type() not in SMALL_TYPES:
        return value.numpy().copy()
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    ctypes.memmove(data.ctypes.data, value.data_ptr(), data.nbytes)
    return unpacked(data, dtype_named(SMALL_TYPES[value.element_type()]), value.shape())
