"""Fused attention, forward and backward."""

from torch import Tensor

from jitviz.dialects.torch.attention import masked_scores, weights_of
from jitviz.dialects.torch.equivalents.table import Call, Outputs, equivalent, laid_out_as, widened

_KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in (
        *("efficient_attention", "flash_attention", "cudnn_attention"),
        *("flash_attention_for_cpu", "fused_attention_overrideable"),
    )
]
_MPS = "_scaled_dot_product_attention_math_for_mps"


def _scores(call: Call) -> Tensor:
    if call["dropout_p"]:
        raise NotImplementedError("its dropout is drawn inside the kernel")
    return masked_scores(call["op"].removesuffix("_backward"), call)


def _by_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Several heads of the query may share one of the key and value."""
    groups = query.shape[-3] // tensor.shape[-3] if min(query.ndim, tensor.ndim) > 2 else 1
    return widened(tensor.repeat_interleave(groups, -3) if groups > 1 else tensor)


def _token_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(-3, -2).contiguous().transpose(-3, -2)


def _as_kernel_gives(tensor: Tensor, model: Tensor, call: Call) -> Tensor:
    tensor = tensor.to(model.dtype)
    if call["op"] == _MPS:
        return tensor
    return _token_first(tensor) if "efficient" in call["op"] else laid_out_as(tensor, model)


@equivalent(*_KERNELS, _MPS)
def attend(call: Call) -> Outputs:
    query, scores = call["query"], _scores(call)
    result = weights_of(scores) @ _by_query_head(call["value"], query)
    return _as_kernel_gives(result, query, call), scores.logsumexp(-1)


@equivalent(*(f"{name}_backward" for name in _KERNELS))
def attend_backward(call: Call) -> Outputs:
    query, key, value = call["query"], call["key"], call["value"]
    weights = weights_of(_scores(call))
    grad = widened(call["grad_out" if "grad_out" in call else "grad_out_"])
    of_weights = grad @ _by_query_head(value, query).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    gradients = [
        (of_scores @ _by_query_head(key, query) * scale, query),
        (of_scores.mT @ widened(query) * scale, key),
        (weights.mT @ grad, value),
    ]
    found: list[Tensor | None] = [
        _as_kernel_gives(gradient.unflatten(-3, (of.shape[-3], -1)).sum(-3), of, call)
        for gradient, of in gradients
    ]
    if call.get("grad_input_mask", [False])[-1] and (bias := call["attn_bias"]) is not None:
        return [*found, of_scores.sum_to_size(bias.shape).to(bias.dtype)]
    return [*found, None]
