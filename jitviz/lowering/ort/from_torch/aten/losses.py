"""Losses that are kernels of their own."""

import torch
from torch import Tensor

from jitviz.lowering.ort.from_torch.aten.indexing import take
from jitviz.lowering.ort.from_torch.aten.rules import rule

_UNREDUCED, _MEAN = 0, 1


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """With the total weight, by which the gradient divides. The exporter makes that up."""
    axis, is_ignored = min(x.dim() - 1, 1), target == ignore_index
    classes = target.long().masked_fill(is_ignored, 0)
    classes = classes.masked_fill(classes < 0, -x.shape[axis] - 1)  # fails, as in PyTorch
    picked = x.gather(axis, classes.reshape(1) if not axis else classes[:, None]).view(target.shape)
    weights = torch.ones_like(picked) if weight is None else take(weight, classes)
    losses = (-picked * weights).masked_fill(is_ignored, 0)
    total = weights.masked_fill(is_ignored, 0).sum()
    if reduction == _UNREDUCED:
        return losses, total * (not axis)
    return losses.sum() / (total if reduction == _MEAN else 1), total


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _UNREDUCED:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@rule("multi_margin_loss")
def _multi_margin(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    """A margin that is NaN counts as met."""
    if x.dim() != 2 and reduction == _UNREDUCED:
        return _multi_margin(x.view(1, -1), target, p, margin, weight, 0).view(target.shape)
    rows, classes = x.reshape(target.numel(), -1), target.reshape(-1, 1)
    excess = margin - rows.gather(1, classes) + rows
    terms = excess**p if weight is None else excess**p * take(weight, classes)
    counts = (excess > 0) & (torch.arange(rows.shape[1]) != classes)
    return _reduced(terms.masked_fill(~counts, 0).mean(1), reduction)


@rule("multilabel_margin_loss_forward", outputs=1)
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Each row of `target` lists classes, up to its first -1."""
    rows = x if x.dim() == 2 else x.reshape(1, -1)
    classes = target.reshape(rows.shape)
    is_listed = (classes < 0).cumsum(1) == 0
    is_target = ((classes[..., None] == torch.arange(rows.shape[1])) & is_listed[..., None]).any(1)
    excess = 1 - rows.gather(1, classes * is_listed)[..., None] + rows[:, None]
    counts = (excess > 0) & is_listed[..., None] & ~is_target[:, None]
    losses = excess.masked_fill(~counts, 0).sum(1).mean(1)
    return _reduced(losses.view(x.shape[:-1]), reduction)
