"""Fused and CPU-only PyTorch kernels, in terms of ops that export well."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.aten.rules import rule


@dataclass
class Padded:
    """Stands for the nested tensor that `nn.TransformerEncoder` makes of a padded batch."""

    data: Tensor
    padding: Tensor


@rule("_nested_tensor_from_mask")
def _nested(x: Tensor, valid: Tensor, *_: Any) -> Padded:
    return Padded(x, ~valid)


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


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", outputs=1)
def _cuda_attention(*args: Any, scale: float | None = None) -> Tensor:
    """After query, key and value come the mask, a flag, the dropout rate and `is_causal`."""
    return _attention(*args[:3], *args[5:7], attn_mask=args[3], scale=scale)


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


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Tensor:
    """`rest` is weight and bias of two norms and two linear layers, then a mask and its type."""
    mask, mask_type = (*rest[8:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        weights = (qkv_weight, qkv_bias, out_weight, out_bias)
        return _multi_head_attention(x, x, x, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *rest[4:6])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *rest[6:8])

    for block, (weight, bias) in ((attend, rest[0:2]), (feed_forward, rest[2:4])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


@rule("_transformer_encoder_layer_fwd")
def _any_encoder_layer(x: Tensor | Padded, *rest: Any) -> Tensor | Padded:
    if isinstance(x, Tensor):
        return _encoder_layer(x, *rest)
    return Padded(_encoder_layer(x.data, *rest[:17], x.padding, 1), x.padding)


@rule("mkldnn_rnn_layer", outputs=3)
def _lstm_layer(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """One direction of one layer, with time as the first axis."""
    weights, state, reverse, has_biases = rest[:4], rest[4:6], rest[6], rest[11]
    out, hidden, cell = torch.lstm(
        x.flip(0) if reverse else x,
        [part[None] for part in state],
        list(weights if has_biases else weights[:2]),
        has_biases,
        num_layers=1,
        dropout=0.0,
        train=False,
        bidirectional=False,
        batch_first=False,
    )
    return out.flip(0) if reverse else out, hidden[0], cell[0]


@rule("torch.from_numpy", "torch.as_tensor", "torch.tensor", "torch.asarray")
def _from_numpy(tensor: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return tensor.to(dtype or tensor.dtype, copy=True)
