"""The range of a tensor, and its counts of NaN and infinity."""

import math
from collections.abc import Callable

import torch

from jitviz.dialects.torch.private import TensorBase
from jitviz.ir import Stats

_REDUCIBLE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def dense_stats(tensor: torch.Tensor) -> Stats | Callable[[], Stats]:
    if not tensor.numel():
        return Stats(math.nan, math.nan, 0, 0)
    if tensor.is_complex():
        tensor = tensor.abs().masked_fill_(tensor.isnan(), math.nan)
    elif tensor.dtype not in _REDUCIBLE:
        tensor = tensor.float()
    if not tensor.is_contiguous():
        # In memory order, a transposed tensor needs no copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not tensor.is_cpu:
        return pending_stats(tensor)
    low, high = (float(TensorBase.item(bound)) for bound in torch.aminmax(tensor))
    if math.isfinite(low) and math.isfinite(high):
        return Stats(low, high, 0, 0)
    return pending_stats(tensor)()


def pending_stats(tensor: torch.Tensor) -> Callable[[], Stats]:
    """Start the reductions, and return a function that waits for them."""
    if not tensor.is_floating_point():
        tensor = tensor.float()
    low = tensor.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = tensor.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    results = (low, high, tensor.isnan().sum(), tensor.isinf().sum())

    def fetch() -> Stats:
        low, high, nan, inf = map(TensorBase.tolist, results)
        return Stats(low, high, nan, inf) if low <= high else Stats(math.nan, math.nan, nan, inf)

    return fetch
