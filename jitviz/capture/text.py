"""Whether text that is being made from an array goes only to a person.

The text is followed through the bytecode: into other text, local variables, the arguments of
functions and their results. It is shown if every path ends in `print`, a logger or their kin,
which are known by what they are, and not by their names. Any other use is an escape.
"""

import builtins
import inspect
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from jitviz.capture.bytecode import (
    UNKNOWN,
    Operand,
    Step,
    Variables,
    attribute_of,
    flow_of,
    is_users_code,
    resolve,
    running_step,
    variables_in,
)
from jitviz.capture.libraries import package_of
from jitviz.capture.recorder import THREAD

# Loggers, progress bars, debuggers and shells: what they do with text is to show it.
_SHOWING_PACKAGES = frozenset(
    {"logging", "loguru", "structlog", "absl", "warnings", "tqdm"}
    | {"pdb", "bdb", "debugpy", "_pydevd_bundle", "IPython", "ipykernel", "marimo"}
)
_TITLES = ("matplotlib.pyplot.title", "matplotlib.axes._axes.Axes.set_title")
# What these make of text, they return or show.
_FORMATTING_PACKAGES = frozenset(
    {"numpy", "torch", "pprint", "reprlib", "string", "textwrap", "traceback", "rich", "icecream"}
)
_FORMATTING_BUILTINS = (str, repr, ascii, format, len, list, tuple, map)
_FORMATTING_STEPS = (
    *("FORMAT_VALUE", "BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "LIST_APPEND"),
    *("BUILD_CONST_KEY_MAP", "LIST_EXTEND", "LIST_TO_TUPLE", "MAP_ADD", "CALL_INTRINSIC_1"),
)
_INTROSPECTION = frozenset({"locals", "vars", "eval", "exec"})
_MOST_CALLS = 6
# Every way to learn what a buffer holds starts with one of these.
_READERS = ("getvalue", "seek", "tell")


def is_showing(frame: FrameType | None, inner: CodeType | None = None) -> bool:
    """Whether the text that `frame` is making, or getting back from `inner`, is only shown."""
    is_returned = inner is not None
    while frame is not None:
        package = _library_of(frame.f_globals, frame.f_code)
        if package == "jitviz":  # it words its own messages, and passes the program's results on
            return not is_returned
        if package in _SHOWING_PACKAGES:
            return True
        if package not in _FORMATTING_PACKAGES:
            step = running_step(frame)
            returns = partial(is_showing, frame.f_back, frame.f_code)
            flow = _TextFlow(frame.f_code, _steady_variables(frame), returns, _MOST_CALLS)
            return step is not None and flow.only_shows(step, None, inner)
        inner, frame = frame.f_code, frame.f_back
    return False


def is_only_printed(code: CodeType, load: Step, variables: Variables) -> bool:
    """Whether a Python value goes straight to `print` or a logger, as it is or in a message."""
    return _TextFlow(code, variables, lambda: False, 0).only_prints(load)


@dataclass
class _TextFlow:
    """Follows text through one function."""

    _code: CodeType
    _variables: Variables
    _returns: Callable[[], bool]  # whether its caller only shows what it returns
    _calls_left: int
    _text: set[Step] = field(default_factory=set)

    def only_shows(self, step: Step, maker: Step | None, inner: CodeType | None = None) -> bool:
        """Whether `step` only shows the text that `maker` gives it, or that it makes itself."""
        if step.is_call:
            return self._call_only_shows(step, maker, inner)
        if step.op == "STORE_FAST":
            return self.variable_is_shown(step.argument)
        if step.op in ("RETURN_VALUE", "YIELD_VALUE"):
            return self._returns()
        if step.op in ("LOAD_ATTR", "BINARY_SUBSCR"):  # a method or a part of the text
            return (maker is None or maker in step.operands[0]) and self._is_shown(step)
        joins = step.op == "BINARY_OP" and (step.argument in ("+", "%") or self._extends_own(step))
        if joins or step.op in _FORMATTING_STEPS:
            return self._is_shown(step)
        return step.op == "POP_TOP"

    def only_prints(self, maker: Step) -> bool:
        """Stricter than `only_shows`: a number, unlike text, can act on arrays."""
        return bool(maker.users) and all(map(self._prints, maker.users))

    def _prints(self, step: Step) -> bool:
        if (step.op, step.argument) == ("BINARY_OP", "%"):
            return type(self._resolve(step.operands[0])) is str and self.only_prints(step)
        if not step.is_call:
            formats = step.op in ("FORMAT_VALUE", "BUILD_STRING", "BUILD_TUPLE")
            return formats and self.only_prints(step)
        function = self._function_of(step.operands[0])
        if function is builtins.print:
            return step.op == "CALL" and "file" not in step.keywords
        is_logger = _library_of_function(function) in ("logging", "loguru")
        return is_logger and [user.op for user in step.users] == ["POP_TOP"]

    def variable_is_shown(self, name: str) -> bool:
        if name in self._code.co_cellvars or _INTROSPECTION.intersection(self._code.co_names):
            return False
        return all(map(self._is_shown, flow_of(self._code).named("LOAD_FAST", name)))

    def _is_shown(self, maker: Step) -> bool:
        if maker in self._text:
            return True
        self._text.add(maker)
        return all(self.only_shows(user, maker) for user in maker.users)

    def _extends_own(self, step: Step) -> bool:
        """Whether this is a `+=` that changes nothing that other code may hold."""
        if step.argument != "+=" or len(step.operands[0]) != 1:
            return False
        load, code = step.operands[0][0], self._code
        if type(self._resolve(step.operands[0])) is str:
            return True
        stores = flow_of(self._code).named("STORE_FAST", load.argument)
        makers = [maker for store in stores for maker in store.operands[0]]
        is_local = load.op == "LOAD_FAST" and load.argument not in inspect.getargs(code).args
        return is_local and all(
            maker.op in ("LOAD_CONST", *_FORMATTING_STEPS) or maker.argument == "+="
            for maker in makers
        )

    def _call_only_shows(self, call: Step, maker: Step | None, inner: CodeType | None) -> bool:
        callee = call.operands[0]
        function, keywords = self._function_of(callee), _keywords_of(call, self._keyword)
        while type(function) is partial and keywords is not None:
            keywords = function.keywords | keywords
            function = function.func
        if function is builtins.print or _library_of_function(function) in ("pprint", "rich"):
            if keywords is None or not _is_only_written(_stream_of(function, call, keywords)):
                return False
            if function is builtins.print:
                return True
        if _shows(function):
            return True
        if maker in callee or _formats(function):
            return self._is_shown(call)
        if maker is None:  # the text is this call's result only if no compiled code came between
            is_comprehension = any(step.op == "MAKE_FUNCTION" for step in callee)
            is_direct = is_comprehension or getattr(function, "__code__", None) is inner
            return inner is not None and is_direct and self._is_shown(call)
        return self._argument_is_shown(call, maker, self._resolve(callee))

    def _argument_is_shown(self, call: Step, maker: Step, function: Any) -> bool:
        receiver = (function.__self__,) if type(function) is MethodType else ()
        function = function.__func__ if receiver else function
        if type(function) is not FunctionType or call.op != "CALL" or not self._calls_left:
            return False
        given = [maker if maker in part else self._resolve(part) for part in call.operands[1:]]
        split = len(given) - len(call.keywords)
        named = dict(zip(call.keywords, given[split:], strict=True))
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            bound = signature.bind(*receiver, *given[:split], **named)
        except TypeError:
            return False
        bound.apply_defaults()
        variables = _variables_of_call(function, bound.arguments)
        returns = partial(self._is_shown, call)
        flow = _TextFlow(function.__code__, variables, returns, self._calls_left - 1)
        holders = (name for name, item in bound.arguments.items() if _holds(item, maker))
        return all(map(flow.variable_is_shown, holders))

    def _keyword(self, step: Step) -> object:
        """A buffer that is made for one call, as in `file=StringIO()`, is as good as the screen."""
        if step.is_call and len(step.users) == 1 and self._resolve(step.operands[0]) is io.StringIO:
            return sys.__stdout__
        return self._variables(step)

    def _function_of(self, callee: Operand) -> Any:
        """It also knows the methods of what has just been made, as in `getLogger().info`."""
        owner = callee[0].operands[0] if len(callee) == 1 and callee[0].op == "LOAD_ATTR" else ()
        if len(owner) != 1 or not owner[0].is_call:
            return self._resolve(callee)
        made_by = self._resolve(owner[0].operands[0])
        if made_by is logging.getLogger:
            made_by = logging.Logger
        elif _full_name(made_by) == "matplotlib.pyplot.gca":
            made_by = sys.modules["matplotlib.axes"].Axes
        method = attribute_of(made_by, callee[0].argument) if isinstance(made_by, type) else UNKNOWN
        return method if _library_of_function(method) else UNKNOWN

    def _resolve(self, operand: Operand) -> Any:
        return resolve(operand, self._variables)


def _shows(function: Any) -> bool:
    writes = type(function) in (MethodType, BuiltinFunctionType) and function.__name__ == "write"
    if writes and _is_only_written(function.__self__):
        return True
    shows = function is warnings.warn or _library_of_function(function) in _SHOWING_PACKAGES
    return shows or _full_name(function) in _TITLES


def _formats(function: object) -> bool:
    """Whether this only makes more text of text."""
    if type(function) is BuiltinFunctionType and type(function.__self__) is str:
        return True
    is_builtin = any(function is builtin for builtin in _FORMATTING_BUILTINS)
    return is_builtin or _library_of_function(function) in _FORMATTING_PACKAGES


def _keywords_of(call: Step, variables: Variables) -> dict[str, Any] | None:
    """A call's keyword arguments, or None if not even their names are known."""
    if call.op == "CALL":
        return {key: resolve(part, variables) for key, part in call.call_arguments()[1].items()}
    if len(call.operands) < 3:
        return {}
    maker, *others = call.operands[2] or (None,)
    if maker is None or others or maker.op not in ("BUILD_MAP", "BUILD_CONST_KEY_MAP"):
        return None
    parts = [resolve(part, variables) for part in maker.operands]
    keys, items = (parts[::2], parts[1::2]) if maker.op == "BUILD_MAP" else (parts[-1], parts)
    found = dict(zip(keys, items, strict=False))
    for step in maker.additions:
        merged = resolve(step.operands[0], variables) if step.op == "DICT_MERGE" else UNKNOWN
        if type(merged) is not dict:
            return None
        found |= merged
    return found


def _is_only_written(stream: object) -> bool:
    """True of the screen. A buffer is taken to be so, and a later read of it stops the replay."""
    outermost = THREAD.started[0].screens if THREAD.started else (sys.stdout, sys.stderr)
    if any(stream is screen for screen in (sys.__stdout__, sys.__stderr__, *outermost)):
        return True
    if type(stream) is io.StringIO and THREAD.started:
        for name in set(_READERS) - vars(stream).keys():
            THREAD.started[0].cleanup.callback(vars(stream).pop, name, None)
            vars(stream)[name] = partial(_read, getattr(stream, name))
        return True
    return type(stream) is io.TextIOWrapper and getattr(stream, "name", None) == os.devnull


def _read(method: Callable[..., object], *args: object) -> object:
    frame = sys._getframe(1)
    place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
    for recorder in THREAD.started:
        recorder.obstruct(f"an array was printed to a buffer, and read back as text ({place})")
    return method(*args)


def _stream_of(function: object, call: Step, keywords: dict[str, object]) -> object:
    """Where a call of `print`, or of one of its kin, writes."""
    owner = getattr(function, "__self__", None) if type(function) is MethodType else None
    held = [attribute_of(owner, name) for name in ("_stream", "_file")] if owner else []
    given = [keywords.get("file"), keywords.get("stream"), *(s for s in held if s is not UNKNOWN)]
    if _full_name(function) == "pprint.pprint" and len(call.call_arguments()[0]) > 1:
        return UNKNOWN
    return next((stream for stream in given if stream is not None), sys.stdout)


def _full_name(function: Any) -> str:
    return _library_of_function(function) and f"{function.__module__}.{function.__qualname__}"


def _library_of(namespace: Mapping[str, object], code: CodeType) -> str:
    """The library that some code belongs to. The user's own `logging.py` is none."""
    return "" if is_users_code(code) else package_of(namespace)


def _library_of_function(function: Any) -> str:
    if type(function) not in (FunctionType, MethodType) or not hasattr(function, "__code__"):
        return ""
    return _library_of(function.__globals__, function.__code__)


def _holds(argument: Any, item: object) -> bool:
    """Whether a parameter was given `item`, itself or among its `*args` or `**kwargs`."""
    parts = argument.values() if type(argument) is dict else argument
    return argument is item or (type(argument) in (tuple, dict) and any(p is item for p in parts))


def _steady_variables(frame: FrameType) -> Variables:
    """The frame's variables, but for those that it assigns before it comes to read them."""
    variables, steps = variables_in(frame), flow_of(frame.f_code).steps

    def find(load: Step) -> object:
        between = (step for step in steps if frame.f_lasti < step.offset < load.offset)
        assigned = any(s.op.startswith("STORE_") and s.argument == load.argument for s in between)
        return UNKNOWN if assigned else variables(load)

    return find


def _variables_of_call(function: FunctionType, arguments: dict[str, object]) -> Variables:
    """The variables that a function will have when it is called."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

    def find(load: Step) -> object:
        name = load.argument
        if load.op == "LOAD_GLOBAL":
            return function.__globals__.get(name, vars(builtins).get(name, UNKNOWN))
        if load.op == "LOAD_DEREF" and name in cells:
            with suppress(ValueError):  # not assigned yet
                return cells[name].cell_contents
        is_parameter = load.op == "LOAD_FAST" and not flow_of(code).named("STORE_FAST", name)
        return arguments.get(name, UNKNOWN) if is_parameter else UNKNOWN

    return find
