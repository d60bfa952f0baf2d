"""Compiling a run of pending ops: what is dead, what is freed when, and what is written over."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitviz.dialects.numpy.result_types import elementwise_ufunc
from jitviz.ir import Array, Form, Value, map_leaves
from jitviz.trie.lazy.base import LazyOp
from jitviz.trie.op import ScalarInput

if TYPE_CHECKING:
    from jitviz.trie.lazy.offload import Offload

# Below this size a new array costs less than the check that an old one will do.
_REUSED_BYTES = 16_384
_OPERANDS = (Value, ScalarInput)
GIVEN = -1  # in place of a slot: the operand was ready when the op was recorded

Ops = Sequence[LazyOp]


class Operand(NamedTuple):
    """Where an operand goes in a call, and the slot or else the given operand that it is."""

    at: int
    slot: int
    given: int


@dataclass(slots=True)
class Instruction:
    """One call. Its result goes into the slot with the instruction's own number."""

    entry: int  # the pending op that it belongs to
    call: list[Any]  # the function and its arguments, with gaps for the operands
    feeds: list[Operand]
    frees: list[int] = field(default_factory=list)  # dead by the time that it starts
    ufunc: np.ufunc | None = None  # the same call, which can write over the argument `out`
    out: int = 0
    must_write: bool = False  # the last argument is the user's `out`


@dataclass(slots=True)
class Plan:
    """`results` has the slot of each output that is still held, in order."""

    instructions: list[Instruction]
    results: list[int]
    offload: "Offload | None" = None  # tried first


def needed_ops(ops: Ops, held: Sequence[Value], done: Collection[int] = ()) -> list[int]:
    """The positions of the ops that write, or that feed a write or a held value."""
    wanted, needed = set(held), []
    for position in reversed(range(len(ops))):
        op = ops[position]
        if position not in done and (op.writes or not wanted.isdisjoint(op.outputs)):
            wanted.update(op.sources)
            needed.append(position)
    return needed[::-1]


def compile_plan(
    ops: Ops, held: Sequence[Value], ready: Sequence[Value] = (), done: Collection[int] = ()
) -> Plan:
    """A back end may have put the values `ready` in the first slots, and `done` some writes."""
    makers = {value: position for position, op in enumerate(ops) for value in op.outputs}
    instructions = [Instruction(makers[value], [None], []) for value in ready]
    slots: dict[Any, int] = {value: slot for slot, value in enumerate(ready)}
    for position in needed_ops(ops, held, {*done, *map(makers.__getitem__, ready)}):
        op = ops[position]
        call = len(instructions)
        instructions.append(_instruction(position, op, [slots.get(x, GIVEN) for x in op.sources]))
        for value in op.outputs:
            if op.container:
                pick = [itemgetter(value.index), None]
                instructions.append(Instruction(position, pick, [Operand(1, call, 0)]))
            slots[value] = len(instructions) - 1
    results = [slots[value] for value in held]
    _free_and_reuse(ops, instructions, set(results))
    return Plan(instructions, results)


def _instruction(position: int, op: LazyOp, slots: list[int]) -> Instruction:
    function, args, kwargs = op.function, list(op.args), dict(op.kwargs)
    is_in_place = isinstance(function, np.ufunc) and list(kwargs) == ["out"]
    if is_in_place:
        args += kwargs.pop("out")
    places = [at for at, item in enumerate(args, 1) if type(item) in _OPERANDS]
    if len(places) == len(slots):
        call = [partial(function, **kwargs) if kwargs else function, *args]
    else:
        places, is_in_place = list(range(1, len(slots) + 1)), False
        call = [Nested(function, op.args, dict(op.kwargs)), *slots]
    feeds = [Operand(at, slots[given], given) for given, at in enumerate(places)]
    return Instruction(position, call, feeds, must_write=is_in_place)


class Nested(NamedTuple):
    """A call with operands inside its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def bind(self, operands: list[Array]) -> Callable[[], Array]:
        feed = iter(operands)
        args, kwargs = map_leaves(
            (self.args, self.kwargs), lambda leaf: next(feed) if type(leaf) in _OPERANDS else leaf
        )
        return partial(self.function, *args, **kwargs)


def _free_and_reuse(ops: Ops, instructions: list[Instruction], held: set[int]) -> None:
    last_use = {slot: slot for slot in range(len(instructions))}
    shared = set(held)  # slots whose memory something else may reach
    for number, instruction in enumerate(instructions):
        op = ops[instruction.entry]
        read = [feed.slot for feed in instruction.feeds]
        last_use.update(dict.fromkeys(read, number))
        if not op.fresh or op.writes or op.container:
            shared.update((number, *read))
    for slot, number in last_use.items():
        if slot != GIVEN and slot not in held and number + 1 < len(instructions):
            instructions[number + 1].frees.append(slot)
    for number, instruction in enumerate(instructions):
        op = ops[instruction.entry]
        ufunc = elementwise_ufunc(op.op)
        if ufunc is None or op.kwargs or instruction.call[0] is not op.function:
            continue
        result = op.outputs[0].type
        # Complex kernels round differently where their operands overlap.
        if result.size * result.itemsize < _REUSED_BYTES or "complex" in result.dtype:
            continue
        for (at, slot, _), source in zip(instruction.feeds, op.sources, strict=True):
            is_last = slot != GIVEN and slot not in shared and last_use[slot] == number
            if is_last and source.type == result and result.form is Form.ARRAY:
                instruction.ufunc, instruction.out = ufunc, at
                break
