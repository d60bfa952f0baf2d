"""The modules' buffers that a step wrote, such as running statistics. No optimiser guards them."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from jitviz.dialects.torch.dialect import DIALECT, is_dense
from jitviz.errors import ReplayError
from jitviz.ir import Node, ScopeKind, Value
from jitviz.trie.watch.torch.measuring import count_nonfinite
from jitviz.trie.watch.torch.step import Step


class Overwritten(NamedTuple):
    tensor: Tensor
    original: Tensor

    @property
    def is_spoilt(self) -> bool:
        """An infinity that it already had may be meant, as an observer's first range is."""
        nan, inf = count_nonfinite(self.tensor)
        return nan > 0 or inf > count_nonfinite(self.original)[1]


def overwritten_in(step: Step) -> list[Overwritten]:
    """The floats from outside that the step wrote. Some may be batches, and no buffers."""
    recorder, found = step.recording.recorder, dict[int, Overwritten]()
    for value in recorder.copied:
        tensor = recorder.outside[value][0]
        if is_dense(tensor) and tensor.is_floating_point() and tensor.itemsize > 1:
            original = recorder.value_store.originals[value]
            found.setdefault(id(tensor), Overwritten(tensor, original))
    return list(found.values())


def undo_writes(step: Step, buffers: Iterable[Tensor]) -> bool:
    """Take back what the modules' calls wrote to these, and say whether there was any."""
    recorder, wanted = step.recording.recorder, {id(buffer): buffer for buffer in buffers}
    values = {value: id(item) for value, (item, _) in recorder.outside.items()}
    values = {value: key for value, key in values.items() if key in wanted}
    writers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in step.graph.nodes:
        for value in node.writes:
            writers[value.buffer].append(node)
    # A buffer has several values if it entered afresh.
    writes: defaultdict[int, list[tuple[Node, Value]]] = defaultdict(list)
    for value, key in values.items():
        for node in writers[value.buffer]:
            writes[key].append((node, value))
    earlier = {key: _before_calls(step, wanted[key], own) for key, own in writes.items()}
    restored = {key: tensor for key, tensor in earlier.items() if tensor is not None}
    for value, key in values.items():
        # The trace must keep what it read.
        if key in restored and not recorder.was_copied(value):
            recorder.value_store.originals[value] = DIALECT.copy(wanted[key])
    with torch.no_grad():
        for key, tensor in restored.items():
            wanted[key].copy_(tensor)
    return bool(restored)


def _before_calls(step: Step, buffer: Tensor, writes: list[tuple[Node, Value]]) -> Tensor | None:
    """What the loop itself wrote stays if it is finite: a loaded checkpoint, or an average."""
    kept = len(writes)
    while kept and _is_in_module(writes[kept - 1][0]):
        kept -= 1
    if kept == len(writes):
        if not any(count_nonfinite(buffer)):
            return None
        kept = 0
    recorder, value = step.recording.recorder, writes[kept][1]
    found: Tensor | None = None
    with suppress(ReplayError):
        if kept and writes[kept - 1][1] is value:
            (found,) = recorder.value_store.values([value], at=writes[kept - 1][0])
        elif recorder.was_copied(value):
            found = recorder.value_store.originals[value]
    return found


def _is_in_module(node: Node) -> bool:
    return any(scope.kind is ScopeKind.MODULE for scope in node.scope.lineage())
