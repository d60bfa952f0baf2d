"""What PyTorch does without its dispatcher, and so out of a mode's sight."""

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch

from jitviz.capture.bytecode import is_loading_to_call, is_users_frame
from jitviz.capture.patches import (
    Cleanup,
    SharedPatch,
    intercepting_class,
    set_attribute,
    set_class,
)
from jitviz.capture.recorder import THREAD
from jitviz.capture.text import is_showing
from jitviz.capture.torch import step_numbers
from jitviz.capture.torch.bridge import (
    CONVERTERS,
    LEGACY_CONSTRUCTORS,
    converter,
    legacy_constructor,
)
from jitviz.capture.torch.mode import RecordingMode, recording_modes
from jitviz.dialects.torch import private

Function = Callable[..., Any]

# They read their second argument's memory directly.
_READS_LENGTHS = ("lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence")


def _reading(name: str, *, lends: bool = False, users_only: bool = False) -> Function:
    """A method that reads a tensor's memory, and with `lends` may go on reading or write it."""
    original = getattr(torch.Tensor, name)

    @wraps(original)
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if users_only and not is_users_frame(sys._getframe(1)):
            return original(self, *args, **kwargs)
        digests = {mode: mode.escape(f"torch.Tensor.{name}", self) for mode in recording_modes()}
        with private.modes_disabled():
            result = original(self, *args, **kwargs)
        for mode in digests if lends else ():
            # Only an array can be watched to its end. Other loans last for the whole trace.
            borrower = result if name == "numpy" else mode.recorder
            tensor = private.untransformed(self)
            value = mode.tensors.value_of(tensor)
            mode.recorder.loans.lend(value, private.unlinked(tensor), borrower, digests[mode])
        return result

    return method


def _number(name: str) -> Function:
    """`torch.tensor([a, b])` reads each tensor's number with the mode switched off."""
    original = getattr(torch.Tensor, name)

    @wraps(original)
    def method(self: torch.Tensor) -> Any:
        before = [(mode, len(mode.recorder.graph)) for mode in recording_modes()]
        number = original(self)
        for mode, length in before:
            if len(mode.recorder.graph) == length:
                operands = (mode.tensors.value_of(private.untransformed(self)),)
                mode.recorder.guard("aten._local_scalar_dense.default", operands, self.item())
        return number

    return method


def _text(name: str) -> Function:
    original = getattr(torch.Tensor, name)

    @wraps(original)
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> str:
        if not is_showing(sys._getframe(1)):
            for mode in recording_modes():
                mode.escape("python.str", self)
        with private.modes_disabled():
            return original(self, *args, **kwargs)

    return method


def _reading_second(op: str, original: Function) -> Function:
    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        second = args[1] if len(args) > 1 else kwargs.get("tensor_indices_or_sections")
        if isinstance(second, torch.Tensor) and second.dtype is torch.int64:
            for mode in recording_modes():
                mode.escape(op, second)
        result = original(*args, **kwargs)
        if op == "torch._pad_packed_sequence":  # it writes the lengths, which follow from that
            for mode in recording_modes():
                mode.recorder.loans.record_write(mode.tensors.value_of(result[1]), result[1])
        return result

    return stand_in


def _record(op: str, args: tuple[Any, ...], run: Callable[[], Any], written: Any = None) -> Any:
    for mode in recording_modes():
        run = partial(mode.record_undispatched, op, args, run, written)
    return run()


def _random_state_function(name: str) -> Function:
    original = vars(torch)[name]

    def run_unseen(args: tuple[Any, ...]) -> Any:
        with private.modes_disabled():
            return original(*args)

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        args = (*args, *kwargs.values())  # each takes at most one
        if name == "manual_seed":
            args = tuple(map(int, args))
        streams = [mode.recorder.streams["torch"] for mode in recording_modes()]
        for stream in streams:
            stream.settle()
        result = _record(f"torch.{name}", args, partial(run_unseen, args))
        for stream in streams:
            stream.mark()
        return result

    return stand_in


def _one_hot(original: Function) -> Function:
    """Its range check reads the least and greatest label, which would become guards."""

    def run_unseen(tensor: torch.Tensor, num_classes: int) -> Any:
        with private.modes_disabled():
            return original(tensor, num_classes)

    @wraps(original)
    def stand_in(input: Any, num_classes: Any = -1) -> Any:
        args = (input, num_classes)
        is_plain = type(input) is torch.Tensor and private.untransformed(input) is input
        if not is_plain or type(num_classes) is not int or num_classes < 1:
            return original(*args)
        return _record("aten.one_hot.default", args, partial(run_unseen, *args))

    return stand_in


def _set_data(self: torch.Tensor, data: torch.Tensor) -> None:
    def assign() -> None:
        with private.hidden_from_modes():
            private.TensorBase.data.__set__(self, data)

    if not torch.nn.parameter.is_lazy(self):
        _record("torch.set_data", (self, data), assign, written=self)
        return
    assign()
    for mode in recording_modes():
        mode.tensors.values[id(self)] = (weakref.ref(self), mode.tensors.value_of(data))


def _get_grad(self: torch.Tensor) -> torch.Tensor | None:
    grad = private.TensorBase.grad.__get__(self)
    for mode in recording_modes():
        mode.backward.note_read(self, grad)
    return grad


def _set_grad(self: torch.Tensor, grad: torch.Tensor | None = None) -> None:
    private.TensorBase.grad.__set__(self, grad)
    for mode in recording_modes():
        if grad is None:
            mode.backward.note_cleared(self)
        else:
            mode.backward.store("torch.set_grad", self, grad)


@cache
def _tensor_members() -> dict[str, Any]:
    return {
        "numpy": _reading("numpy", lends=True),
        "__dlpack__": _reading("__dlpack__", lends=True),
        "apply_": _reading("apply_", lends=True),
        "data_ptr": _reading("data_ptr", lends=True, users_only=True),
        "tolist": _reading("tolist"),
        "__reduce_ex__": _reading("__reduce_ex__"),
        **{name: _number(name) for name in ("__float__", "__int__", "__index__", "__complex__")},
        **{name: _text(name) for name in ("__repr__", "__format__")},
        "tensor_split": _reading_second("torch.tensor_split", torch.Tensor.tensor_split),
        "data": property(private.TensorBase.data.__get__, _set_data),
        "grad": property(_get_grad, _set_grad, _set_grad),
    }


@cache
def stand_ins() -> dict[Any, dict[str, Function]]:
    """By module, then by name."""
    seeding = ("manual_seed", "get_rng_state", "set_rng_state")
    random = {name: _random_state_function(name) for name in seeding}
    functions = private.variable_functions
    return {
        torch: {
            **{name: converter(name) for name in CONVERTERS},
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


def _applies(frame: Any, name: str, real: Any) -> bool:
    if isinstance(real, type):  # a class stays itself, unless it is only being called
        return bool(THREAD.recorders) and is_users_frame(frame) and is_loading_to_call(frame, name)
    # A module that is being imported would keep the stand-in for good.
    importing = frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")
    return bool(THREAD.recorders) and not (importing and frame.f_globals["__name__"] != "__main__")


@cache
def _intercepting_classes() -> dict[Any, type]:
    constructors = {name: legacy_constructor(name) for name in LEGACY_CONSTRUCTORS}
    return {
        module: intercepting_class(
            module, functions | (constructors if module is torch else {}), _applies
        )
        for module, functions in stand_ins().items()
    }


def _patch(undo: Cleanup) -> None:
    for module, cls in _intercepting_classes().items():
        set_class(undo, module, cls)
    for name, member in _tensor_members().items():
        set_attribute(undo, torch.Tensor, name, member)
    step_numbers.patch(undo)


_PATCH = SharedPatch(_patch)


def start_capture(recorder: Any, cleanup: Cleanup) -> None:
    recorder.torch = RecordingMode(recorder)
    _PATCH.use(cleanup)
    recorder.torch.start(cleanup)
