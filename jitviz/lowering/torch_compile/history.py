"""Autograd's history from before a call. Only the real run may extend it or go through it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch

from jitviz.capture.sample import Args
from jitviz.dialects.torch import private
from jitviz.dialects.torch.dialect import is_dense
from jitviz.errors import UsageError


class UsesHistory(UsageError):
    def __init__(self, deed: str) -> None:
        super().__init__(
            f"the function {deed} a tensor that autograd computed before the call. That cannot be "
            "undone, and jitviz runs the function more than once. Detach the tensor, or pass it "
            "as an argument of its own."
        )


class _FreshStart(torch.autograd.Function):
    """Gives a tensor that is no leaf, as the original is none, but that leads nowhere."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return private.unlinked(held[0])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


class _Bookmark(torch.autograd.Function):
    """Gives a tensor with the same history, which a write to the original leaves alone."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return private.unlinked(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0]


class History:
    """Of a tensor that is no leaf and no view. `restore` drops what writes have added to it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._function = tensor, tensor.grad_fn
        with torch.inference_mode(False), torch.enable_grad():
            self._bookmark = _Bookmark.apply(tensor)

    def restore(self) -> None:
        if self._tensor.grad_fn is not self._function:
            with torch.inference_mode(False), torch.enable_grad():
                self._function = self._tensor.detach_().copy_(self._bookmark).grad_fn


def is_cut_off(tensor: torch.Tensor) -> bool:
    """Whether `without_history` made it."""
    return type(tensor.grad_fn).__name__ == f"{_FreshStart.__name__}Backward"


def without_history(call: Args) -> Args:
    """The same call on the same memory, where no argument leads back into an earlier graph."""
    twins: dict[int, torch.Tensor] = {}

    def cut(item: Any) -> Any:
        if not is_dense(item) or item.is_leaf or torch.is_inference_mode_enabled():
            return item
        if id(item) not in twins:
            with torch.enable_grad():
                twins[id(item)] = _FreshStart.apply(torch.empty(0, requires_grad=True), [item])
            vars(twins[id(item)]).update(vars(item))  # as `mark_dynamic` leaves
        return twins[id(item)]

    return Args(*map(cut, call.args), **{name: cut(item) for name, item in call.kwargs.items()})


@contextmanager
def refusing_backward_into(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    def refuse(_: object) -> NoReturn:
        raise UsesHistory("runs a backward pass through")

    with ExitStack() as hooks:
        for tensor in tensors:
            if tensor.grad_fn is not None:
                hooks.callback(tensor.grad_fn.register_prehook(refuse).remove)
        yield
