"""Composite ops whose own code reads sizes as plain numbers, written with ops that do not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _max_pool1d(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    settings = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *settings, ceil_mode).squeeze(-2)


def _take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        x, indices, dim = x.flatten(), indices.flatten(), 0
    shape = list(torch.broadcast_shapes(*(_with(item.shape, dim, 1) for item in (x, indices))))
    x, indices = (item.expand(_with(shape, dim, item.shape[dim])) for item in (x, indices))
    return x.gather(dim, torch.where(indices < 0, indices + x.shape[dim], indices))


def _with(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if at == axis % len(shape) else own for at, own in enumerate(shape)]


PARTS: dict[str, Callable[..., Any]] = {
    "aten.max_pool1d.default": _max_pool1d,
    "aten.take_along_dim.default": _take_along_dim,
}
