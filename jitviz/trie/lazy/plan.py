"""Compiling a run of pending ops: what is dead, what is freed when, and what is written over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from jitviz.ir import Form, Value
from jitviz.trie.lazy.base import LazyOp
from jitviz.trie.lazy.rules import elementwise_ufunc
from jitviz.trie.op import ScalarInput

# Below this size a new array costs less than the check that an old one will do.
_REUSED_BYTES = 16_384
GIVEN = -1  # in place of a slot: the operand was ready when the op was recorded


@dataclass(slots=True)
class Instruction:
    """One call. Its result goes into the slot with the instruction's own number."""

    entry: int  # the pending op that it belongs to
    function: Callable[..., Any]
    slots: tuple[int, ...]  # of its operands
    template: LazyOp | None  # None where the operands are all the arguments
    frees: list[int] = field(default_factory=list)  # dead by the time that it starts
    ufunc: np.ufunc | None = None  # the same call, which can write over the operand `spare`
    spare: int = 0


@dataclass(slots=True)
class Plan:
    """`results` has the slot of each output that is still held, in order."""

    instructions: list[Instruction]
    results: list[int]
    kernel: Callable[[Sequence[Any]], list[Any] | None] | None = None  # a back end's shortcut


def needed_ops(ops: Sequence[LazyOp], held: Sequence[Value]) -> list[int]:
    """The positions of the ops that write, or that feed a write or a held value."""
    wanted, needed = set(held), []
    for position in reversed(range(len(ops))):
        op = ops[position]
        if op.writes or not wanted.isdisjoint(op.outputs):
            wanted.update(op.sources)
            needed.append(position)
    return needed[::-1]


def compile_plan(ops: Sequence[LazyOp], held: Sequence[Value]) -> Plan:
    instructions: list[Instruction] = []
    slots: dict[Any, int] = {}
    for position in needed_ops(ops, held):
        op = ops[position]
        assert op.function is not None
        operands = tuple(slots.get(source, GIVEN) for source in op.sources)
        plain = not op.kwargs and all(type(item) in (Value, ScalarInput) for item in op.args)
        call = len(instructions)
        instructions.append(Instruction(position, op.function, operands, None if plain else op))
        for value in op.outputs:
            if op.container:
                instructions.append(Instruction(position, itemgetter(value.index), (call,), None))
            slots[value] = len(instructions) - 1
    results = [slots[value] for value in held]
    _free_and_reuse(ops, instructions, set(results))
    return Plan(instructions, results)


def _free_and_reuse(ops: Sequence[LazyOp], instructions: list[Instruction], held: set[int]) -> None:
    last_use = {slot: slot for slot in range(len(instructions))}
    shared = set(held)  # slots whose memory something else may reach
    for number, instruction in enumerate(instructions):
        op = ops[instruction.entry]
        last_use.update(dict.fromkeys(instruction.slots, number))
        if not op.fresh or op.writes or op.container:
            shared.update((number, *instruction.slots))
    for slot, number in last_use.items():
        if slot != GIVEN and slot not in held and number + 1 < len(instructions):
            instructions[number + 1].frees.append(slot)
    for number, instruction in enumerate(instructions):
        op = ops[instruction.entry]
        if op.kwargs or op.writes or not (ufunc := elementwise_ufunc(op.op)):
            continue
        result = op.outputs[0].type
        # Complex kernels round differently where their operands overlap.
        if result.size * result.itemsize < _REUSED_BYTES or "complex" in result.dtype:
            continue
        for slot, source in zip(instruction.slots, op.sources, strict=True):
            is_last = slot != GIVEN and slot not in shared and last_use[slot] == number
            if is_last and source.type == result and result.form is Form.ARRAY:
                instruction.ufunc, instruction.spare = ufunc, slot
                break
