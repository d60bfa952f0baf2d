"""Every private PyTorch name that jitviz uses. Each has a test in test_torch_private.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _python_dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
OpOverload = torch._ops.OpOverload
# The class behind `torch.Tensor`, whose methods a trace leaves as they are.
TensorBase: Any = torch._C.TensorBase
# The functions behind packed sequences and recurrent layers.
variable_functions: Any = torch._VF

# `data_ptr`, which older releases have alone, would make a copy-on-write tensor copy itself.
address_of: Callable[[Any], int] = getattr(TensorBase, "const_data_ptr", TensorBase.data_ptr)

hidden_from_modes: Callable[[], Any] = torch._C._DisableTorchDispatch
modes_disabled: Callable[[], Any] = _python_dispatch._disable_current_modes
transforms_disabled: Callable[[], Any] = torch._C._DisableFuncTorch
autocast_disabled: Callable[[], Any] = torch._C._DisableAutocast
active_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack

current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
current_backward_id: Callable[[], int] = torch._C._current_graph_task_id
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr


def sequence_number(autograd_node: Any) -> int:
    return autograd_node._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def schema_of(op: Any) -> Any:
    return op._schema


def version_of(tensor: torch.Tensor) -> int:
    """A count of in-place writes. Tensors made in inference mode keep none."""
    return 0 if tensor.is_inference() else tensor._version


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ops are dispatched on, beneath the wrappers of `vmap` and `func.grad`."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def generator_address(generator: Any) -> int:
    """The same for the user's generator and for the fresh object that an op is given."""
    return generator._cdata


def unlinked(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that does not keep `tensor` alive."""
    with hidden_from_modes():
        return TensorBase.data.__get__(tensor)


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A leaf's `.grad`, read without a running trace seeing it."""
    return TensorBase.grad.__get__(tensor) if tensor.is_leaf or tensor.retains_grad else None


def push_mode(mode: Any) -> None:
    """Unlike `with mode:`, this sets no global flag for traces in two threads to mix up."""
    torch._C._push_on_torch_dispatch_stack(mode)


def remove_mode(mode: Any) -> None:
    """Take `mode` off this thread's stack, if it is there, wherever it is."""
    if mode in active_modes():
        above = []
        while (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
            above.append(top)
        for other in reversed(above):
            push_mode(other)


def stance_restorer() -> tuple[Callable[[Any], Any], Any]:
    """A function and its argument that bring back the present `torch.compiler.set_stance`."""
    eval_frame = torch._dynamo.eval_frame
    return eval_frame._set_stance, eval_frame._stance


def never_compile(function: Any) -> Any:
    """Keep `torch.compile` out of a function's calls, with no wrapper and without loading it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def recompile_reporter() -> tuple[Any, str]:
    """The owner and name of the function that is given a frame about to be compiled again."""
    return torch._dynamo.convert_frame, "get_and_maybe_log_recompilation_reasons"


def graph_break_reporter() -> tuple[Any, str]:
    """The class and name of the method that logs each graph break."""
    return torch._dynamo.symbolic_convert.InstructionTranslatorBase, "log_graph_break"


def graph_break_site(translator: Any, error: Exception) -> tuple[str, int, str]:
    """The file, line and function of the break that the reporter was called for."""
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    if stack:
        return stack[-1].filename, stack[-1].lineno or 0, stack[-1].name
    return translator.f_code.co_filename, translator.lineno, translator.f_code.co_name
