"""The weights of ONNX's `Attention`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_VALUE, _PAST_VALUE = 2, 5


def attention_weights(
    kernel: Callable[..., Any], args: Sequence[Any], attributes: Mapping[str, Any]
) -> np.ndarray:
    """With the identity matrix for its values, the op gives its own weights.

    So masks, caches, soft caps and causality are just what ONNX Runtime makes of them.
    """
    operands, value = list(args), args[_VALUE]
    past = args[_PAST_VALUE] if len(args) > _PAST_VALUE else None
    is_packed = value.ndim == 3  # as (batch, key, head * size), and not (batch, head, key, size)
    batch, length = len(value), value.shape[-2]
    heads = attributes["kv_num_heads"] if is_packed else value.shape[1]
    cached = 0 if past is None else past.shape[2]
    identity = np.tile(np.eye(cached + length, dtype=value.dtype), (batch, heads, 1, 1))
    if past is not None:
        operands[_PAST_VALUE] = identity[:, :, :cached]
    new = identity[:, :, cached:]
    operands[_VALUE] = new.swapaxes(1, 2).reshape(batch, length, -1) if is_packed else new
    result = kernel(*operands)
    weights = result[0] if isinstance(result, list) else result
    if weights.ndim == 3:
        weights = weights.reshape(batch, weights.shape[1], -1, cached + length).swapaxes(1, 2)
    return np.ascontiguousarray(weights)
