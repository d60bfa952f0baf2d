"""What PyTorch does without its dispatcher, and so out of a mode's sight."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.bytecode import is_loading_to_call, is_users_frame
from jitviz.capture.patches import Cleanup, Patch, SharedPatch, interception, set_attribute
from jitviz.capture.recorder import THREAD
from jitviz.capture.text import is_showing
from jitviz.dialects.torch import devices, private
from jitviz.dialects.torch.capture import accelerators, bridge, step_numbers
from jitviz.dialects.torch.capture.mode import record_in_all, record_unseen, recording_modes, unseen
from jitviz.ir.files import OWN_FOLDER

Function = Callable[..., Any]

# They read their second argument's memory directly.
_READS_LENGTHS = ("lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence")


def _is_ours(frame: FrameType | None) -> bool:
    """Whether jitviz called PyTorch's own method, and a function mode sent the call on to this.

    `torch.set_default_device` is such a mode.
    """
    is_sent_on = False
    while frame and frame.f_code.co_name == "__torch_function__":
        frame, is_sent_on = frame.f_back, True
    return is_sent_on and frame is not None and frame.f_code.co_filename.startswith(OWN_FOLDER)


def _reading(name: str, *, lends: bool = False, users_only: bool = False) -> Function:
    """A method that reads a tensor's memory, and with `lends` may go on reading or write it."""
    original = getattr(Tensor, name)

    @wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(caller := sys._getframe(1)) or (users_only and not is_users_frame(caller)):
            return original(self, *args, **kwargs)
        digests = {mode: mode.escape(f"torch.Tensor.{name}", self) for mode in recording_modes()}
        result = unseen(original, self, *args, **kwargs)
        for mode, digest in digests.items() if lends else ():
            # Only an array can be watched to its end. Others may last for the whole trace.
            borrower = result if name == "numpy" else mode.recorder
            tensor = private.untransformed(self)
            value = mode.tensors.value_of(tensor)
            mode.recorder.shared_memory.lend(value, private.unlinked(tensor), borrower, digest)
        return result

    return method


def _number(original: Function) -> Function:
    """`torch.tensor([a, b])` reads each tensor's number with the mode switched off."""

    @wraps(original)
    def method(self: Tensor) -> Any:
        before = [(mode, len(mode.recorder.graph)) for mode in recording_modes()]
        number = original(self)
        for mode, length in before:
            if len(mode.recorder.graph) == length:
                operands = (mode.tensors.value_of(private.untransformed(self)),)
                mode.recorder.guard("aten._local_scalar_dense.default", operands, self.item())
        return number

    return method


def _text(original: Function) -> Function:
    @wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> str:
        if not is_showing(sys._getframe(1)):
            for mode in recording_modes():
                mode.escape("python.str", self)
        return unseen(original, self, *args, **kwargs)

    return method


def _reading_second(op: str, original: Function) -> Function:
    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        second = args[1] if len(args) > 1 else kwargs.get("tensor_indices_or_sections")
        if isinstance(second, Tensor) and second.dtype is torch.int64:
            for mode in recording_modes():
                mode.escape(op, second)
        result = original(*args, **kwargs)
        if op == "torch._pad_packed_sequence":  # it writes the lengths, which follow from that
            for mode in recording_modes():
                lengths = mode.tensors.value_of(result[1])
                mode.recorder.shared_memory.record_write(lengths, result[1])
        return result

    return stand_in


def _random_state_function(name: str) -> Function:
    original = vars(torch)[name]

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        args = (*args, *kwargs.values())  # each takes at most one
        if name == "manual_seed":
            args = tuple(map(int, args))
        return record_unseen(f"torch.{name}", args, partial(original, *args), moves_generators=True)

    return stand_in


def _one_hot(original: Function) -> Function:
    """Its range check reads the least and greatest label, which would become guards."""

    @wraps(original)
    def stand_in(input: Any, num_classes: Any = -1) -> Any:
        args = (input, num_classes)
        is_plain = type(input) is Tensor and private.untransformed(input) is input
        if not is_plain or type(num_classes) is not int or num_classes < 1:
            return original(*args)
        return record_unseen("aten.one_hot.default", args, partial(original, *args))

    return stand_in


def _set_data(self: Tensor, data: Tensor) -> None:
    def assign() -> None:
        with private.hidden_from_modes():
            private.TensorBase.data.__set__(self, data)

    if _is_ours(sys._getframe(1)):
        assign()
        return
    if not torch.nn.parameter.is_lazy(self):
        record_in_all("torch.set_data", (self, data), assign, written=self)
        return
    assign()
    for mode in recording_modes():
        mode.tensors.values.put(self, mode.tensors.value_of(data))


def _get_grad(self: Tensor) -> Tensor | None:
    grad = private.TensorBase.grad.__get__(self)
    for mode in () if _is_ours(sys._getframe(1)) else recording_modes():
        mode.backward.note_read(self, grad)
    return grad


def _set_grad(self: Tensor, grad: Tensor | None = None) -> None:
    private.TensorBase.grad.__set__(self, grad)
    for mode in () if _is_ours(sys._getframe(1)) else recording_modes():
        if grad is None:
            mode.backward.note_cleared(self)
        else:
            mode.backward.store("torch.set_grad", self, grad)


@cache
def _tensor_members() -> dict[str, object]:
    numbers = ("__float__", "__int__", "__index__", "__complex__")
    return {
        "numpy": _reading("numpy", lends=True),
        "__dlpack__": _reading("__dlpack__", lends=True),
        "apply_": _reading("apply_", lends=True),
        "data_ptr": _reading("data_ptr", lends=True, users_only=True),
        "tolist": _reading("tolist"),
        "__reduce_ex__": _reading("__reduce_ex__"),
        **{name: _number(getattr(Tensor, name)) for name in numbers},
        **{name: _text(getattr(Tensor, name)) for name in ("__repr__", "__format__")},
        "tensor_split": _reading_second("torch.tensor_split", Tensor.tensor_split),
        "data": property(private.TensorBase.data.__get__, _set_data),
        "grad": property(_get_grad, _set_grad, _set_grad),
    }


def stand_ins() -> dict[ModuleType, dict[str, Function]]:
    """By module, then by name. An extension may add its accelerator at any time."""
    return _own_stand_ins() | accelerators.stand_ins(devices.accelerator())


@cache
def _own_stand_ins() -> dict[ModuleType, dict[str, Function]]:
    seeding = ("manual_seed", "get_rng_state", "set_rng_state")
    random = {name: _random_state_function(name) for name in seeding}
    functions = private.variable_functions
    return {
        torch: {
            **{name: bridge.converter(name) for name in bridge.CONVERTERS},
            **random,
            "tensor_split": _reading_second("torch.tensor_split", torch.tensor_split),
        },
        torch.random: random,
        torch.nn.functional: {"one_hot": _one_hot(vars(torch.nn.functional)["one_hot"])},
        functions: {
            name: _reading_second(f"torch.{name}", getattr(functions, name))
            for name in _READS_LENGTHS
        },
    }


def _applies(frame: FrameType, name: str, real: object) -> bool:
    if isinstance(real, type):  # a class stays itself, unless it is only being called
        return bool(THREAD.recorders) and is_users_frame(frame) and is_loading_to_call(frame, name)
    # A module that is being imported would keep the stand-in for good.
    importing = frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")
    return bool(THREAD.recorders) and not (importing and frame.f_globals["__name__"] != "__main__")


@cache
def _interception(module: ModuleType) -> Patch:
    names = bridge.LEGACY_CONSTRUCTORS if module is torch else ()
    constructors = {name: bridge.legacy_constructor(name) for name in names}
    return interception(module, stand_ins()[module] | constructors, _applies)


@SharedPatch
def patch(undo: Cleanup) -> None:
    for module in stand_ins():
        _interception(module)(undo)
    for name, member in _tensor_members().items():
        set_attribute(undo, Tensor, name, member)
    step_numbers.patch(undo)
    accelerators.refuse_cuda_graphs(undo)
