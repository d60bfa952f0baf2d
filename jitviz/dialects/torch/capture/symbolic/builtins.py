"""Built-in functions that would fix a size, or branch on it, in versions that do neither."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from jitviz.dialects.torch.formulas import SYMBOLIC_NUMBERS


def _length(item: Any, /) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else len(item)


def _extreme(plain: Callable[..., Any], symbolic: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    kinds = set(map(type, items))
    if kw or kinds.isdisjoint(SYMBOLIC_NUMBERS) or not kinds <= {int, torch.SymInt}:
        return plain(*args, **kw)
    return reduce(symbolic, items)


BUILTINS: dict[str, Callable[..., Any]] = {
    "len": _length,
    "min": partial(_extreme, min, torch.sym_min),
    "max": partial(_extreme, max, torch.sym_max),
}
