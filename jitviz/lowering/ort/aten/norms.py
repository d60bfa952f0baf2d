"""Normalisation, with the statistics that training reads and updates."""

from typing import Any

import torch
from torch import Tensor

from jitviz.lowering.ort.aten.rules import rule

Optional = Tensor | None

rule("native_layer_norm", outputs=1)(torch.layer_norm)


def _standardised(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, ...]:
    """The result, the mean, the variance, and the factor that undid it."""
    mean = x.mean(axes, keepdim=True)
    gaps = x - mean
    variance = (gaps * gaps).mean(axes, keepdim=True)
    factor = (variance + eps).rsqrt()
    return gaps * factor, mean, variance, factor


def _by_channel(x: Tensor, weight: Optional, bias: Optional) -> Tensor:
    shape = [-1, *[1] * (x.dim() - 2)]
    scaled = x if weight is None else x * weight.view(shape)
    return (scaled if bias is None else scaled + bias.view(shape)).to(x.dtype)


@rule("native_batch_norm", "_native_batch_norm_legit.default")
def _batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        statistics = (running_mean, running_var, False, momentum, eps, False)
        return torch.batch_norm(x, weight, bias, *statistics), x.new_zeros(0), x.new_zeros(0)
    result, mean, variance, factor = _standardised(x, [0, *range(2, x.dim())], eps)
    count = x.numel() // x.shape[1]
    for running, seen in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + seen.flatten() * momentum)
    return _by_channel(result, weight, bias), mean.flatten(), factor.flatten()


@rule("_native_batch_norm_legit.no_stats")
def _without_statistics(x: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *rest)


@rule("_batch_norm_with_update", outputs=3)
def _with_update(*args: Any) -> Any:
    x, weight, bias, mean, variance, momentum, eps = args
    return _batch_norm(x, weight, bias, mean, variance, True, momentum, eps)


rule("cudnn_batch_norm", outputs=3)(_batch_norm)


@rule("native_group_norm", outputs=1)
def _group_norm(x: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Tensor:
    """`rest` is the batch size, the channels, their size, the groups, and epsilon."""
    return torch.group_norm(x, rest[3], weight, bias, rest[4]) if x.numel() else x.clone()
