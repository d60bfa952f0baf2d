"""What shows cheaply that a weight has changed.

The version counter misses fused optimisers and writes through `.data`, so the data counts too.
"""

import ctypes
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from jitviz.dialects.torch.private import address_of

# A larger weight is sampled: an element of each row, since an embedding's update is by rows.
_WHOLE_BYTES = 256 * 1024
_LONGEST_STEP = 1021  # a prime, so that the samples go through all the columns
_CACHE_LINES = 256  # samples closer than this many bytes cost as much as the whole
_WORDS = {1: "uint8", 2: "int16", 4: "int32"}

_READ_ONLY = 0x100  # PyBUF_READ
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a CPU tensor without gaps. `numpy()` would forbid resizing it ever after."""
    return _memory_at(address_of(tensor), tensor.nbytes, _READ_ONLY)


class DeviceFingerprint:
    """The sum of all words, which a device is quick enough for, and some samples.

    They stay on the device until they are compared, so that a trace does not wait for it.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor) -> None:
        flat = tensor.detach().resolve_conj().resolve_neg().view(-1)
        words = flat.view(getattr(torch, _WORDS[min(tensor.itemsize, 4)]))
        step = min(len(words) // 64 + 1, _LONGEST_STEP)
        self._parts = words.sum(dtype=words.dtype), words[::step].clone()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceFingerprint) and all(
            map(torch.equal, self._parts, other._parts)
        )


def dense_fingerprint(tensor: Any) -> object:
    """Call it hidden from modes, unless the tensor is contiguous and on the CPU."""
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor = tensor.detach().permute(order).contiguous()  # a copy only if it has gaps
    if tensor.is_cpu and tensor.nbytes <= _WHOLE_BYTES:
        return xxhash.xxh3_64_intdigest(memory_of(tensor))
    if tensor.is_meta or not tensor.numel():
        return None
    size = min(tensor.itemsize, 4)
    row = tensor.nbytes // size // (len(tensor) if tensor.ndim > 1 else 1)
    step = max(1, min(row - 1, _LONGEST_STEP))
    if not tensor.is_cpu:
        return DeviceFingerprint(tensor)
    if step * size < _CACHE_LINES:
        return xxhash.xxh3_64_intdigest(memory_of(tensor))
    samples = np.frombuffer(memory_of(tensor), _WORDS[size])[::step]
    return xxhash.xxh3_64_intdigest(samples.tobytes())
