"""Evaluating the nodes of a graph that was recorded on another kind of device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jitviz.dialects import arrays_in, op_info
from jitviz.dialects.torch.equivalents import EQUIVALENTS, call_of
from jitviz.ir import Kind, Node, Value

Function = Callable[..., Any]

# They ask which kernel a device would choose, and the graph holds the ops of that choice.
_CHOICES = ("aten._fused_sdp_choice.", "aten._use_cudnn", "aten._use_miopen", "aten.is_pinned.")
_FROM_HOST = ("torch.from_numpy", "torch.as_tensor", "torch.tensor", "torch.asarray")


def function_elsewhere(node: Node, function: Function) -> Function:
    """What does on this device what `function` did on the node's own."""
    if node.kind is Kind.GUARD and node.op.startswith(_CHOICES):
        return lambda *args, **kwargs: node.expected
    if node.op in EQUIVALENTS and node.outputs:
        return lambda *args, **kwargs: _by_equivalent(node, call_of(function, args, kwargs))
    if node.imported.get("may_copy") and node.outputs:
        if op_info(node.op).copying:  # this device may have given the operand other strides
            return lambda tensor, shape: tensor.reshape(shape)
        if node.op in _FROM_HOST:
            device = node.outputs[0].type.device
            return lambda *args, **kwargs: function(*args, **kwargs).to(device)
    if node.kwargs.get("pin_memory"):
        return lambda *args, **kwargs: function(*args, **kwargs | {"pin_memory": False})
    return function


def _by_equivalent(node: Node, call: dict[str, Any]) -> list[Tensor]:
    found, info = arrays_in(list(EQUIVALENTS[node.op](call))), op_info(node.op)
    results = []
    for value in node.outputs[: len(node.outputs) - len(node.writes)]:
        dtype, shape = getattr(torch, value.type.dtype), _lengths(value)
        if info.is_opaque(value) or 0 in (value.type.shape or ()):
            results.append(torch.zeros(shape, dtype=dtype, device=value.type.device))
        elif value.index < len(found):
            tensor = found[value.index].to(dtype)
            results.append(_padded(tensor, shape) if info.is_log_sum(value) else tensor)
    return results


def _lengths(value: Value) -> list[int]:
    return [length if isinstance(length, int) else 0 for length in value.type.shape or ()]


def _padded(sums: Tensor, shape: Sequence[int]) -> Tensor:
    """The memory-efficient kernel rounds the number of queries up. cuDNN's adds an axis."""
    if len(shape) > sums.ndim:
        return sums[..., None]
    return functional.pad(sums, (0, max(0, shape[-1] - sums.shape[-1])), value=math.inf)
