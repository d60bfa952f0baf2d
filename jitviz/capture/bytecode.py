"""What a function's instructions do with each other's results, and which objects those are.

One pass over the bytecode links each instruction to those that made its operands. Where the pass
does not know an instruction, it takes it to use the top of the stack, so that no link is false.
An operand's object is found without running the user's code.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from numpy import ndarray

from jitviz.capture.frames import locals_of
from jitviz.ir import Origin
from jitviz.ir.files import origin_of
from jitviz.runtime.state.objects import is_module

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
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_NO_RESULT = ("STORE_", "POP_", "JUMP_", "DELETE_", "RAISE_", "END_FOR", *_RETURNS)
_NO_OPERAND = (
    *("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLOSURE"),
    *("LOAD_FAST_AND_CLEAR", "BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_TUPLE"),
)
_COLLECTING = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_")
_NO_NEXT = ("JUMP_FORWARD", "JUMP_BACKWARD", "RAISE_", "RERAISE", *_RETURNS)
UNKNOWN: Any = object()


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

    def call_arguments(self) -> tuple[tuple[Operand, ...], dict[str, Operand]]:
        """A call's operands after its function: the positional ones, and those with keywords."""
        split = len(self.operands) - len(self.keywords)
        return self.operands[1:split], dict(zip(self.keywords, self.operands[split:], strict=True))

    @property
    def is_only_called(self) -> bool:
        """Whether its result is the function of a call, and nothing else."""
        return bool(self.users) and all(
            user.is_call and self in user.operands[0] for user in self.users
        )


# The steps that may have made a value: two after `a if b else c`, and none where it is not known.
Operand = tuple[Step, ...]
_Stack = list[Operand | None]  # None is the empty slot beside a call's function
# Gives the object of a step that is neither a constant, an attribute nor an item.
Variables = Callable[[Step], Any]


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
                effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                jumped = stack[:effect] if effect < 0 else stack + [()] * effect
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
        op = _SYNONYMS.get(name, name)
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        reaches_below = name.startswith(("COPY", "SWAP", "CALL", *_COLLECTING))
        depth = (instruction.arg or 0) if reaches_below else 0
        stack[:0] = [()] * (3 + abs(effect) + depth - len(stack))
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
            self._add(Step(op, None, offset, keywords=self._keywords), stack, argument + 2, 1)
            self._keywords = ()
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
            gives = effect + 1 if effect > 0 and op not in _NO_OPERAND else 1
            if op.startswith(_NO_RESULT):
                gives = 0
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


def _merged(one: _Stack | None, other: _Stack | None) -> _Stack:
    if one is None or other is None:
        return one or other or []
    return [
        first if first is second else tuple(dict.fromkeys((first or ()) + (second or ())))
        for first, second in zip(reversed(one), reversed(other), strict=False)
    ][::-1]


flow_of = lru_cache(maxsize=1024)(Flow)


@lru_cache(maxsize=256)
def loops_of(code: CodeType) -> list[tuple[int, int]]:
    """The first and last offset of each loop."""
    # The jump without an interrupt is how an `await` or a handler goes on, and is no loop.
    jumps = (step for step in flow_of(code).steps if "BACKWARD" in step.op and "NO_" not in step.op)
    return [(step.argument, step.offset) for step in jumps]


def running_step(frame: FrameType) -> Step | None:
    return flow_of(frame.f_code).at.get(frame.f_lasti)


def may_compute(code: CodeType) -> bool:
    """Whether this code has a call or an operator. It words notices, and permits nothing."""
    operators = ("BINARY_OP", "COMPARE_OP", "UNARY_NEGATIVE", "UNARY_INVERT")
    return any(step.is_call or step.op in operators for step in flow_of(code).steps)


def is_users_code(code: CodeType) -> bool:
    return origin_of(code.co_filename) is Origin.USER


def is_users_frame(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) is Origin.USER


def is_loading(frame: FrameType, name: str) -> bool:
    """Whether the frame itself looks this attribute up, and not compiled code that it called."""
    step = running_step(frame)
    return step is not None and step.op in ("LOAD_ATTR", "IMPORT_FROM") and step.argument == name


def is_loading_to_call(frame: FrameType, name: str) -> bool:
    """True for `np.float32(x)`, and false for `isinstance(x, np.float32)`."""
    step = running_step(frame)
    return step is not None and step.argument == name and step.is_only_called


def variables_in(frame: FrameType) -> Variables:
    def find(step: Step) -> Any:
        spaces = []
        if step.op in ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME"):
            spaces.append(locals_of(frame))
        if step.op in ("LOAD_GLOBAL", "LOAD_NAME"):
            spaces += [frame.f_globals, frame.f_builtins]
        return next((space[step.argument] for space in spaces if step.argument in space), UNKNOWN)

    return find


def resolve(operand: Operand, variables: Variables) -> Any:
    """The object that `a`, `a.b`, `a[0]` or a literal is now. Anything else is `UNKNOWN`."""
    if len(operand) != 1:
        return UNKNOWN
    step = operand[0]
    if step.op == "LOAD_CONST":
        return step.argument
    if step.op == "LOAD_ATTR":
        return attribute_of(resolve(step.operands[0], variables), step.argument)
    if step.op == "BUILD_TUPLE":
        return tuple(resolve(part, variables) for part in step.operands)
    if step.op == "BINARY_SUBSCR" and len(step.operands) == 2:
        return _item_of(*(resolve(part, variables) for part in step.operands))
    return variables(step)


def being_called(frame: FrameType) -> Any:
    """The function that the frame is calling, or `UNKNOWN`."""
    step = running_step(frame)
    return resolve(step.operands[0], variables_in(frame)) if step and step.is_call else UNKNOWN


def attribute_of(owner: object, name: str) -> Any:
    if owner is UNKNOWN:
        return UNKNOWN
    if issubclass(type(owner), ModuleType):
        return vars(owner).get(name, UNKNOWN)
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN and is_module(owner):
        stores = (vars(owner).get(store, {}) for store in ("_parameters", "_buffers", "_modules"))
        return next((store[name] for store in stores if name in store), UNKNOWN)
    kind, is_class = type(found), issubclass(type(owner), type)
    if kind is staticmethod:
        return found.__func__
    if kind is classmethod:
        return MethodType(found.__func__, owner if is_class else type(owner))
    if is_class or found is not inspect.getattr_static(type(owner), name, UNKNOWN):
        return found
    if kind in (FunctionType, MemberDescriptorType, type(str.join)):
        try:
            return found.__get__(owner, type(owner))
        except AttributeError:  # an empty slot
            return UNKNOWN
    return UNKNOWN if hasattr(kind, "__get__") else found


def _item_of(holder: Any, index: object) -> object:
    parts = index if type(index) is tuple else (index,)
    if type(holder) in (list, tuple, dict, ndarray) and all(type(i) in (int, str) for i in parts):
        try:
            return holder[index]
        except (LookupError, TypeError):
            pass
    return UNKNOWN
