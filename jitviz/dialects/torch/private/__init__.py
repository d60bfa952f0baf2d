"""Every private PyTorch name that jitviz uses. Each has a test in test_torch_private.py."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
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

foreach_mul: Callable[..., Any] = torch._foreach_mul
foreach_norm: Callable[..., Any] = torch._foreach_norm

hidden_from_modes: Callable[[], Any] = torch._C._DisableTorchDispatch
modes_disabled: Callable[[], Any] = _python_dispatch._disable_current_modes
transforms_disabled: Callable[[], Any] = torch._C._DisableFuncTorch
autocast_disabled: Callable[[], Any] = torch._C._DisableAutocast
active_modes: Callable[[], list[Any]] = _python_dispatch._get_current_dispatch_mode_stack
# Unlike `with mode:`, this sets no global flag for traces in two threads to mix up.
push_mode: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack

current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node
current_backward_id: Callable[[], int] = torch._C._current_graph_task_id
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")  # of an autograd node
# Has a function called when the backward pass that is running ends.
after_backward: Callable[[Any], None] = torch.autograd.Variable._execution_engine.queue_callback

is_view: Callable[[Any], bool] = TensorBase._is_view
schema_of: Callable[[Any], Any] = attrgetter("_schema")
# The same for the user's generator and for the fresh object that an op is given.
generator_address: Callable[[Any], int] = attrgetter("_cdata")

_MARK_DEPTH = 8  # frames from a mode to the code that set a profiler's mark, with some to spare


def recomputed_function_id(frame: FrameType | None) -> int | None:
    """The id of the function that a checkpoint without reentry is running again, around `frame`."""
    while frame is not None and not is_backward_engine(frame):
        is_torch = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_torch and frame.f_code.co_name == "recompute_fn":
            return id(frame.f_locals["fn"])
        frame = frame.f_back
    return None


_ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__


def is_backward_engine(frame: Any) -> bool:
    """Whether autograd itself is running below this frame, and no Python function."""
    return frame is not None and frame.f_code is _ENGINE_CODE


def kernel_of(op: Any) -> Callable[..., Any]:
    """What a call of the op calls, which saves a frame."""
    return op._op if type(op) is OpOverload else op


def version_of(tensor: torch.Tensor) -> int:
    """A count of in-place writes. Tensors made in inference mode keep none."""
    return 0 if tensor.is_inference() else tensor._version


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that ops are dispatched on, beneath the wrappers of `vmap` and `func.grad`."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def unlinked(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that does not keep `tensor` alive."""
    with hidden_from_modes():
        return TensorBase.data.__get__(tensor)


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A leaf's `.grad`, read without a running trace seeing it."""
    return TensorBase.grad.__get__(tensor) if tensor.is_leaf or tensor.retains_grad else None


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
    """The owner and name of the function that compiles a frame, or refuses at the limit."""
    return torch._dynamo.convert_frame, "_compile"


def exceeded_limit(call: Mapping[str, Any]) -> str | None:
    """`recompile_limit (8)`, if a call of the reporter with these arguments is past a limit."""
    exceeds = torch._dynamo.cache_size.exceeds_recompile_limit
    is_exceeded, name = exceeds(call["cache_size"], call["compile_id"])
    return f"{name} ({getattr(torch._dynamo.config, name)})" if is_exceeded else None


def raises_at_limit(call: Mapping[str, Any]) -> bool:
    return call["one_graph"] or torch._dynamo.config.fail_on_recompile_limit_hit


def suppressed_error(call: Mapping[str, Any], error: Exception) -> str:
    """The first line of a back end's error, if Dynamo will run the frame eagerly and not raise."""
    dynamo = torch._dynamo
    is_suppressed = dynamo.config.suppress_errors and not call["one_graph"]
    if not (is_suppressed and isinstance(error, dynamo.exc.BackendCompilerFailed)):
        return ""
    cause = error.inner_exception
    return f"the back end raised {type(cause).__name__}: {cause}".partition("\n")[0]


def guard_failure(entry: Any, call: Mapping[str, Any]) -> str:
    """Why a compiled graph does not suit this call of the reporter, in Dynamo's words."""
    backend = torch._dynamo.eval_frame.innermost_backend(call["compiler_fn"])
    return torch._dynamo.guards.get_guard_fail_reason(
        entry.guard_manager, entry.code, call["locals"], entry.compile_id, backend, True
    )


def first_failed_guard(
    entry: Any, call: Mapping[str, Any], is_checked: Callable[[str], bool]
) -> str | None:
    """Check a copy of a graph's guards, on the sources, such as `L['x']`, that are chosen."""
    root = entry.guard_manager.root.clone_manager(lambda guards: is_checked(guards.get_source()))
    outcome = root.check_verbose(call["locals"])
    return None if outcome.result else " ".join(outcome.verbose_code_parts)


def codes_past_limit() -> list[tuple[CodeType, int]]:
    """The functions that Dynamo has refused to compile again, each with its number of graphs.

    Dynamo keeps no list of them. But it counts its refusals, and a function's attempts.
    """
    frames = torch._dynamo.convert_frame
    if not any("ecompile limit" in text for text in torch._dynamo.utils.counters["unimplemented"]):
        return []
    found = []
    for code in filter(None, (reference() for reference in frames.input_codes.seen)):
        entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
        ids: list[Any] = [entry.compile_id for entry in entries]
        if ids:
            compiled = max(compile_id.frame_compile_id for compile_id in ids) + 1
            if frames.FRAME_COMPILE_COUNTER[ids[0].frame_id] > compiled:
                found.append((code, len(ids)))
    return found


def is_under_compile(frame: FrameType | None) -> bool:
    """Whether a compiled function called this frame, with no `torch.compiler.disable` between."""
    path = torch._dynamo.eval_frame.__file__
    while frame is not None:
        if frame.f_code.co_filename == path and frame.f_code.co_name in ("compile_wrapper", "_fn"):
            return frame.f_code.co_name == "compile_wrapper"
        frame = frame.f_back
    return False


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether this is what `torch.compile` puts around a function."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def is_compiled_result(array: object) -> bool:
    """Whether a compiled graph with a backward pass gave this."""
    return type(getattr(array, "grad_fn", None)).__name__ == "CompiledFunctionBackward"


INDUCTOR = "torch._inductor.async_compile"  # each module that Inductor generates imports this


def is_in_inductors_code(frame: FrameType | None) -> bool:
    """Whether code that Inductor generated called an op, perhaps through a graph's first check."""
    while frame and (frame.f_globals is _OPS_GLOBALS or is_first_run_check(frame.f_code)):
        frame = frame.f_back
    return frame is not None and "async_compile" in frame.f_globals


_OPS_GLOBALS = vars(torch._ops)


def is_seeding_backward(frame: FrameType | None) -> bool:
    """Whether this frame makes the gradient of 1 that a backward pass from a scalar starts with."""
    return frame is not None and frame.f_code is torch.autograd._make_grads.__code__


def break_graph() -> None:
    torch._dynamo.graph_break()


def is_dynamo_wrapper(code: CodeType) -> bool:
    """Whether Dynamo put this function around one of PyTorch's own modules, its variable `fn`."""
    return code.co_filename == torch._dynamo.external_utils.__file__


def resumed_function(code: CodeType) -> tuple[str, int] | None:
    """For the code that follows a graph break: its function's name, and the break's line."""
    found = re.fullmatch(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_(\d+))+", code.co_name)
    return (found[1], int(found[2])) if found else None


_COMPILE_STATE = torch._guards._TLS


def current_compile() -> Any:
    """The compile that this thread is in, or None. A backward graph is compiled when it first runs.

    `CompileContext.try_get` raises and catches an error to say None, which a tiny op feels.
    """
    return _COMPILE_STATE.__dict__.get("compile_context")


def is_first_run_check(code: CodeType) -> bool:
    """Whether this is the mode that reads each parameter's `.data` in a graph's first run."""
    return code.co_qualname == "_AnalyzeCustomOpInputOutputMode.__torch_dispatch__"


def graph_break_reporter() -> tuple[Any, str]:
    """The class and name of the method that logs each graph break."""
    return torch._dynamo.symbolic_convert.InstructionTranslatorBase, "log_graph_break"


def graph_break_site(translator: Any, error: Exception) -> tuple[str, int, str]:
    """The file, line and function of the break that the reporter was called for."""
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    if stack:
        return stack[-1].filename, stack[-1].lineno or 0, stack[-1].name
    return translator.f_code.co_filename, translator.lineno, translator.f_code.co_name


def optimiser_number_readers() -> list[tuple[Any, str]]:
    """The module and name of the function through which each optimiser reads its step count."""
    names = ("adam", "adamax", "adagrad", "nadam", "radam")
    return [(sys.modules[f"torch.optim.{name}"], "_get_value") for name in names]


def script_class_name(script_object: Any) -> str:
    return script_object._type().name()


def global_module_hooks(*, backward: bool) -> tuple[Any, ...]:
    """The hooks that run for every module."""
    registry = torch.nn.modules.module
    tables = [registry._global_forward_pre_hooks, registry._global_forward_hooks]
    if backward:
        tables += [registry._global_backward_pre_hooks, registry._global_backward_hooks]
    return tuple(hook for table in tables for hook in table.values())


def global_optimiser_hooks() -> tuple[Any, ...]:
    """The hooks that run around every optimiser's step."""
    registry = sys.modules["torch.optim.optimizer"]
    tables = (registry._global_optimizer_pre_hooks, registry._global_optimizer_post_hooks)
    return tuple(hook for table in tables for hook in table.values())


def gradient_settings(tensor: Any) -> tuple[Any, ...]:
    """Whether it gets a gradient, then the hooks that see that."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return tensor.requires_grad, *(hook for table in tables if table for hook in table.values())


def overload_of(target: object) -> OpOverload | None:
    """The op that an FX node calls, if it calls one. ExecuTorch wraps each."""
    overload = target if isinstance(target, OpOverload) else getattr(target, "_op", None)
    return overload if isinstance(overload, OpOverload) else None


def stepping_optimiser(frame: FrameType | None) -> Any:
    """The optimiser whose step begins or ends with the profiler's mark that `frame` handles."""
    for _ in range(_MARK_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def saved_by(autograd_node: Any) -> list[object]:
    """What it holds for its backward pass, or what a hook packed instead. Nothing is unpacked."""
    found: list[object] = []
    kind: type = type(autograd_node)
    for name in _saved_names(kind):
        with suppress(RuntimeError):  # a backward pass has freed it
            saved = getattr(autograd_node, name)
            found += [item.data for item in (saved if type(saved) is tuple else (saved,))]
    return [part for item in found for part in (item if type(item) is tuple else (item,))]


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def components_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that a sparse or nested one is made of. They share its storages."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return []
    with hidden_from_modes():
        tensor = tensor.detach()
        if tensor.layout is torch.sparse_coo:
            return [tensor._indices(), tensor._values()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        return [tensor.values()]


def may_sum_in_place(gradient: torch.Tensor) -> bool:
    """Whether autograd adds to this gradient in place, if nothing else holds it."""
    if gradient.layout is not torch.strided or gradient.is_nested or is_view(gradient):
        return False
    return gradient.nbytes == gradient.untyped_storage().nbytes()
