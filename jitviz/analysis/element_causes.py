"""Following NaN and infinity element by element, in a second run of the graph.

No op needs a rule. Each is tried with one cause's elements left in its operands and the others
made finite, which shows just where that cause goes.
"""

import warnings
from copy import copy

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jitviz.analysis.causes import Causes, Nature
from jitviz.dialects import dialect_named, op_info
from jitviz.errors import ReplayError
from jitviz.ir import Array, Form, Kind, Node, Value
from jitviz.ir.passes import last_writers
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Step
from jitviz.runtime.value_store import ValueStore

_NONE = np.iinfo(np.int32).max
_FINITE, _NAN, _POSITIVE, _NEGATIVE = range(4)
# An op that more causes reach is tried with the rest of them together.
_MOST_TRIALS = 6
_FURTHEST_APART = 2**26

_Outcomes = list[tuple[int, np.ndarray]]  # each cause that was tried, with an output's classes


def _classes(value: Value, array: Array) -> np.ndarray:
    data = dialect_named(value.type.library).to_numpy(array)
    classes = np.zeros(data.shape, np.int8)
    classes[np.isinf(data)] = _POSITIVE
    if data.dtype.kind == "f":
        classes[data == -np.inf] = _NEGATIVE
    classes[np.isnan(data)] = _NAN
    return classes


def _distinct(causes: np.ndarray) -> list[int]:
    found = causes[causes != _NONE]
    if found.size and found.min() == found.max():
        return [int(found[0])]
    return np.unique(found).tolist()


class _Shadow:
    """A cause for each element of one buffer, laid out as the buffer is, so that views share it."""

    def __init__(self) -> None:
        self._start = 0
        self._causes = np.empty(0, np.int32)

    def view(self, value: Value, array: Array) -> np.ndarray:
        dialect, shape = dialect_named(value.type.library), tuple(np.shape(array))
        extent, itemsize = dialect.extent(array), value.type.itemsize or 1
        if extent is None:
            self._cover(0, max(1, int(np.prod(shape))))
            return self._causes[: int(np.prod(shape))].reshape(shape)
        unit = itemsize if dialect.strides_in_bytes else 1
        steps = [stride // unit for stride in dialect.layout(array).strides]
        low = extent[0] // itemsize
        self._cover(low, low + 1 + sum((n - 1) * abs(s) for n, s in zip(shape, steps, strict=True)))
        first = low - sum((n - 1) * s for n, s in zip(shape, steps, strict=True) if s < 0)
        strides = [step * self._causes.itemsize for step in steps]
        return as_strided(self._causes[first - self._start :], shape, strides)

    def _cover(self, low: int, high: int) -> None:
        start, old = self._start, self._causes
        if start <= low and high <= start + old.size:
            return
        if not old.size or max(low - start - old.size, start - high) > _FURTHEST_APART:
            start, old = low, old[:0]  # the buffer has moved, as by a resize
        self._start = min(low, start)
        self._causes = np.full(max(high, start + old.size) - self._start, _NONE, np.int32)
        self._causes[start - self._start :][: old.size] = old


class ElementCauses(Causes):
    def follow(self, results: list[Value], value_store: ValueStore) -> dict[Value, set[int]]:
        """Raises `ReplayError` where the run cannot be had again."""
        self._shadows: dict[Value, dict[int, _Shadow]] = {}
        self._least: dict[Value, int] = {}
        self._last_use = {v.buffer: n.id for n in self.nodes for v in (*n.operands, *n.outputs)}
        self._last_use |= {value.buffer: len(self.nodes) for value in results}
        self._met: set[Value] = set()
        rerun = copy(value_store)
        rerun.kept = {v: array for v, array in rerun.kept.items() if not self._is_computed(v)}
        last = last_writers(self.nodes)
        writers = [last[value.buffer].id for value in results if value.buffer in last]
        hooks = Hooks(before=self._meet_operands, around=self._follow_step, after=self._leave)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            arrays = rerun.start(results, hooks, writers=writers).finish()
            found = {value: _distinct(self._read(value, arrays[value])) for value in results}
        return {value: set(causes) for value, causes in found.items() if causes}

    def _is_computed(self, value: Value) -> bool:
        node = self.nodes[value.node]
        return node.kind is Kind.OP and not op_info(node.op).is_kept

    def _shadow(self, value: Value, array: Array) -> np.ndarray:
        shadows = self._shadows.setdefault(value.buffer, {})
        return shadows.setdefault(value.type.itemsize, _Shadow()).view(value, array)

    def _meet(self, value: Value, array: Array) -> None:
        """An array that no step makes is its own cause."""
        if value not in self._met and not self._is_computed(value):
            self._met.add(value)
            if self.tainted(value):
                classes = _classes(value, array)
                causes = np.full(classes.shape, _NONE, np.int32)
                self._bear(self.nodes[value.node], value, causes, classes, classes != _FINITE)
                self._store(value, array, causes)

    def _read(self, value: Value, array: Array) -> np.ndarray:
        """The cause of each element that is not finite."""
        self._meet(value, array)
        if value.buffer not in self._least or value.type.form is Form.GENERATOR:
            return np.full((), _NONE, np.int32)
        causes = self._shadow(value, array)
        # A view of another element size, such as a complex array's real part, has no shadow yet.
        causes = np.where(causes == _NONE, self._least[value.buffer], causes)
        return np.where(_classes(value, array) == _FINITE, _NONE, causes)

    def _store(self, value: Value, array: Array, causes: np.ndarray) -> None:
        if causes.size and causes.min() != _NONE:
            self._shadow(value, array)[...] = causes
            self._least[value.buffer] = min(int(causes.min()), self._least.get(value.buffer, _NONE))

    def _bear(
        self, node: Node, value: Value, causes: np.ndarray, classes: np.ndarray, born: np.ndarray
    ) -> None:
        infinite = born & (classes != _NAN)
        if infinite.any():
            negative = not (classes[infinite] == _POSITIVE).any()
            causes[infinite] = self.born(node, value, False, negative)
        causes[born & (classes == _NAN)] = self.born(node, value, True)

    def _meet_operands(self, node: Node, arrays: Arrays) -> None:
        for value in node.operands:
            self._meet(value, arrays[value])

    def _leave(self, node: Node, arrays: Arrays) -> None:
        if op_info(node.op).is_uninitialised and "float" in node.outputs[0].type.dtype:
            arrays[node.outputs[0]][...] = 0.5
        for value in (*node.operands, *node.outputs):
            if self._last_use[value.buffer] == node.id:
                self._shadows.pop(value.buffer, None)

    def _follow_step(self, step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        node = step.node
        if node.kind is not Kind.OP or not any(map(self.tainted, node.outputs)):
            evaluate(step, arrays)
            return
        operands = {value: arrays[value] for value in node.operands}
        read = {v: self._read(v, array) for v, array in operands.items() if self.tainted(v, node)}
        held = {value: _distinct(causes) for value, causes in read.items()}
        incoming = sorted(set().union(*held.values()))
        trials = [] if node.is_view else self._trials(step, operands, read, incoming, evaluate)
        evaluate(step, arrays)
        for position, value in enumerate(node.outputs):
            if not self.tainted(value):
                continue
            if node.is_view:
                causes = self._read(value, arrays[value])
            else:
                outcomes = [(cause, classes[position]) for cause, classes in trials]
                causes = self._attribute(node, value, arrays[value], incoming, outcomes)
                self._store(value, arrays[value], causes)
            self.link(node, value, _distinct(causes)[:_MOST_TRIALS], held)

    def _trials(
        self, step: Step, operands: Arrays, read: Arrays, incoming: list[int], evaluate: Evaluate
    ) -> list[tuple[int, list[np.ndarray]]]:
        """The outputs' classes with no cause left in, and then with each alone."""
        node = step.node
        whole = len(incoming) == 1 and any((causes != _NONE).all() for causes in read.values())
        if not incoming or (whole and len(operands) == 1):
            return []
        tried = incoming[:_MOST_TRIALS]
        trials = []
        for least, beyond in [(_NONE, _NONE), *zip(tried, [*tried[1:], _NONE], strict=True)]:
            if len(incoming) == 1 and least != _NONE:
                break  # that is the real run
            arrays = dict(operands)
            for value in node.writes:
                arrays[value] = dialect_named(value.type.library).copy(operands[value])
            for value, causes in read.items():
                others = (causes != _NONE) & ((causes < least) | (causes >= beyond))
                if others.any():  # they become ones, which lie in nearly every function's domain
                    dialect = dialect_named(value.type.library)
                    healed = np.where(others, 1, dialect.to_numpy(operands[value]))
                    arrays[value] = dialect.from_numpy(healed, value.type)
            try:
                evaluate(step, arrays)
            except ReplayError:
                return []  # as where ones make a matrix singular
            trials.append((least, [_classes(value, arrays[value]) for value in node.outputs]))
        return trials

    def _attribute(
        self, node: Node, value: Value, array: Array, incoming: list[int], outcomes: _Outcomes
    ) -> np.ndarray:
        classes = _classes(value, array)
        pending = np.asarray(classes != _FINITE)
        causes = np.full(classes.shape, _NONE, np.int32)
        if outcomes and all(outcome.shape == classes.shape for _, outcome in outcomes):
            alone = outcomes[0][1]
            for cause, outcome in outcomes[1:] or [(incoming[0], classes)]:
                reached = pending & (outcome != _FINITE) & (outcome != alone)
                causes[reached] = cause
                pending &= ~reached
            self._bear(node, value, causes, classes, pending & (alone != _FINITE))
            pending &= alone == _FINITE
        if incoming:
            causes[pending] = incoming[0]
        else:
            self._bear(node, value, causes, classes, pending)
        for cause in incoming[:_MOST_TRIALS]:
            if (nature := self.nature(cause)) is not Nature.HARMFUL:
                intended = _NEGATIVE if nature is Nature.MASK else _POSITIVE
                harmed = (classes != intended) | self.is_spoilt_by(cause, node)
                harmed &= causes == cause
                causes[harmed] = self.spoilt(cause, node, bool((classes[harmed] == _NAN).any()))
        return causes
