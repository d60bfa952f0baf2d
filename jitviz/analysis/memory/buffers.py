"""A run's buffers, from its graph and the lifetimes that were measured."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jitviz.errors import UsageError
from jitviz.ir import CONSTANT, Form, Graph, Kind, Node, ScopeKind, Value
from jitviz.ir.devices import held_on
from jitviz.ir.lifetimes import Lifetimes, Role


@dataclass(slots=True, eq=False)
class Buffer:
    """A block of memory. It is alive while the nodes from `start` up to `end` run."""

    node: Node  # that made it, or that stands for it if it was found
    value: Value
    bytes: int
    start: int
    end: int
    freed: int | None  # the last node to run before it was freed
    is_found: bool
    is_untraced: bool
    device: str  # in the run, wherever its file has been loaded since
    role: Role = Role.ACTIVATION
    last_use: int | None = None
    is_read_backward: bool = False
    # The last node to read most of it, and the small views that were read after that.
    last_whole_use: int | None = None
    parts: set[Value] = field(default_factory=set)

    def is_alive(self, node_id: int) -> bool:
        return self.start <= node_id < self.end


def bytes_of(value: Value) -> int:
    return value.type.size * value.type.itemsize


def live_bytes(buffers: Sequence[Buffer], size: int) -> np.ndarray:
    """The bytes of these buffers that are alive at each of `size` nodes."""
    spans = [(buffer.start, buffer.end, buffer.bytes) for buffer in buffers]
    return sum_spans(spans, size)


def sum_spans(spans: Sequence[tuple[int, int, int]], size: int) -> np.ndarray:
    """At each node, the sum of the amounts whose start and end lie around it."""
    starts, ends, amounts = np.array(spans, np.int64).reshape(-1, 3).T
    changes = np.zeros(size + 1, np.int64)
    np.add.at(changes, starts, amounts)
    np.subtract.at(changes, ends, amounts)
    return np.cumsum(changes[:-1])


def buffers_of(graph: Graph, lifetimes: Lifetimes, *, is_block: bool) -> list[Buffer]:
    """In the order that the trace met them."""
    _require_followed(graph, lifetimes)
    buffers = _measured(graph, lifetimes)
    _find_uses(graph, buffers, lifetimes.repeats)
    _apply_reuses(buffers, lifetimes.reuses)
    roles = _Roles(graph, lifetimes, buffers, is_block)
    for row, buffer in enumerate(buffers):
        buffer.role = roles.of(buffer, lifetimes.roles.get(row))
    return [buffer for buffer in buffers if buffer.bytes]


def _require_followed(graph: Graph, lifetimes: Lifetimes) -> None:
    types = {value.type for node in graph.nodes for value in node.outputs}
    libraries = {kind.library for kind in types if kind.form is Form.ARRAY}
    for library in sorted(libraries.difference(lifetimes.libraries)):
        raise UsageError(f"this trace has no lifetimes: those of {library} arrays are not measured")


def _measured(graph: Graph, lifetimes: Lifetimes) -> list[Buffer]:
    nodes, untraced, buffers = graph.nodes, set(lifetimes.untraced), []
    size = len(nodes)
    rows = zip(lifetimes.nodes, lifetimes.indices, lifetimes.sizes, lifetimes.ends, strict=True)
    for row, (node_id, index, length, end) in enumerate(rows):
        node = nodes[node_id]
        value, start = node.outputs[index], lifetimes.starts.get(row, node_id)
        if row in untraced:  # if the program let go of it, it most likely made it too
            is_found = end is None
        else:
            is_found = start == node_id and node.kind is not Kind.OP and node.op != CONSTANT
        if start < size and nodes[start].writes and value in _buffers_written(nodes[start]):
            node = nodes[start]  # which resized it
        freed = None if end is None else end - 1
        span = 0 if is_found else start, size if end is None else end
        device = held_on(nodes[node_id], value)
        buffers.append(Buffer(node, value, length, *span, freed, is_found, row in untraced, device))
    return buffers


def _buffers_written(node: Node) -> list[Value]:
    return [value.buffer for value in node.writes]


def _is_repeat(node_id: int, repeats: list[int]) -> bool:
    """Whether a node of a backward pass repeats a forward op, as for a checkpoint."""
    return bisect_right(repeats, node_id) % 2 == 1


def _find_uses(graph: Graph, buffers: list[Buffer], repeats: list[int]) -> None:
    by_value: defaultdict[Value, list[Buffer]] = defaultdict(list)
    for buffer in buffers:
        by_value[buffer.value].append(buffer)
    for node in graph.nodes:
        for value in node.operands:
            for buffer in by_value.get(value.base or value, ()):
                if not buffer.start <= node.id < buffer.end:
                    continue
                buffer.last_use = node.id
                _note_extent(buffer, value, node.id)
                # What a checkpoint makes again is saved only if a gradient then needs it.
                if node.stage and not (buffer.node.stage and _is_repeat(node.id, repeats)):
                    buffer.is_read_backward = True
    for value in graph.returned:
        for buffer in by_value.get(value.buffer, ()):
            _note_extent(buffer, value, len(graph) - 1)


def _note_extent(buffer: Buffer, value: Value, node_id: int) -> None:
    if value.base is not None and 2 * bytes_of(value) < buffer.bytes:
        buffer.parts.add(value)
    else:
        buffer.last_whole_use = node_id
        buffer.parts.clear()


def _apply_reuses(buffers: list[Buffer], reuses: list[tuple[int, int]]) -> None:
    """Where an op would have written into its operand, the two were never alive together."""
    pairs = set(reuses)
    readers = {reader for reader, _ in pairs}
    made = {buffer.start: buffer.bytes for buffer in buffers if buffer.start in readers}
    for buffer in buffers if pairs else ():
        reader = buffer.freed
        is_reused = reader == buffer.last_use and (reader, buffer.value.node) in pairs
        if is_reused and reader in made and made[reader] == buffer.bytes:
            buffer.end = reader
            del made[reader]


class _Roles:
    def __init__(
        self, graph: Graph, lifetimes: Lifetimes, buffers: list[Buffer], is_block: bool
    ) -> None:
        self._repeats = lifetimes.repeats
        self._returned = {value.buffer for value in graph.returned}
        self._modules = {scope.path for scope in graph.scopes if scope.kind is ScopeKind.MODULE}
        self._is_module = bool(graph.root.type_name)
        # Where nothing learns, a function's global tensors are all the weights that it has.
        self._tells_data = is_block or any(
            buffer.is_found and buffer.node.kind is Kind.CONSTANT and not buffer.is_untraced
            for row, buffer in enumerate(buffers)
            if lifetimes.roles.get(row) is not Role.INPUT
        )

    def of(self, buffer: Buffer, said: Role | None) -> Role:
        """`said` is what the library has said of it."""
        node = buffer.node
        if said in (Role.STATE, Role.GRADIENT):
            return said
        if buffer.is_found:
            is_data = said is Role.INPUT and self._tells_data and not self._is_in_module(node)
            return Role.INPUT if is_data or node.kind is Kind.INPUT else Role.WEIGHT
        if said is Role.WEIGHT:
            return said
        if node.stage and not _is_repeat(node.id, self._repeats):
            return Role.GRADIENT
        if buffer.freed is None and buffer.value in self._returned and buffer.start == node.id:
            return Role.RESULT
        return Role.SAVED if said is Role.SAVED or buffer.is_read_backward else Role.ACTIVATION

    def _is_in_module(self, node: Node) -> bool:
        """Whether a module holds it, as it does a norm's running statistics."""
        owner = (node.label or "").rpartition(".")[0]
        return owner in self._modules or (self._is_module and node.label is not None)
