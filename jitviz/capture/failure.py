"""The node for an error that no recorded op raised, made from its traceback.

PyTorch checks many calls before they reach the dispatcher. Working after the fact costs a healthy
run nothing. Such a node only says what went wrong: a trace that failed never replays.
"""

import sys
from collections.abc import Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from jitviz.capture.aftermath import may_be_rebound, temporary_of
from jitviz.capture.bytecode import Operand, Step, flow_of
from jitviz.capture.frames import Code, receiver_of
from jitviz.capture.marks import ActiveCall
from jitviz.capture.operands import UNKNOWN, resolve, variables_in
from jitviz.capture.recorder import Recorder
from jitviz.dialects import dialect_of, plain
from jitviz.ir import Kind, Origin, Scope, Stack, Value
from jitviz.ir.node import values_in
from jitviz.runtime.objects import PRIMITIVES, is_module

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


class _Call(NamedTuple):
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[Value]:
        return list(values_in((self.args, self.kwargs)))

    @property
    def is_telling(self) -> bool:
        """Whether it has arrays, or is an array library's and had some that are now unknown."""
        is_unknown = any(item is ... for item in (*self.args, *self.kwargs.values()))
        return bool(self.operands) or (is_unknown and self.op.startswith(("torch.", "numpy.")))


def record_failure(recorder: Recorder, error: BaseException) -> None:
    """See to it that the last node with an error is the one that ended the run."""
    if recorder.last_failure == (id(error), recorder.describe(error)):
        return
    levels = _levels_of(recorder, error)
    caught_one = recorder.last_failure is not None
    call = None
    if levels and isinstance(error, Exception):
        calls = _Suspects(recorder, levels).calls()
        call = next((call for call in calls if call.is_telling), None)
    in_a_call = any(level.call.caller for level in levels) and isinstance(error, Exception)
    if call is None and (caught_one or (in_a_call and len(recorder.graph))):
        call = _Call(_RAISE, (), {})
    if call is not None:
        recorder.location = (levels[-1].scope, levels[-1].stack) if levels else None
        recorder.failure(*call, call.operands, error)


def _levels_of(recorder: Recorder, error: BaseException) -> list[_Level]:
    locator = recorder.locator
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


class _Suspects:
    def __init__(self, recorder: Recorder, levels: list[_Level]) -> None:
        self._recorder = recorder
        self._levels = levels

    def calls(self) -> Iterator[_Call]:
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
            elif caller is None or caller.origin < level.origin:
                frames = (inner.entry.tb_frame for inner in levels[index:])
                # A decorator's wrapper has no name that the user would know.
                named = (frame for frame in frames if "<locals>" not in frame.f_code.co_qualname)
                frame = next(named, level.entry.tb_frame)
                name = _name_in(frame.f_globals.get("__name__"), frame.f_code.co_qualname)
                call = self._call(name, *_arguments_of(frame))
                if any(self._was_made_in(level, value) for value in call.operands):
                    # It has assigned to a parameter, so only its caller knows the argument.
                    call = (caller and self._instruction(caller)) or _Call(name, (...,), {})
                yield call

    def _was_made_in(self, level: _Level, value: Value) -> bool:
        node = self._recorder.graph.nodes[value.node]
        return node.id >= level.call.first_node and node.kind is Kind.OP

    def _instruction(self, level: _Level) -> _Call | None:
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
                kind = "torch.Tensor" if value.type.library == "torch" else "numpy.ndarray"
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
        entry = level.entry
        variables = variables_in(entry.tb_frame)

        def unchanged(load: Step) -> Any:
            return UNKNOWN if may_be_rebound(load, entry) else variables(load)

        found = resolve(operand, unchanged)
        if found is UNKNOWN:
            return temporary_of(step, entry, level.call, self._recorder) or UNKNOWN
        return found

    def _call(self, op: str, args: Any, kwargs: dict[str, Any]) -> _Call:
        shown = {name: self._shown(item) for name, item in kwargs.items() if item is not None}
        return _Call(op, tuple(map(self._shown, args)), shown)

    def _shown(self, item: Any, depth: int = 0) -> Any:
        kind, recorder = type(item), self._recorder
        if kind in PRIMITIVES or kind is Value:
            return item
        if dialect := dialect_of(item):
            if dialect.name == "numpy":
                if recorder.numpy.owns(item):
                    return item._value
                return recorder.constant(plain(item))
            if recorder.torch and hasattr(item, "shape"):
                return recorder.torch.tensors.value_of(item)
        elif kind is slice:
            return slice(*self._shown((item.start, item.stop, item.step), depth))
        elif issubclass(kind, tuple | list) and len(item) <= _MOST_ITEMS and depth < _MOST_DEPTH:
            parts = [self._shown(part, depth + 1) for part in item]
            return parts if kind is list else tuple(parts)
        return ...


def _arguments_of(frame: FrameType) -> tuple[list[Any], dict[str, Any]]:
    """What a function's parameters hold now: its arrays and `*args`, and the rest by name."""
    code, variables = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount
    extras = iter(code.co_varnames[count:])
    rest = variables.get(next(extras)) if code.co_flags & CO_VARARGS else ()
    more = variables.get(next(extras)) if code.co_flags & CO_VARKEYWORDS else {}
    kwargs = {name: variables[name] for name in code.co_varnames[:count] if name in variables}
    receiver = receiver_of(frame)
    if receiver is not None and not dialect_of(receiver):
        del kwargs[code.co_varnames[0]]
    args = []
    while kwargs and dialect_of(next(iter(kwargs.values()))):
        args.append(kwargs.pop(next(iter(kwargs))))
    if isinstance(rest, tuple | list):
        args += rest
    return args, kwargs | (more if type(more) is dict else {})


def _public_name(function: Any) -> str:
    if function is UNKNOWN or type(function) is Value:
        return "python.call"
    if is_module(function) or not hasattr(function, "__name__"):
        function = type(function)
    return _name_in(getattr(function, "__module__", None), function.__name__)


def _name_in(module: str | None, name: str) -> str:
    """`torch.nn.LSTM` for `torch.nn.modules.rnn.LSTM`. Other packages' names start `python.`."""
    parts, head = (module or "").split("."), name.partition(".")[0]
    if parts[0] not in ("torch", "numpy"):
        return f"python.{name}"
    named = getattr(sys.modules.get(module or ""), head, None)
    homes = [".".join(parts[:count]) for count in range(1, len(parts))] + ["torch.nn.functional"]
    public = (home for home in homes if vars(sys.modules.get(home, sys)).get(head, ...) is named)
    return f"{next(public, module)}.{name}"
