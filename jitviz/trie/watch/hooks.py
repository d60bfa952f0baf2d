"""`step=`: marking the steps of a loop that the user cannot edit."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from jitviz.capture.patches import Cleanup
from jitviz.dialects.torch import private


class _Hook:
    def __init__(self, owner: Any, callback: Callable[[], None]) -> None:
        self._owner = id(owner)
        self._callback = callback
        self._thread = threading.get_ident()
        self.handle: Any = None

    def remove(self) -> None:
        self._thread = 0
        if self.handle is not None:
            self.handle.remove()

    @private.never_compile
    def __call__(self, owner: Any, *call: Any) -> None:
        if torch.compiler.is_compiling():
            return  # or the hook would break the graph
        if id(owner) == self._owner and threading.get_ident() == self._thread:
            self._callback()

    def __reduce__(self) -> Any:
        # A copy or pickle of the model gets `{}.get`, which hands a call's arguments back.
        return getattr, ({}, "get")


def after_each_step(optimizer: Any, callback: Callable[[], None], cleanup: Cleanup) -> None:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it
    _attach(optimizer.register_step_post_hook, _Hook(optimizer, callback), cleanup)


def before_each_call(module: Any, callback: Callable[[], None], cleanup: Cleanup) -> None:
    register = module.register_forward_pre_hook
    # This layer leaves its fast path if it has a hook, and scripted modules take none.
    if isinstance(module, torch.nn.TransformerEncoderLayer | torch.jit.ScriptModule):
        register = torch.nn.modules.module.register_module_forward_pre_hook
    _attach(register, _Hook(module, callback), cleanup)


def _attach(register: Callable[[Any], Any], hook: _Hook, cleanup: Cleanup) -> None:
    cleanup.callback(hook.remove)
    hook.handle = register(hook)
