"""The table of equivalents, and what they share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from jitviz.dialects.torch import private

# An op's arguments by their names in its schema, and its own name under "op".
Call = dict[str, Any]
Outputs = Sequence[Tensor | None]
_Equivalent = TypeVar("_Equivalent", bound=Callable[[Call], Outputs])

EQUIVALENTS: dict[str, Callable[[Call], Outputs]] = {}


def equivalent(*names: str) -> Callable[[_Equivalent], _Equivalent]:
    """It gives the op's outputs in order, up to those that only the kernel could read.

    `NotImplementedError` names what it cannot follow.
    """

    def register(function: _Equivalent) -> _Equivalent:
        EQUIVALENTS.update({f"aten.{name}.default": function for name in names})
        return function

    return register


def call_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    schema = private.schema_of(op)
    defaults = {item.name: item.default_value for item in schema.arguments}
    given = dict(zip(defaults, args, strict=False))
    return defaults | given | dict(kwargs) | {"op": schema.name.partition("::")[2]}


def widened(tensor: Any) -> Any:
    """Kernels compute half-precision inputs in float32. Anything else is left as it is."""
    is_half = isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.float() if is_half else tensor


def laid_out_as(tensor: Tensor, model: Tensor) -> Tensor:
    """With its axes in the same order in memory, since later views count on that."""
    order = sorted(range(model.ndim), key=model.stride, reverse=True)
    return tensor.permute(order).contiguous().permute([order.index(at) for at in range(len(order))])
