"""What shows cheaply that a weight has changed.

The version counter misses fused optimisers and writes through `.data`, so the data counts too.
"""

import ctypes
import sys

import numpy as np
import torch
import xxhash
from torch import Tensor

from jitviz.dialects.torch.private import address_of, hidden_from_modes, version_of

# A larger weight is sampled: an element of each row, since an embedding's update is by rows.
_WHOLE_BYTES = 256 * 1024
_LONGEST_STEP = 1021  # a prime, so that the samples go through all the columns
_CACHE_LINES = 256  # samples closer than this many bytes cost as much as the whole
_SEED_BITS = 2**64 - 1
_WORDS = {1: "uint8", 2: "int16", 4: "int32"}

# All of memory from address 1. A slice of this is far quicker to make than a view by ctypes.
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(1)).cast("B").toreadonly()


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a CPU tensor without gaps. `numpy()` would forbid resizing it ever after."""
    start = address_of(tensor) - 1
    return _MEMORY[start : start + tensor.nbytes]


class DeviceFingerprint:
    """All words, which a device is quick enough for, in a table with a prime number of columns.

    It sums the rows and the columns, so two changes that cancel in one sum show in another. The
    sums stay on the device until they are compared, so that a trace does not wait for it.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor) -> None:
        flat = tensor.detach().resolve_conj().resolve_neg().view(-1)
        words = flat.view(getattr(torch, _WORDS[min(tensor.itemsize, 4)]))
        # The last row is kept as it is, since an even number of changes of sign cancel out.
        whole = (len(words) - 1) // _LONGEST_STEP * _LONGEST_STEP
        self._parts = [words[whole:].clone()]
        if whole:
            table = words[:whole].view(-1, _LONGEST_STEP)
            self._parts += [table.sum(axis, dtype=words.dtype) for axis in (0, 1)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceFingerprint) and all(
            map(torch.equal, self._parts, other._parts)
        )


def dense_fingerprint(tensor: Tensor) -> object:
    """What stands for its version, address and data. On the CPU it is one number."""
    seed = (address_of(tensor) ^ version_of(tensor) << 48) & _SEED_BITS
    if tensor.nbytes <= _WHOLE_BYTES and tensor.is_cpu and tensor.is_contiguous():
        return xxhash.xxh3_64_intdigest(memory_of(tensor), seed)
    with hidden_from_modes():
        if not tensor.is_contiguous():
            order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            tensor = tensor.detach().permute(order).contiguous()  # a copy only if it has gaps
        if not tensor.is_cpu:
            return seed, None if tensor.is_meta or not tensor.numel() else DeviceFingerprint(tensor)
    if tensor.nbytes <= _WHOLE_BYTES or not (step := _sampling_step(tensor)):
        return xxhash.xxh3_64_intdigest(memory_of(tensor), seed)
    samples = np.frombuffer(memory_of(tensor), _WORDS[min(tensor.itemsize, 4)])[::step]
    return xxhash.xxh3_64_intdigest(samples.tobytes(), seed)


def _sampling_step(tensor: Tensor) -> int:
    """In words of at most four bytes. 0 if to sample would save nothing."""
    size, shape = min(tensor.itemsize, 4), tensor.shape
    row = tensor.nbytes // size // (shape[0] if len(shape) > 1 else 1)
    step = min(row - 1, _LONGEST_STEP)
    return 0 if step * size < _CACHE_LINES else step
