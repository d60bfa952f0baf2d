"""Traced NumPy arrays on their way into PyTorch."""

import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from jitviz.capture.bytecode import being_called, running_step
from jitviz.dialects import plain
from jitviz.dialects.numpy.capture.arguments import Foreign, SplitCall, innermost_recorder
from jitviz.dialects.numpy.capture.stand_ins import TracedArray, TracedNumber
from jitviz.dialects.numpy.capture.traced import call_untraced
from jitviz.dialects.numpy.duck import DuckArray
from jitviz.dialects.torch import private
from jitviz.dialects.torch.dialect import DIALECT
from jitviz.ir import map_leaves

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
        capture = recorder.captures.get(DIALECT.name) if recorder else None
        if recorder is None or capture is None or recorder.depth:
            return call_untraced(op, original, args, kwargs)
        call = SplitCall(recorder)
        try:
            passed, recorded = call.split(args)
        except Foreign:
            return call_untraced(op, original, args, kwargs)
        recorder.prepare(call.operands)
        with private.modes_disabled():
            tensor = original(*passed, **kwargs)
        shared = not tensor.untyped_storage().resizable()
        outputs = [(tensor, DIALECT.type_of(tensor), call.operands[0].buffer if shared else None)]
        value = recorder.record(op, recorded, outputs, kwargs)[0]
        return capture.bind(tensor, value)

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
            index = map_leaves(args[1], lambda x: _as_tensor(x) if _is_convertible(x) else x)
            args = (args[0], index, *args[2:])
        return call_untraced(f"torch.{name}", function, args, kwargs or {})


def _is_convertible(obj: object) -> bool:
    is_array = isinstance(obj, TracedNumber) and type(plain(obj)) is np.ndarray
    return is_array and all(stride >= 0 for stride in plain(obj).strides)


def _torch_function(_: TracedNumber) -> Callable[..., Any]:
    # `torch.FloatTensor(x)` and its kin take whatever has this for a storage.
    frame = sys._getframe(1)
    step = running_step(frame)
    names = {load.argument for load in step.operands[0]} if step and step.is_call else ()
    if "new" in names or isinstance(being_called(frame), type):
        raise AttributeError("__torch_function__")
    return Bridge.handle


TracedNumber.__torch_function__ = property(_torch_function)


def _spreads_an_index() -> bool:
    """Whether `x[index]` becomes `x[tuple(index)]` before the index is asked, as it used to."""

    class Rows(list[list[int]]):
        __torch_function__ = classmethod(lambda *_, **__: None)

    with private.modes_disabled(), warnings.catch_warnings(action="ignore"):
        return torch.zeros(1, device="cpu")[Rows([[0]])] is not None


def _length_outside_subscripts(self: TracedArray) -> int:
    """PyTorch leaves an index whole if it has no length."""
    step = running_step(sys._getframe(1))
    if step and step.op in ("BINARY_SUBSCR", "STORE_SUBSCR"):
        raise TypeError("a traced array has no length as an index")
    return DuckArray.__len__(self)


if _spreads_an_index():
    TracedArray.__len__ = _length_outside_subscripts  # type: ignore[method-assign]
