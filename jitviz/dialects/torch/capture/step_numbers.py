"""The numbers that an optimiser works out from its step count, such as Adam's bias correction.

Read with `item()`, the count would be a guard, and no later step would replay. So Python's
arithmetic on it is recorded, and the ops that take the results get them as operands.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from jitviz.capture.patches import Cleanup, set_attribute
from jitviz.dialects.numpy import ops
from jitviz.dialects.numpy.dialect import DIALECT
from jitviz.dialects.torch import private
from jitviz.dialects.torch.capture.mode import RecordingMode, recording_modes
from jitviz.ir import Kind, Value, leaves_in, map_leaves

_ITEM = "aten._local_scalar_dense.default"
_PLAIN = (int, float, np.float32, np.float64)


class StepNumber:
    """Not a subclass of `float`, which compiled code would read unseen."""

    __slots__ = ("mode", "number", "value")
    __array_ufunc__ = None

    def __init__(self, mode: RecordingMode, op: str, args: tuple[Any, ...], number: Any) -> None:
        mode.recorder.prepare([item for item in args if type(item) is Value])
        outputs = [(number, DIALECT.type_of(number), None)]
        self.value = mode.recorder.record(op, args, outputs)[0]
        self.mode, self.number = mode, number

    def __float__(self) -> float:
        self.mode.recorder.guard("python.float", (self.value,), float(self.number))
        return float(self.number)

    def __bool__(self) -> bool:
        return bool(float(self))

    def __neg__(self) -> "StepNumber":
        return StepNumber(self.mode, "numpy.operator.neg", (self.value,), -self.number)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        given: list[Any] = []

        def unwrap(leaf: Any) -> Any:
            if type(leaf) is StepNumber or isinstance(leaf, float):
                given.append(leaf)
            return leaf.number if type(leaf) is StepNumber else leaf

        args, kwargs = map_leaves((args, kwargs or {}), unwrap)
        mode = next(leaf.mode for leaf in given if type(leaf) is StepNumber)
        matches: list[bool] = []  # for each op of the call
        try:
            mode.find_numbers = partial(_substitute, given, matches)
            return function(*args, **kwargs)
        finally:
            mode.find_numbers = None
            # Unless the call was one op that took them as they are, they may be baked in.
            if matches != [True]:
                for leaf in given:
                    float(leaf)


def _substitute(
    given: list[Any], matches: list[bool], args: Any, kwargs: Any, operands: list[Value]
) -> Any:
    """Put values in an op's arguments, if its floats are those that the call was `given`."""
    arrived = [leaf for leaf in leaves_in((args, dict(kwargs))) if type(leaf) is float]
    matches.append(arrived == [getattr(leaf, "number", leaf) for leaf in given])
    if not matches[-1]:
        return args, kwargs
    operands += [leaf.value for leaf in given if type(leaf) is StepNumber]
    recorded = (leaf.value if type(leaf) is StepNumber else float(leaf) for leaf in given)
    return map_leaves((args, dict(kwargs)), lambda x: next(recorded) if type(x) is float else x)


def _binary(name: str, *, reflected: bool = False) -> Callable[[StepNumber, Any], Any]:
    op, function = f"numpy.operator.{name}", ops.operator_function(name)

    def method(self: StepNumber, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        if type(other) not in (StepNumber, *_PLAIN):
            return function(*(float(self) if item is self else item for item in pair))
        result = function(*(getattr(item, "number", item) for item in pair))
        args = tuple(getattr(item, "value", item) for item in pair)
        if name not in ops.COMPARISONS:
            return StepNumber(self.mode, op, args, result)
        self.mode.recorder.record(op, args, kind=Kind.GUARD, expected=result)
        return result

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(StepNumber, f"__{_name}__", _binary(_name))
    setattr(StepNumber, f"__r{_name}__", _binary(_name, reflected=True))
for _name in ops.COMPARISONS:
    setattr(StepNumber, f"__{_name}__", _binary(_name))


def _reading(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def read(tensor: Any) -> Any:
        modes = recording_modes()
        is_count = type(tensor) is torch.Tensor and tensor.is_floating_point()
        if len(modes) != 1 or not is_count:
            return original(tensor)
        with private.hidden_from_modes():
            number = original(tensor)
        operands = (modes[0].tensors.value_of(tensor),)
        if _may_stand_for_floats():
            return StepNumber(modes[0], _ITEM, operands, number)
        modes[0].recorder.guard("torch.step_count", operands, number)
        return number

    return read


@cache
def _may_stand_for_floats() -> bool:
    """Older releases ask only a tensor's stand-in for its `__torch_function__`."""
    handler = classmethod(lambda *_, **__: True)
    number = type("Number", (), {"__torch_function__": handler})()
    with private.hidden_from_modes():
        tensor = torch.zeros(1)
        try:
            return tensor.add(tensor, alpha=number) is private.foreach_mul([tensor], [number])
        except TypeError:
            return False


def patch(undo: Cleanup) -> None:
    for module, name in private.optimiser_number_readers():
        set_attribute(undo, module, name, _reading(getattr(module, name)))
