"""What PyTorch's storages are for, and where autograd would have spared a new one."""

from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.ledger import Ledger
from jitviz.dialects import arrays_in
from jitviz.dialects.torch import private
from jitviz.dialects.torch.dialect import inner_tensors, is_dense
from jitviz.dialects.torch.private.saved import saved_by
from jitviz.ir import Value
from jitviz.ir.lifetimes import Role

# Under any dispatch mode, autograd runs these where it would have written to the first operand:
# its sum of two gradients, and the formulas that scatter a gradient into zeros.
SUMS_GRADIENTS = "aten.add.Tensor"
SCATTERS_GRADIENT = frozenset(
    f"aten.{name}"
    for name in (
        *("index_put.default", "index_add.default", "scatter.src", "scatter_add.default"),
        "masked_scatter.default",
    )
)


def blocks_of(tensor: Tensor) -> Iterator[tuple[object, int]]:
    """What owns each block of the tensor's memory, and its size."""
    if is_dense(tensor) or tensor.is_quantized:
        storage = tensor.untyped_storage()
        yield storage, storage.nbytes()
    elif tensor.is_mkldnn:
        yield tensor, tensor.numel() * tensor.itemsize
    elif not torch.nn.parameter.is_lazy(tensor):
        for part in inner_tensors(tensor).values() or private.components_of(tensor):
            yield from blocks_of(part)


def follow(ledger: Ledger, buffer: Value, tensor: Tensor) -> None:
    for owner, size in blocks_of(tensor):
        ledger.add(buffer, owner, size)


def mark(ledger: Ledger, tensors: Iterable[object], role: Role) -> None:
    for tensor in tensors:
        for owner, _ in blocks_of(tensor) if isinstance(tensor, Tensor) else ():
            ledger.mark(owner, role)


def mark_optimiser_state(ledger: Ledger, frame: FrameType) -> None:
    """Call at each of the profiler's marks. An optimiser's step ends with one, even if it fails."""
    if ledger.is_wanted and (optimiser := private.stepping_optimiser(frame)) is not None:
        states = (state for state in optimiser.state.values() if isinstance(state, dict))
        mark(ledger, arrays_in([list(state.values()) for state in states]), Role.STATE)


def mark_saved(ledger: Ledger, tensors: Iterable[Tensor]) -> None:
    """Mark what autograd holds for the gradients of these."""
    # To ask a view for its function may make a new one, or raise. Its base has one too.
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if not private.is_view(tensor)]
    seen = {None}
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            pending += [edge[0] for edge in function.next_functions]
    mark(ledger, saved_by(*seen - {None}), Role.SAVED)


def count_unread(ledger: Ledger, tensors: Iterable[Tensor]) -> None:
    """Count those of the tensors around the call whose memory no op has read."""
    unread = {
        id(owner): (owner, "cpu" if tensor.is_cpu else str(tensor.device), size)
        for tensor in tensors
        for owner, size in blocks_of(tensor)
        if ledger.find(owner) is None
    }
    for _, device, size in unread.values():
        ledger.unread[device] += size
