"""Following NaN and infinity forward from where they were born, by each value's counts alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import IntEnum

from jitviz.dialects import dialect_named, op_info
from jitviz.errors import MissingExtraError
from jitviz.ir import CONSTANT, Graph, Kind, Node, Stats, Value, leaves_in

ValueStats = Mapping[Value, Stats]
ReadStats = Mapping[tuple[int, Value], Stats]  # as a node found its operand


class Nature(IntEnum):
    """In the order in which they are blamed for an element that several of them reach."""

    HARMFUL = 0
    SENTINEL = 1  # +inf on purpose, as for "no distance yet"
    MASK = 2  # -inf on purpose
    GARBAGE = 3


class Causes:
    """Where each value's NaNs and infinities were born: the node that first made them.

    A cause is one integer, made of a nature and a node id, so that the least is the one to blame.
    """

    def __init__(self, graph: Graph, stats: ValueStats, read_stats: ReadStats) -> None:
        self.nodes = list(graph.nodes)
        self._arrays = graph.arrays
        self._stats = stats
        self._read_stats = read_stats
        # By birth and node: the node that handed it on. By birth and buffer: who last wrote it.
        self._sources: dict[tuple[int, int], int] = {}
        self._writers: dict[tuple[int, Value], int] = {}

    def cause(self, nature: Nature, node_id: int) -> int:
        return nature * len(self.nodes) + node_id

    def nature(self, cause: int) -> Nature:
        return Nature(cause // len(self.nodes))

    def birth(self, cause: int) -> int:
        return cause % len(self.nodes)

    def tainted(self, value: Value, reader: Node | None = None) -> Stats | None:
        """A value's statistics as it was made, or as `reader` found it, unless it was finite."""
        found = self._read_stats.get((reader.id, value)) if reader else None
        found = found or self._stats.get(value)
        return None if found is None or found.finite else found

    def born(self, node: Node, value: Value, nan: bool, negative: bool | None = None) -> int:
        """The cause that starts at `node`. `negative` says if every infinity is, where known."""
        nature = Nature.HARMFUL if nan else self._nature_of_infinity(node, value, negative)
        return self.cause(nature, node.id)

    def _nature_of_infinity(self, node: Node, value: Value, negative: bool | None) -> Nature:
        if node.op == CONSTANT:
            if negative is None and node.id in self._arrays:
                with suppress(MissingExtraError):
                    data = dialect_named(value.type.library).to_numpy(self._arrays[node.id])
                    negative = not (data == math.inf).any()
            return Nature.SENTINEL if negative is False else Nature.MASK
        stats, info = self._stats[value], op_info(node.op)
        two_valued = stats.min == stats.max == 0
        if node.kind is not Kind.OP:
            is_mask = two_valued if negative is None else negative and (two_valued or stats.inf > 1)
            return Nature.MASK if is_mask else Nature.HARMFUL
        if info.stem == "log" and two_valued and stats.inf > 1:
            return Nature.MASK if len(value.type.shape or ()) > 1 else Nature.HARMFUL
        literals = infinite_literals(node)
        if not literals:
            return Nature.HARMFUL
        if info.scales or info.stem == "add":
            operands = [self._stats.get(operand) for operand in node.operands]
            if any(stats and stats.min < stats.max for stats in operands):
                return Nature.HARMFUL  # data was spoilt, where `ones * inf` only fills
        return Nature.MASK if min(literals) < 0 else Nature.SENTINEL

    def spoilt(self, cause: int, node: Node, nan: bool) -> int:
        """What an intended infinity becomes where `node` changes it."""
        nature = self.nature(cause)
        if nature is Nature.SENTINEL:
            is_negated = not nan and op_info(node.op).negates
            return self.cause(Nature.MASK if is_negated else Nature.HARMFUL, self.birth(cause))
        return self.cause(Nature.HARMFUL, node.id) if nature is Nature.MASK else cause

    def is_spoilt_by(self, cause: int, node: Node) -> bool:
        """An infinity that was put there on purpose does harm once it is mixed with data."""
        info = op_info(node.op)
        return info.mixes or (info.scales and self.nature(cause) is Nature.SENTINEL)

    def link(
        self, node: Node, value: Value, causes: Iterable[int], read: Mapping[Value, Iterable[int]]
    ) -> None:
        """Note that `value` holds `causes`, given those that its node read in each operand."""
        for birth in map(self.birth, causes):
            for operand, held in read.items():
                if birth != node.id and birth in map(self.birth, held):
                    self._sources.setdefault((birth, node.id), self._holder(birth, operand))
            if node.writes:
                self._writers[birth, value.buffer] = node.id

    def _holder(self, birth: int, value: Value) -> int:
        if value.node == birth or (birth, value.node) in self._sources:
            return value.node
        return self._writers.get((birth, value.buffer), birth)

    def path(self, cause: int, value: Value) -> list[int]:
        """The ids of the nodes that took a cause from its birth to `value`."""
        birth = self.birth(cause)
        path = [self._holder(birth, value)]
        while path[-1] > birth:
            source = self._sources.get((birth, path[-1]), birth)
            path.append(source if source < path[-1] else birth)
        return path[::-1]


class CountedCauses(Causes):
    """Where counts cannot tell which elements an op passed on, it is taken to pass on all."""

    def follow(self, results: Iterable[Value]) -> dict[Value, set[int]]:
        self._of_value: dict[Value, set[int]] = {}
        self._of_buffer: dict[Value, set[int]] = defaultdict(set)
        self._last_writer: dict[Value, int] = {}
        for node in self.nodes:
            self._visit(node)
        return {value: found for value in results if (found := self._held(value))}

    def _held(self, value: Value) -> set[int]:
        if self._last_writer.get(value.buffer, -1) > value.node:
            return self._of_buffer[value.buffer]
        return self._of_value.get(value, set())

    def _visit(self, node: Node) -> None:
        found = {}
        for value in node.outputs:
            if op_info(node.op).is_uninitialised:
                found[value] = {self.cause(Nature.GARBAGE, node.id)}
            elif stats := self.tainted(value):
                found[value] = self._causes_of(node, value, stats)
        for value in node.outputs if node.writes else found:
            buffer = value.buffer
            if node.writes:
                self._last_writer[buffer] = node.id
                if value.type.size >= buffer.type.size:
                    self._of_buffer.pop(buffer, None)
            if value in found:
                self._of_value[value] = found[value]
                self._of_buffer[buffer] = _few(self._of_buffer[buffer] | found[value])

    def _causes_of(self, node: Node, value: Value, stats: Stats) -> set[int]:
        read, any_nan = {}, False
        for operand in _data_operands(node):
            seen = self.tainted(operand, node)
            if seen is None and operand in self._stats:
                continue
            if stats.nan or seen is None or seen.inf:
                read[operand] = self._held(operand)
                any_nan |= bool(read[operand]) and (seen is None or seen.nan > 0)
        causes = set().union(*read.values())
        harmful = any(self.nature(cause) is Nature.HARMFUL for cause in causes)
        made_nan = bool(stats.nan) and not any_nan
        if not harmful:
            changed = {cause for cause in causes if made_nan or self.is_spoilt_by(cause, node)}
            causes = (causes - changed) | {self.spoilt(cause, node, made_nan) for cause in changed}
        if not causes or infinite_literals(node):
            causes.add(self.born(node, value, made_nan and not harmful))
        causes = _few(causes)
        self.link(node, value, causes, read)
        return causes


def _few(causes: set[int]) -> set[int]:
    """Only the least can be blamed, so a loop need not gather one for each of its turns."""
    return set(sorted(causes)[:4])


def _data_operands(node: Node) -> list[Value]:
    """The operands, without one that is only a place to write to."""
    operands = node.operands
    if "out" in node.kwargs or op_info(node.op).overwrites:
        for value in node.writes:
            operands.remove(value)
    return operands


def infinite_literals(node: Node) -> list[float]:
    leaves = leaves_in((node.args, dict(node.kwargs)))
    floats = (leaf for leaf in leaves if type(leaf).__name__.startswith("float"))
    return [float(leaf) for leaf in floats if math.isinf(leaf)]
