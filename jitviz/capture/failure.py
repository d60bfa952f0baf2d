"""The node for an error that no recorded op raised, made from its traceback.

PyTorch checks many calls before they reach the dispatcher. Working after the fact costs a healthy
run nothing. Such a node only says what went wrong: a trace that failed never replays.
"""

import dis
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from inspect import getargvalues
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

from jitviz.capture.bytecode import UNKNOWN, Operand, Step, flow_of, loops_of, resolve, variables_in
from jitviz.capture.frames import Code, receiver_of
from jitviz.capture.locator import Locator
from jitviz.capture.marks import ActiveCall
from jitviz.capture.recorder import Recorder
from jitviz.dialects import dialect_named, dialect_of, find_library, op_info
from jitviz.ir import Form, Kind, Origin, Scope, Stack, Value, values_in
from jitviz.runtime.state.objects import PRIMITIVES, is_module

_RAISE = "python.raise"
# How much of the arguments is shown. The rest is `...`, as is what cannot be known any more.
_MOST_ITEMS, _MOST_DEPTH = 32, 4
_OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor", "<": "lt", ">": "gt"},
    **{"BINARY_SUBSCR": "getitem", "STORE_SUBSCR": "setitem", "UNPACK_SEQUENCE": "unpack"},
}


class _Level(NamedTuple):
    """One frame of the traceback."""

    entry: TracebackType
    code: Code
    call: ActiveCall
    scope: Scope
    stack: Stack | None

    @property
    def origin(self) -> Origin:
        return self.code.source.origin

    @property
    def is_override(self) -> bool:
        """Whether it only took over a call of compiled code, as a default device's mode does."""
        return self.code.code.co_name == "__torch_function__"


class _FailedCall(NamedTuple):
    op: str
    args: tuple[object, ...]
    kwargs: dict[str, object]

    @property
    def operands(self) -> list[Value]:
        return list(values_in((self.args, self.kwargs)))

    @property
    def is_telling(self) -> bool:
        """Whether it has arrays, or is an array library's and had some that are now unknown."""
        is_unknown = any(item is ... for item in (*self.args, *self.kwargs.values()))
        return bool(self.operands) or (is_unknown and not self.op.startswith("python."))


def record_failure(recorder: Recorder, error: BaseException) -> None:
    """See to it that the last node with an error is the one that ended the run."""
    if recorder.last_failure == (id(error), recorder.describe(error)):
        return
    levels = _levels_of(recorder.locator, error)
    caught_one = recorder.last_failure is not None
    is_error = isinstance(error, Exception)
    calls = _Traceback(recorder, levels).calls() if levels and is_error else ()
    call = next((call for call in calls if call.is_telling), None)
    in_a_call = is_error and any(level.call.caller for level in levels)
    if call is None and (caught_one or (in_a_call and len(recorder.graph))):
        call = _FailedCall(_RAISE, (), {})
    if call is not None:
        recorder.location = (levels[-1].scope, levels[-1].stack) if levels else None
        recorder.failure(*call, error)


def _levels_of(locator: Locator, error: BaseException) -> list[_Level]:
    # After `raise error` in a handler, a frame is listed again. The inner entry is the first raise.
    entries: dict[FrameType, TracebackType] = {}
    entry = error.__traceback__
    while entry is not None:
        if not locator.code_of(entry.tb_frame).hidden:
            entries[entry.tb_frame] = entry
        entry = entry.tb_next
    found = locator.locate_raise(error, list(entries.values())) if entries else []
    return [
        _Level(entry, locator.code_of(frame), *place)
        for (frame, entry), place in zip(entries.items(), found, strict=True)
    ]


@dataclass
class _Traceback:
    """Finds out which calls failed, and with what arguments.

    Python has dropped the temporaries, and handlers have run. What is not certain is unknown.
    """

    _recorder: Recorder
    _levels: list[_Level]

    def calls(self) -> Iterator[_FailedCall]:
        """The calls that the error came out of, innermost first, but no library's own helpers."""
        levels = self._levels
        if levels[-1].origin is not Origin.FRAMEWORK and (call := self._instruction(levels[-1])):
            yield call
        for index in reversed(range(len(levels))):
            level, caller = levels[index], levels[index - 1] if index else None
            if level.call.caller is None:
                break
            if level.code.calls_module:
                variables = level.entry.tb_frame.f_locals
                op = _public_name(type(variables["self"]))
                yield self._call(op, variables["args"], variables["kwargs"])
            elif caller and caller.code.calls_module:
                continue
            elif level.origin is Origin.USER:
                yield self._call(_RAISE, *_arguments_of(level.entry.tb_frame))
            elif caller and caller.origin < level.origin and level.is_override:
                if call := self._instruction(caller):
                    yield call
            elif caller is None or caller.origin < level.origin:
                frames = (inner.entry.tb_frame for inner in levels[index:])
                # A decorator's wrapper has no name that the user would know.
                named = (frame for frame in frames if "<locals>" not in frame.f_code.co_qualname)
                frame = next(named, level.entry.tb_frame)
                name = _name_in(frame.f_globals.get("__name__"), frame.f_code.co_qualname)
                call = self._call(name, *_arguments_of(frame))
                makers = (self._recorder.graph.peek(value.node) for value in call.operands)
                if any(node.id >= level.call.first_node for node in makers if node.kind is Kind.OP):
                    # It has assigned to a parameter, so only its caller knows the argument.
                    call = (caller and self._instruction(caller)) or _FailedCall(name, (...,), {})
                yield call

    def _instruction(self, level: _Level) -> _FailedCall | None:
        """An operator, or a call of compiled code, which has no frame of its own."""
        step = flow_of(level.code.code).at.get(level.entry.tb_lasti)
        if step is None:
            return None
        operands = [self._operand(level, operand) for operand in step.operands]
        if not step.is_call:
            symbol = step.argument if step.op in ("BINARY_OP", "COMPARE_OP") else step.op
            name = _OPERATORS.get(symbol.removesuffix("="))
            if name == "setitem":
                operands.append(operands.pop(0))
            return self._call(f"python.{name}", operands, {}) if name else None
        function, *args = operands
        if step.op == "CALL":
            count = len(args) - len(step.keywords)
            args, kwargs = args[:count], dict(zip(step.keywords, args[count:], strict=True))
        else:  # f(*args, **kwargs)
            kwargs = args[1] if len(args) > 1 and type(args[1]) is dict else {}
            args = list(args[0]) if type(args[0]) in (tuple, list) else [...]
        loads = step.operands[0]
        if len(loads) == 1 and loads[0].op == "LOAD_ATTR":
            owner = self._operand(level, loads[0].operands[0])
            if type(owner) is Value or dialect_of(owner):
                value = self._shown(owner)
                kind = dialect_named(value.type.library).array_name
                return self._call(f"{kind}.{loads[0].argument}", [value, *args], kwargs)
        return self._call(_public_name(function), args, kwargs)

    def _operand(self, level: _Level, operand: Operand) -> Any:
        """A variable's object, or the value of a temporary, which the graph still has."""
        if len(operand) != 1:
            return UNKNOWN
        step = operand[0]
        if step.op in ("BUILD_LIST", "BUILD_TUPLE", "BUILD_SLICE"):
            if any(user.op.startswith("LIST_") for user in step.users):
                return UNKNOWN
            parts = [self._operand(level, part) for part in step.operands]
            if step.op == "BUILD_SLICE":
                return slice(*parts)
            return parts if step.op == "BUILD_LIST" else tuple(parts)
        variables = variables_in(level.entry.tb_frame)

        def unchanged(load: Step) -> object:
            return UNKNOWN if _may_be_rebound(load, level.entry) else variables(load)

        found = resolve(operand, unchanged)
        if found is UNKNOWN:
            return _temporary_of(step, level, self._recorder) or UNKNOWN
        return found

    def _call(self, op: str, args: Iterable[object], kwargs: dict[str, object]) -> _FailedCall:
        shown = {name: self._shown(item) for name, item in kwargs.items() if item is not None}
        return _FailedCall(op, tuple(map(self._shown, args)), shown)

    def _shown(self, item: Any, depth: int = 0) -> Any:
        kind, recorder = type(item), self._recorder
        if kind in PRIMITIVES or kind is Value:
            return item
        if dialect := dialect_of(item):
            if dialect.type_of(item).form is not Form.GENERATOR or dialect.needs_stand_ins:
                return recorder.known(item) or recorder.value_of(item)
        elif kind is slice:
            return slice(*self._shown((item.start, item.stop, item.step), depth))
        elif issubclass(kind, tuple | list) and len(item) <= _MOST_ITEMS and depth < _MOST_DEPTH:
            parts = [self._shown(part, depth + 1) for part in item]
            return parts if kind is list else tuple(parts)
        return ...


def _may_be_rebound(load: Step, entry: TracebackType) -> bool:
    """Whether an `except` or `finally` around the failed instruction assigns to this variable."""
    code = entry.tb_frame.f_code
    around = _handlers_of(code, entry.tb_lasti)
    stores = flow_of(code).named(load.op.replace("LOAD_", "STORE_"), load.argument)
    shared = ([at for at in _handlers_of(code, step.offset) if at in around] for step in stores)
    return any(handlers[0] in around[1::2] for handlers in shared if handlers)


def _handlers_of(code: CodeType, offset: int) -> list[int]:
    """Where an error at `offset` goes: to a handler, then to that one's clean-up, and so on."""
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    found: list[int] = []
    while entry := next((item for item in table if item.start <= offset < item.end), None):
        if entry.target in found:
            break
        offset = entry.target
        found.append(offset)
    return found


def _temporary_of(step: Step, level: _Level, recorder: Recorder) -> Value | None:
    """The value that `step` gave to the failed instruction, if an op's result was that."""
    code, call = level.code.code, level.call
    steps = flow_of(code).at
    step_of = {stack: steps.get(at) for at, stack in call.cache.stacks.items()}
    later = failed = steps[level.entry.tb_lasti]
    in_loop = any(top <= step.offset <= bottom for top, bottom in loops_of(code))
    has_failed_ops = False
    for node in reversed(recorder.graph.nodes[call.first_node :]):
        *inner, own = _stacks_within(node.stack, step_of)
        made_by = step_of.get(own)
        if made_by is None or node.kind is not Kind.OP:
            continue
        if in_loop and not step.offset <= made_by.offset <= later.offset:
            return None  # this turn of the loop ran no op for it, as `x.float()` may not
        if made_by is step:
            # The ops after it may be those of a turn in which the instruction worked.
            is_stale = in_loop and has_failed_ops and (inner or op_info(node.op).is_optional)
            is_result = all(_returns_result(stack, recorder.locator) for stack in inner)
            is_single = len(node.outputs) == 1
            return node.outputs[0] if is_result and is_single and not is_stale else None
        later = made_by
        has_failed_ops |= made_by is failed
    return None


def _stacks_within(stack: Stack | None, own: dict[Stack | None, Step | None]) -> list[Stack | None]:
    """From the innermost frame out to one of `own`, or else to None."""
    found = [stack]
    while stack is not None and stack not in own:
        stack = stack.caller
        found.append(stack)
    return found


def _returns_result(stack: Stack | None, locator: Locator) -> bool:
    """Whether a function returns what its instruction made: `return x.t()`, or by one variable."""
    if stack is None or stack.frame.source.origin is Origin.FRAMEWORK:
        return True
    instruction = locator.instruction_of(stack)
    if instruction is None:
        return False
    flow = flow_of(instruction[0])
    step = flow.at[instruction[1]]
    after = flow.steps[flow.steps.index(step) + 1 :][:3]
    if [item.op for item in after] == ["STORE_FAST", "LOAD_FAST", "RETURN_VALUE"]:
        return after[0].argument == after[1].argument
    return [user.op for user in step.users] == ["RETURN_VALUE"]


def _arguments_of(frame: FrameType) -> tuple[list[object], dict[str, object]]:
    """What a function's parameters hold now: its arrays and `*args`, and the rest by name."""
    names, starred, keywords, variables = getargvalues(frame)
    rest, more = variables.get(starred or ""), variables.get(keywords or "")
    kwargs = {name: variables[name] for name in names if name in variables}
    receiver = receiver_of(frame)
    if receiver is not None and not dialect_of(receiver):
        del kwargs[names[0]]
    args = []
    while kwargs and dialect_of(next(iter(kwargs.values()))):
        args.append(kwargs.pop(next(iter(kwargs))))
    if isinstance(rest, tuple | list):
        args += rest
    return args, kwargs | (more if type(more) is dict else {})


def _public_name(function: object) -> str:
    if function is UNKNOWN or type(function) is Value:
        return "python.call"
    if is_module(function) or not hasattr(function, "__name__"):
        function = type(function)
    return _name_in(getattr(function, "__module__", None), function.__name__)


def _name_in(module: str | None, name: str) -> str:
    """`torch.nn.LSTM` for `torch.nn.modules.rnn.LSTM`. Other packages' names start `python.`."""
    parts, head = (module or "").split("."), name.partition(".")[0]
    library = find_library(parts[0])
    if library is None or library.module != parts[0]:
        return f"python.{name}"
    named = getattr(sys.modules.get(module or ""), head, None)
    homes = [".".join(parts[:count]) for count in range(1, len(parts))]
    homes += dialect_named(library.name).public_modules
    public = (home for home in homes if vars(sys.modules.get(home, sys)).get(head, ...) is named)
    return f"{next(public, module)}.{name}"
