"""Built-in functions that would fix a size, or branch on it, in versions that do neither.

A size must also pass for the plain number that it is when the code really runs.
"""

import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from jitviz.capture.bytecode import is_users_code
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.capture.text import is_showing
from jitviz.dialects.torch.capture.symbolic.environment import Environment
from jitviz.dialects.torch.capture.symbolic.sizes import KINDS
from jitviz.dialects.torch.formulas import SYMBOLIC_NUMBERS


def _length(item: Any, /) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else len(item)


def _extreme(plain: Callable[..., Any], symbolic: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    kinds = set(map(type, items))
    if kw or kinds.isdisjoint(SYMBOLIC_NUMBERS) or not kinds <= {int, torch.SymInt}:
        return plain(*args, **kw)
    return reduce(symbolic, items)


def _is_instance(item: object, kinds: Any, /) -> bool:
    return isinstance(KINDS[type(item)]() if type(item) in KINDS else item, kinds)


@SharedPatch
def fixed_by_text(undo: Cleanup) -> None:
    """Text would hold a symbol's name. So the user's fixes the size, unless it is only shown."""
    for cls, kind in KINDS.items():
        set_attribute(undo, cls, "__repr__", _text(cls.__repr__, kind))


def _text(original: Callable[[Any], str], kind: type) -> Callable[[Any], str]:
    def method(number: Any) -> str:
        frame, is_ours = (
            sys._getframe(1),
            isinstance(getattr(number.node, "shape_env", None), Environment),
        )
        is_read = is_ours and is_users_code(frame.f_code) and not is_showing(frame)
        return repr(kind(number)) if is_read else original(number)

    return method


BUILTINS: dict[str, Callable[..., Any]] = {
    "isinstance": _is_instance,
    "len": _length,
    "min": partial(_extreme, min, torch.sym_min),
    "max": partial(_extreme, max, torch.sym_max),
}
