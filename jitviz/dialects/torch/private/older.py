"""What newer releases of PyTorch do for a dispatch mode by themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jitviz.dialects.torch import private
from jitviz.dialects.torch.releases import is_before, need

# While a mode is on, the guards of a compiled graph reject the very tensors that it was made for.
GUARDS_FAIL_UNDER_MODES = is_before("2.10")


def accept_higher_order_ops(mode_class: type) -> None:
    """Before 2.9, `torch.cond` and its kin refuse a mode for which they have no rule."""
    if not hasattr(private.TorchDispatchMode, "supports_higher_order_operators"):
        for op in need("torch._ops:_higher_order_ops").values():
            if mode_class not in op.python_key_table:
                op.py_impl(mode_class)(partial(_dispatch, op))


def _dispatch(op: Any, mode: Any, /, *args: object, **kwargs: object) -> object:
    return mode.__torch_dispatch__(op, (), args, kwargs)


def compiler_switch(notify: Callable[[bool], None]) -> tuple[Any, str, Callable[..., Any]]:
    """The owner and name of what turns Dynamo on and off, and a stand-in that tells `notify`.

    It is on in a compiled function, and off again inside each graph that the function calls.
    """
    owner, name = need("torch._dynamo.eval_frame"), "_maybe_set_eval_frame"
    original, set_callback = (
        getattr(owner, name),
        need("torch._C:_dynamo.eval_frame.set_eval_frame"),
    )

    def switch(callback: object) -> object:
        before = set_callback(None)  # or Dynamo would compile `notify`
        try:
            if private.current_compile() is None:
                notify(callback is not None)
        finally:
            original(callback)
        return before

    owner.skip_code(switch.__code__)
    return owner, name, switch
