"""`step=`: marking the steps of a loop that the user cannot edit."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from jitviz.capture.patches import Cleanup
from jitviz.dialects.torch import private


class _StepHook:
    def __init__(self, owner: object, callback: Callable[[], None]) -> None:
        self._owner = id(owner)
        self._callback = callback
        self._thread = threading.get_ident()
        self.handle: RemovableHandle | None = None

    def remove(self) -> None:
        self._thread = 0
        if self.handle is not None:
            self.handle.remove()

    @private.never_compile
    def __call__(self, owner: object, *call: object) -> None:
        if torch.compiler.is_compiling():
            return  # or the hook would break the graph
        if id(owner) == self._owner and threading.get_ident() == self._thread:
            self._callback()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy or pickle of the model gets `{}.get`, which hands a call's arguments back.
        return getattr, ({}, "get")


def call_at_each_step(step: Any, callback: Callable[[], None], cleanup: Cleanup) -> None:
    """Call back after each `step()` of an optimiser, or before each call of a module."""
    if not isinstance(step, torch.nn.Module):
        step = getattr(step, "optimizer", step)  # Accelerate and Lightning wrap it
        register = step.register_step_post_hook
    elif isinstance(step, torch.nn.TransformerEncoderLayer | torch.jit.ScriptModule):
        # This layer leaves its fast path if it has a hook, and scripted modules take none.
        register = torch.nn.modules.module.register_module_forward_pre_hook
    else:
        register = step.register_forward_pre_hook
    hook = _StepHook(step, callback)
    cleanup.callback(hook.remove)
    hook.handle = register(hook)
