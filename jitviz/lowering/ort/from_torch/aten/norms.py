"""Normalisation, with the statistics that training reads and updates."""

from typing import Any

import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten.rules import rule

MaybeTensor = Tensor | None
Outputs = tuple[Tensor, ...]


def _by_channel(x: Tensor, weight: MaybeTensor, bias: MaybeTensor) -> Tensor:
    shape = [-1, *[1] * (x.dim() - 2)]
    scaled = x if weight is None else x * weight.view(shape)
    return (scaled if bias is None else scaled + bias.view(shape)).to(x.dtype)


@rule("cudnn_batch_norm", "miopen_batch_norm", outputs=3)
@rule("native_batch_norm", "_native_batch_norm_legit.default")
def _batch_norm(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any) -> Outputs:
    running_mean, running_var, training, momentum, eps = rest
    if not training:
        statistics = (running_mean, running_var, False, momentum, eps, False)
        return torch.batch_norm(x, weight, bias, *statistics), x.new_zeros(0), x.new_zeros(0)
    # PyTorch's decomposition sums before it divides, which overflows in fp16.
    axes, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
    mean = x.mean(axes, keepdim=True)
    gaps = x - mean
    variance = (gaps * gaps).mean(axes, keepdim=True)
    factor = (variance + eps).rsqrt()
    for running, seen in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + seen.flatten() * momentum)
    return _by_channel(gaps * factor, weight, bias), mean.flatten(), factor.flatten()


@rule("_native_batch_norm_legit.no_stats")
def _without_statistics(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any) -> Outputs:
    return _batch_norm(x, weight, bias, None, None, *rest)


@rule("_batch_norm_with_update", outputs=3)
def _with_update(*args: Any) -> Outputs:
    x, weight, bias, mean, variance, momentum, eps = args
    return _batch_norm(x, weight, bias, mean, variance, True, momentum, eps)


@rule("native_group_norm", outputs=1)
def _group_norm(x: Tensor, weight: MaybeTensor, bias: MaybeTensor, *rest: Any) -> Tensor:
    """`rest` is the batch size, the channels, their size, the groups, and epsilon."""
    return torch.group_norm(x, rest[3], weight, bias, rest[4]) if x.numel() else x.clone()


rule("native_layer_norm", outputs=1)(torch.layer_norm)
