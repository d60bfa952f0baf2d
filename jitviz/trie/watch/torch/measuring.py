"""Norms that stay on their device until they are all fetched at once."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from jitviz.dialects.torch import private


def elements_of(tensor: Tensor) -> Tensor:
    """The numbers that this process holds, as a dense tensor. Call it without gradients."""
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return torch.zeros(1) if tensor.is_meta else tensor


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor]:
    return [gradient for gradient in map(private.grad_of, weights) if gradient is not None]


def start_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each one's L2 norm. It is not finite if an element is not, or if the squares overflow."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    norms: dict[int, Tensor] = {}
    with torch.no_grad():
        for at, tensor in enumerate(map(elements_of, tensors)):
            groups[tensor.device, tensor.dtype][at] = tensor
        for (_, dtype), group in groups.items():
            wider = torch.float32 if dtype.itemsize < 4 else None
            found = private.foreach_norm(list(group.values()), 2, dtype=wider)
            norms.update(zip(group, found, strict=True))
    return [norms[at] for at in range(len(norms))]


def fetch(*lists: Sequence[Tensor]) -> list[list[float]]:
    """The numbers in these lists of scalars, with one wait for each device."""
    scalars = [scalar for items in lists for scalar in items]
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for at, scalar in enumerate(scalars):
        by_device[scalar.device].append(at)
    numbers: dict[int, float] = {}
    for places in by_device.values():
        stacked = torch.stack([scalars[at] for at in places])
        numbers.update(zip(places, private.TensorBase.tolist(stacked), strict=True))
    ordered = map(numbers.__getitem__, range(len(scalars)))
    return [list(islice(ordered, len(items))) for items in lists]


def count_nonfinite(tensor: Tensor) -> tuple[int, int]:
    """How many elements are NaN, and how many infinite."""
    with torch.no_grad():
        elements = elements_of(tensor)
        return int(elements.isnan().sum()), int(elements.isinf().sum())


def true_norm(tensor: Tensor, norm: float) -> float:
    """`norm`, unless that is infinite only because the squares overflowed."""
    if not math.isinf(norm):
        return norm
    with torch.no_grad():
        sizes = elements_of(tensor).abs()
        largest = float(sizes.max())
        return largest * float((sizes / largest).float().norm()) if math.isfinite(largest) else norm
