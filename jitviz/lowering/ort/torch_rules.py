"""Fused and CPU-only PyTorch kernels, in terms of ops that export well."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.lowering.ort.torch_gaps import GAPS


@dataclass
class Padded:
    """Stands for the nested tensor that `nn.TransformerEncoder` makes of a padded batch."""

    data: Tensor
    padding: Tensor


def _to_padded(nested: Padded, fill: float, size: list[int] | None = None) -> Tensor:
    if size != list(nested.data.shape):
        raise NotImplementedError("its shape depends on the lengths in a nested tensor")
    return nested.data.masked_fill(nested.padding[..., None], fill)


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
    grouped = key.shape[-3] != query.shape[-3]
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )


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


def _any_encoder_layer(x: Tensor | Padded, *rest: Any) -> Tensor | Padded:
    if isinstance(x, Tensor):
        return _encoder_layer(x, *rest)
    return Padded(_encoder_layer(x.data, *rest[:17], x.padding, 1), x.padding)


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


def _scatter_add(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """PyTorch takes a source that is larger than the index, and ONNX does not."""
    return target.scatter_add(dim, index, source[tuple(map(slice, index.shape))])


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """PyTorch refuses a negative index, which ONNX would count from the end."""
    return functional.embedding(indices.masked_fill(indices < 0, -len(weight) - 1), weight)


def _from_numpy(tensor: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return tensor.to(dtype or tensor.dtype, copy=True)


BRIDGES = ("torch.from_numpy", "torch.as_tensor", "torch.tensor", "torch.asarray")

# An op's stand-in, and how many of the op's outputs that gives.
RULES: dict[str, tuple[Callable[..., Any], int]] = {
    "aten._scaled_dot_product_flash_attention_for_cpu.default": (_attention, 1),
    "aten._native_multi_head_attention.default": (_multi_head_attention, 2),
    "aten._transformer_encoder_layer_fwd.default": (_any_encoder_layer, 1),
    "aten._nested_tensor_from_mask.default": (lambda x, valid, *_: Padded(x, ~valid), 1),
    "aten.to_padded_tensor.default": (_to_padded, 1),
    "aten.mkldnn_rnn_layer.default": (_lstm_layer, 3),
    "aten.max_pool2d_with_indices.default": (torch.max_pool2d, 1),
    "aten.max_pool3d_with_indices.default": (torch.max_pool3d, 1),
    "aten.native_batch_norm.default": (partial(torch.batch_norm, cudnn_enabled=False), 1),
    "aten.native_layer_norm.default": (torch.layer_norm, 1),
    "aten.embedding.default": (_embedding, 1),
    "aten.scatter_add.default": (_scatter_add, 1),
    **dict.fromkeys(BRIDGES, (_from_numpy, 1)),
    **GAPS,
}
