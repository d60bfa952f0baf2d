"""The weights that PyTorch's fused attention ops compute and do not return."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# These take (batch, token, head, size). The others have the head before the token.
_TOKEN_FIRST = ("_flash_attention_forward", "_efficient_attention_forward")
# With fewer queries than keys, these align the causal mask with the last key, not the first.
_CAUSAL_FROM_END = ("_flash_attention_forward", "_scaled_dot_product_flash_attention")
_FROM_START, _FROM_END = 1, 2  # as a `custom_mask_type`
_NOT_FOLLOWED = (
    *("cum_seq_q", "cum_seq_k", "cu_seqlens_q", "cu_seqlens_k", "seqlen_k", "seqused_k"),
    *("alibi_slopes", "block_table", "q_descale", "k_descale", "window_size"),
)


def attention_weights(name: str, arguments: Mapping[str, Any]) -> Tensor:
    """`name` is the op's without its overload, and `arguments` are named as in its schema."""
    if "qkv_weight" in arguments:
        return _of_layer(arguments)
    return weights_of(masked_scores(name, arguments)).to(arguments["query"].dtype)


def masked_scores(name: str, arguments: Mapping[str, Any]) -> Tensor:
    """What the softmax is taken of, in float32 or wider."""
    for option in _NOT_FOLLOWED:
        if arguments.get(option) is not None:
            raise NotImplementedError(f"it is given {option}")
    query, key = arguments["query"], arguments["key"]
    if query.is_nested or key.is_nested:
        raise NotImplementedError("it is given nested tensors")
    if name in _TOKEN_FIRST:
        query, key = query.transpose(1, 2), key.transpose(1, 2)
    scores = _scores(query, key, arguments.get("scale"))
    for option in ("attn_mask", "attn_bias", "bias"):
        if (mask := arguments.get(option)) is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return scores.masked_fill(_out_of_sight(name, arguments, scores), -math.inf)


def weights_of(scores: Tensor) -> Tensor:
    """A query that may see no key gets zeros from these kernels, where a softmax would give NaN."""
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(is_blind, 0)


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    if min(query.ndim, key.ndim) > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)  # grouped heads
    dtype = torch.promote_types(query.dtype, torch.float32)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return query.to(dtype) @ key.to(dtype).mT * scale


def _out_of_sight(name: str, arguments: Mapping[str, Any], scores: Tensor) -> Tensor:
    """The keys that causality, or a sliding window, hides from each query."""
    queries, keys = (torch.arange(length, device=scores.device) for length in scores.shape[-2:])
    ahead = keys - queries[:, None]
    mask_type = arguments.get("custom_mask_type")
    if name in _CAUSAL_FROM_END or mask_type == _FROM_END:
        ahead -= len(keys) - len(queries)
    is_causal = bool(arguments.get("is_causal")) or mask_type in (_FROM_START, _FROM_END)
    hidden = (ahead > 0) & is_causal
    for option, distance in (("window_size_left", -ahead), ("window_size_right", ahead)):
        if (size := arguments.get(option)) is not None and size >= 0:
            hidden |= distance > size
    return hidden


def _of_layer(arguments: Mapping[str, Any]) -> Tensor:
    """These ops have the projections inside. The attention among them can be asked for weights."""
    if "src" in arguments:
        tokens, width = arguments["src"], arguments["embed_dim"]
        if arguments["norm_first"]:
            norm = arguments["norm_weight_1"], arguments["norm_bias_1"], arguments["eps"]
            tokens = functional.layer_norm(tokens, [width], *norm)
        inputs = dict.fromkeys(("query", "key", "value"), tokens)
        arguments = {**arguments, **inputs, "num_head": arguments["num_heads"]}
    names = ("query", "key", "value", "embed_dim", "num_head")
    weights = ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias")
    return torch.ops.aten._native_multi_head_attention(
        *(arguments[name] for name in (*names, *weights)),
        mask=arguments.get("mask"),
        need_weights=True,
        average_attn_weights=False,
        mask_type=arguments.get("mask_type"),
    )[1]
