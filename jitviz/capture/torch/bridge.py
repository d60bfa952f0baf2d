"""Traced NumPy arrays on their way into PyTorch."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from jitviz.capture.numpy.arguments import Call, Foreign, innermost_recorder
from jitviz.capture.numpy.escapes import call_untraced
from jitviz.capture.numpy.traced import Traced
from jitviz.dialects import plain
from jitviz.dialects.torch import DIALECT, private
from jitviz.ir import Form, map_leaves

CONVERTERS = ("from_numpy", "as_tensor", "tensor", "asarray")
LEGACY_CONSTRUCTORS = tuple(
    f"{kind}Tensor" for kind in ("", "Float", "Double", "Half", "Long", "Int", "Byte", "Bool")
)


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


def legacy_constructor(name: str) -> Callable[..., Any]:
    """`torch.FloatTensor` or one of its kin."""
    original = vars(torch)[name]

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _is_convertible(args[0]):
            dtype = torch.get_default_dtype() if name == "Tensor" else original.dtype
            return _as_tensor(args[0], dtype=dtype)
        return call_untraced(f"torch.{name}", original, args, kwargs)

    return stand_in


class Bridge:
    @classmethod
    def handle(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The `__torch_function__` of traced NumPy arrays, which PyTorch wants on a class."""
        name = getattr(function, "__name__", "function")
        if name in CONVERTERS and function is vars(torch)[name]:
            return converter(name)(*args, **(kwargs or {}))
        if name in ("__getitem__", "__setitem__"):
            # PyTorch would make a tensor of an index array anyway, and so it stays traced.
            index = map_leaves(
                args[1], lambda leaf: _as_tensor(leaf) if _is_convertible(leaf) else leaf
            )
            args = (args[0], index, *args[2:])
        return call_untraced(f"torch.{name}", function, args, kwargs or {})


def _is_convertible(obj: Any) -> bool:
    is_array = isinstance(obj, Traced) and obj._value.type.form is Form.ARRAY
    return is_array and all(stride >= 0 for stride in plain(obj).strides)
