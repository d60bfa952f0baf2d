"""Fused and CPU-only PyTorch kernels, in terms of ops that export well."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.from_torch.aten.rules import rule


@dataclass
class Padded:
    """Stands for the nested tensor that `nn.TransformerEncoder` makes of a padded batch."""

    data: Tensor
    padding: Tensor


rule("_nested_tensor_from_mask")(lambda x, valid, *_: Padded(x, ~valid))


@rule("to_padded_tensor")
def _to_padded(nested: Padded, fill: float, size: list[int] | None = None) -> Tensor:
    if size != list(nested.data.shape):
        raise NotImplementedError("its shape depends on the lengths in a nested tensor")
    return nested.data.masked_fill(nested.padding[..., None], fill)


@rule("_scaled_dot_product_flash_attention_for_cpu", outputs=1)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """A query that may see no key gives zeros, where a softmax would give NaN."""
    grouped = key.shape[-3] != query.shape[-3]
    attend = partial(functional.scaled_dot_product_attention, scale=scale, enable_gqa=grouped)
    if attn_mask is None:
        return attend(query, key, value, None, dropout_p, is_causal)
    if is_causal:
        later = torch.arange(query.shape[-2])[:, None] < torch.arange(key.shape[-2])
        attn_mask = attn_mask.masked_fill(later, -torch.inf)
    blind = (attn_mask == -torch.inf).all(-1, keepdim=True)
    result = attend(query, key, value, attn_mask.masked_fill(blind, 0), dropout_p)
    return result.masked_fill(blind, 0)


@rule("scaled_dot_product_attention")
def _whole_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Spelt out, since for dynamic axes the exporter's own spends a dozen ops on shapes."""
    if enable_gqa:
        key, value = (_for_each_head(part, query.shape[-3]) for part in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if is_causal:
        later = torch.arange(query.shape[-2])[:, None] < torch.arange(key.shape[-2])
        scores = scores.masked_fill(later, -torch.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(scores.dtype)
    hidden = attn_mask == -torch.inf
    blind = (hidden | later if is_causal else hidden).all(-1, keepdim=True)
    weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1)
    return (weights @ value).masked_fill(blind, 0)


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    *outer, groups, length, width = shared.shape
    return (
        shared.unsqueeze(-3).expand(*outer, groups, heads // groups, length, width).flatten(-4, -3)
    )


@rule("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    query, key, value = (
        functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts
    )
    scores = (query * (width // heads) ** -0.5) @ key.transpose(2, 3)
    if mask is not None:
        padding = mask_type == 1 and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None] if padding else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    mixed = (weights @ value).transpose(1, 2).flatten(2)
    result = functional.linear(mixed, out_weight, out_bias)
    return result, weights.mean(1) if average_weights else weights


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor | Padded, width: int, heads: int, *rest: Any) -> Any:
    """Weights and biases are in fours: the attention's, two norms' and two linear layers'."""
    if isinstance(x, Padded):
        return Padded(_encoder_layer(x.data, width, heads, *rest[:15], x.padding, 1), x.padding)
    weights, norms, linears = rest[:4], rest[7:11], rest[11:15]
    use_gelu, norm_first, eps = rest[4:7]
    masking = dict(zip(("mask", "mask_type"), rest[15:], strict=False))

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *weights, **masking)[0]

    def feed_forward(x: Tensor) -> Tensor:
        inner = functional.linear(x, *linears[:2])
        return functional.linear(functional.gelu(inner) if use_gelu else inner.relu(), *linears[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


@rule("mkldnn_rnn_layer", outputs=3)
def _lstm_layer(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """One direction of one layer, with time as the first axis."""
    state, reverse, has_biases = [part[None] for part in rest[4:6]], rest[6], rest[11]
    steps, weights = x.flip(0) if reverse else x, list(rest[:4] if has_biases else rest[:2])
    one_layer = partial(torch.lstm, num_layers=1, dropout=0.0, train=False, bidirectional=False)
    out, hidden, cell = one_layer(steps, state, weights, has_biases, batch_first=False)
    return out.flip(0) if reverse else out, hidden[0], cell[0]


@rule("torch.from_numpy", "torch.as_tensor", "torch.tensor", "torch.asarray")
def _from_numpy(tensor: Tensor, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return tensor.to(dtype or tensor.dtype, copy=True)
