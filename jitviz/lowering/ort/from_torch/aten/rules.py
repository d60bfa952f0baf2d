"""The table of rules, and what rules share."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from jitviz.dialects import arrays_in
from jitviz.dialects.torch.ops import facts_of, overload_named

_F = TypeVar("_F", bound=Callable[..., Any])
Operand = Tensor | float
Axes = int | Sequence[int] | None
Sizes = Sequence[int]
DType = torch.dtype | None
Predicate = Callable[[Tensor], bool]


class AtenRule(NamedTuple):
    function: Callable[..., Any]
    outputs: int | None  # how many of the op's outputs it gives, if not all
    on: Predicate | None = None


RULES: dict[str, list[AtenRule]] = {}


def rule(*ops: str, outputs: int | None = None, on: Predicate | None = None) -> Callable[[_F], _F]:
    """Stand in for ops such as "sum", or for one overload, such as "sum.default".

    A rule takes the op's own arguments, and also serves its in-place and `out=` forms. It returns
    `NotImplemented` to pass a call on to the next rule, and at last to the exporter. Results
    beyond the op's own are dropped, so the rule for `var_mean` serves `var` too. With `on`, it
    gets only the calls whose first argument passes that test.
    """

    def register(function: _F) -> _F:
        for op in ops:
            RULES.setdefault(op, []).append(AtenRule(function, outputs, on))
        return function

    return register


def apply_rule(op: str, needed: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """At least the first `needed` outputs of a call, or `NotImplemented`."""
    name, _, overload = op.removeprefix("aten.").rpartition(".")
    plain = name.removesuffix("_")
    rules = [*RULES.get(f"{plain}.{overload}", ()), *RULES.get(plain, ())]
    kwargs, targets = dict(kwargs), [args[0]] if plain != name else []
    if rules and (known := overload_named(op)):
        targets += [kwargs.pop(key) for _, key in facts_of(known).written if key in kwargs]
    for item in rules:
        gives_enough = item.outputs is None or item.outputs >= needed
        applies = gives_enough and (item.on is None or item.on(args[0]))
        result = item.function(*args, **kwargs) if applies else NotImplemented
        if result is NotImplemented:
            continue
        if not targets:
            return result
        pairs = list(zip(targets, arrays_in(result), strict=False))
        if all(target.shape == made.shape for target, made in pairs):  # else the op resizes it
            return [target.copy_(made) for target, made in pairs]
    return NotImplemented


def is_integral(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def is_real(x: Tensor) -> bool:
    return not x.is_complex()


def is_double(x: Tensor) -> bool:
    return x.dtype is torch.float64


def as_floats(x: Tensor) -> Tensor:
    return x.float() if is_integral(x) else x


def promoted(a: Operand, b: Operand, *, to_float: bool = False) -> tuple[Tensor, Tensor]:
    """Two tensors or numbers, as tensors of the dtype in which an op would combine them."""
    dtype = torch.result_type(a, b)
    if to_float and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float32
    return _as_tensor(a, dtype), _as_tensor(b, dtype)


def _as_tensor(x: Operand, dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=dtype)
    return x if x.dtype is dtype else x.to(dtype)  # PyTorch 2.6 exports no write after an idle `to`


def axes_of(x: Tensor, dim: Axes) -> list[int]:
    """The axes that a reduction takes away. None and an empty list both mean all."""
    given = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(axis % x.dim() for axis in given) if x.dim() else []


def in_rows(x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    """`x` in the shape of a reduction's result, plus a last axis with the terms of each element."""
    axes = axes_of(x, dim)
    others = [axis for axis in range(x.dim()) if axis not in axes]
    shape = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdim or at not in axes]
    length = torch.Size(x.shape[axis] for axis in axes).numel()
    return (x.permute(others + axes) if x.dim() > 1 else x).reshape(*shape, length)


def also_on_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch lets an op along an axis take a tensor that has none."""

    @wraps(function)
    def lifted(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dim():
            return function(x, *args, **kwargs)
        args = tuple(item.reshape(-1) if isinstance(item, Tensor) else item for item in args)
        result = function(x.reshape(1), *args, **kwargs)
        return result if result is NotImplemented else [y.reshape(()) for y in arrays_in(result)]

    return lifted


def scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """A cumulative `combine` in log2(n) rounds, each of which reaches twice as far back."""
    distance = 1
    while x.dim() and (rest := x.shape[dim] - distance) > 0:
        combined = combine(x.narrow(dim, distance, rest), x.narrow(dim, 0, rest))
        x = torch.cat([x.narrow(dim, 0, distance), combined], dim)
        distance *= 2
    return x.clone()
