"""Traced NumPy arrays on their way into PyTorch."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from jitviz.capture.numpy.calls import Call, Foreign, call_untraced, innermost_recorder
from jitviz.capture.numpy.traced import Traced
from jitviz.dialects import plain
from jitviz.dialects.torch import DIALECT, private
from jitviz.ir import Form, map_leaves

CONVERTERS = ("from_numpy", "as_tensor", "tensor", "asarray")


def converter(name: str) -> Callable[..., Any]:
    """`torch.from_numpy` or one of its kin, recording an op where it is given a traced array."""
    op, original = f"torch.{name}", vars(torch)[name]

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        recorder = innermost_recorder((args, kwargs))
        if recorder is None or recorder.torch is None or recorder.depth:
            return call_untraced(op, original, args, kwargs)
        call = Call(recorder)
        try:
            passed, recorded = call.split(args)
        except Foreign:
            return call_untraced(op, original, args, kwargs)
        recorder.prepare(call.operands)
        with private.modes_disabled():
            tensor = original(*passed, **kwargs)
        shared = not tensor.untyped_storage().resizable()
        outputs = [(tensor, DIALECT.type_of(tensor), call.operands[0].buffer if shared else None)]
        value = recorder.record(op, recorded, kwargs, call.operands, outputs).outputs[0]
        recorder.torch.tensors.bind(tensor, value)
        recorder.torch.tensors.bind_storage(tensor.untyped_storage(), value)
        return tensor

    return stand_in


_as_tensor = converter("as_tensor")


def call_with_arrays(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a PyTorch function that was given traced NumPy arrays or scalars."""
    name = getattr(function, "__name__", "function")
    if name in CONVERTERS and function is vars(torch)[name]:
        return converter(name)(*args, **kwargs)
    if name in ("__getitem__", "__setitem__"):
        index = map_leaves(args[1], _index_tensor)
        args = (args[0], index, *args[2:])
    return call_untraced(f"torch.{name}", function, args, kwargs)


def _index_tensor(leaf: Any) -> Any:
    """PyTorch would make a tensor of an index array anyway, and this way it stays traced."""
    if isinstance(leaf, Traced) and leaf._value.type.form is Form.ARRAY:
        forwards = all(stride >= 0 for stride in plain(leaf).strides)
        return _as_tensor(leaf) if forwards else leaf
    return leaf
