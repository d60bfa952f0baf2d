"""What a function's instructions do with each other's results.

One pass over the bytecode links each instruction to those that made its operands. Where the pass
does not know an instruction, it takes it to use the top of the stack, so that no link is false.
"""

from __future__ import annotations

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from jitviz.ir import Origin
from jitviz.ir.files import origin_of

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
# A function that returns its first argument, which a traced cell is rewritten to call.
PASS_THROUGH = "__jitviz_offer__"

# One name for what the versions of Python spell differently.
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "CALL_KW": "CALL",
    "FORMAT_SIMPLE": "FORMAT_VALUE",
    "FORMAT_WITH_SPEC": "FORMAT_VALUE",
    "CONVERT_VALUE": "FORMAT_VALUE",
    "BINARY_SLICE": "BINARY_SUBSCR",
}
_IDLE = ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS")
_NO_RESULT = (
    "STORE_",
    "POP_",
    "JUMP_",
    "DELETE_",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_",
    "END_FOR",
)
_NO_OPERAND = (
    *("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLOSURE"),
    *("LOAD_FAST_AND_CLEAR", "BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_TUPLE"),
)
_COLLECTING = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_")
_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE")


@dataclass(eq=False, slots=True)
class Step:
    """One instruction. A call's operands are its function, then its arguments."""

    op: str
    argument: Any
    offset: int
    operands: tuple[Operand, ...] = ()
    keywords: tuple[str, ...] = ()  # the names of a call's last arguments
    users: list[Step] = field(default_factory=list)
    additions: list[Step] = field(default_factory=list)  # to the container that it builds
    is_offered: bool = False  # whether its result goes to `PASS_THROUGH`

    @property
    def is_call(self) -> bool:
        return self.op in ("CALL", "CALL_FUNCTION_EX") and bool(self.operands)

    @property
    def is_only_called(self) -> bool:
        """Whether its result is the function of a call, and nothing else."""
        return bool(self.users) and all(
            user.is_call and self in user.operands[0] for user in self.users
        )


# The steps that may have made a value: two after `a if b else c`, and none where it is not known.
Operand = tuple[Step, ...]
_Stack = list[Operand | None]  # None is the empty slot beside a call's function


class Flow:
    """The steps of one code object."""

    def __init__(self, code: CodeType) -> None:
        self.steps: list[Step] = []
        self.at: dict[int, Step] = {}  # by every offset that a frame may show while it runs one
        self._keywords: tuple[str, ...] = ()
        self._constants = code.co_consts
        instructions = list(dis.get_instructions(code))
        ends = [item.offset for item in instructions[1:]] + [len(code.co_code)]
        arrivals: dict[int, _Stack] = {}
        stack: _Stack | None = []
        start = 0
        for instruction, end in zip(instructions, ends, strict=True):
            stack = _merged(stack, arrivals.pop(instruction.offset, None))
            name = instruction.opname
            if instruction.opcode in dis.hasjrel:
                jumped = stack[: max(0, len(stack) + _effect(instruction, jump=True))]
                jumped += [()] * (len(stack) + _effect(instruction, jump=True) - len(jumped))
                arrivals[instruction.argval] = _merged(arrivals.get(instruction.argval), jumped)
            if name not in _IDLE:
                self._follow(instruction, stack)
            if name != "PRECALL":  # on Python 3.11, a call of C code may run there
                if self.steps and self.steps[-1].offset == instruction.offset:
                    self.at.update(dict.fromkeys(range(start, end, 2), self.steps[-1]))
                start = end
            if name.startswith(_NO_NEXT):
                stack = None

    def named(self, op: str, name: str) -> list[Step]:
        return [step for step in self.steps if step.op == op and step.argument == name]

    def _follow(self, instruction: dis.Instruction, stack: _Stack) -> None:
        name, argument, offset = instruction.opname, instruction.argval, instruction.offset
        op, effect = _SYNONYMS.get(name, name), _effect(instruction, jump=False)
        stack[:0] = [()] * (3 + abs(effect) + _depth(instruction) - len(stack))
        if op == "KW_NAMES":
            self._keywords = self._constants[instruction.arg or 0]
        elif op == "PUSH_NULL":
            stack.append(None)
        elif op == "COPY":
            stack.append(stack[-argument])
        elif op == "IMPORT_FROM":  # it leaves the module where it is
            stack.append(stack[-1])
            self._add(Step(op, argument, offset), stack, 1, 1)
        elif op == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif op.count("_FAST") == 2:  # two instructions in one, from Python 3.13
            parts = [part + "_FAST" for part in op.replace("_BORROW", "").split("_FAST")]
            for part, variable in zip(parts, argument, strict=False):
                stores = "STORE" in part
                self._add(Step(part.lstrip("_"), variable, offset), stack, int(stores), not stores)
        elif op == "CALL" and _passes_through(stack[-argument - 2 : -argument or None]):
            stack[-argument - 2 :] = [stack[-argument]]
            for maker in stack[-1] or ():
                maker.is_offered = True
        elif op == "CALL":
            if name == "CALL_KW":
                self._keywords = next(iter(stack.pop() or ())).argument
            step = Step(op, None, offset, keywords=self._keywords)
            self._keywords = ()
            self._add(step, stack, argument + 2, 1)
        elif op.startswith(_COLLECTING):
            step = Step(op, None, offset)
            self._add(step, stack, -effect, 0)
            for container in stack[-argument] or ():
                step.users.append(container)  # as if the container were made of it
                container.additions.append(step)
        elif op in ("LOAD_ATTR", "LOAD_GLOBAL"):
            takes = int(op == "LOAD_ATTR")
            self._add(Step(op, argument, offset), stack, takes, 1)
            stack[-1:-1] = [None] * (effect + takes - 1)
        else:
            if op == "BINARY_OP":
                argument = instruction.argrepr
                op = "BINARY_SUBSCR" if argument == "[]" else op
            if op.startswith(_NO_RESULT):
                gives = 0
            else:
                gives = effect + 1 if effect > 0 and op not in _NO_OPERAND else 1
            self._add(Step(op, argument, offset), stack, gives - effect, gives)

    def _add(self, step: Step, stack: _Stack, takes: int, gives: int) -> None:
        taken = [stack.pop() for _ in range(takes)][::-1]
        step.operands = tuple(operand for operand in taken if operand is not None)
        for operand in step.operands:
            for maker in operand:
                maker.users.append(step)
        stack += [(step,)] * gives
        self.steps.append(step)


def _passes_through(callee: _Stack) -> bool:
    return any(step.argument == PASS_THROUGH for operand in callee for step in operand or ())


def _effect(instruction: dis.Instruction, *, jump: bool) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _depth(instruction: dis.Instruction) -> int:
    """How far below its operands an instruction reaches, at most."""
    reaches = instruction.opname.startswith(("COPY", "SWAP", "CALL", *_COLLECTING))
    return (instruction.arg or 0) if reaches else 0


def _merged(one: _Stack | None, other: _Stack | None) -> _Stack:
    if one is None or other is None:
        return one or other or []
    return [
        first if first is second else tuple(dict.fromkeys((first or ()) + (second or ())))
        for first, second in zip(reversed(one), reversed(other), strict=False)
    ][::-1]


@lru_cache(maxsize=1024)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


@lru_cache(maxsize=256)
def loops_of(code: CodeType) -> list[tuple[int, int]]:
    """The first and last offset of each loop."""
    steps = dis.get_instructions(code)
    # The jump without an interrupt is how an `await` or a handler goes on, and is no loop.
    jumps = (step for step in steps if "BACKWARD" in step.opname and "NO_" not in step.opname)
    return [(step.argval, step.offset) for step in jumps]


def running_step(frame: FrameType) -> Step | None:
    return flow_of(frame.f_code).at.get(frame.f_lasti)


def may_compute(code: CodeType) -> bool:
    """Whether this code has a call or an operator. It words notices, and permits nothing."""
    operators = ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT")
    return any(step.is_call or step.op in operators for step in flow_of(code).steps)


def is_users_frame(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) is Origin.USER


def is_loading(frame: FrameType, name: str) -> bool:
    """Whether the frame itself looks this attribute up, and not compiled code that it called."""
    step = running_step(frame)
    return step is not None and step.op in ATTRIBUTE_LOADS and step.argument == name


def is_loading_to_call(frame: FrameType, name: str) -> bool:
    """True for `np.float32(x)`, and false for `isinstance(x, np.float32)`."""
    step = running_step(frame)
    return step is not None and step.argument == name and step.is_only_called
