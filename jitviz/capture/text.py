"""Whether text that is being made from an array goes only to a person.

The text is followed through the bytecode: into other text, local variables, the arguments of
functions and their results. It is shown if every path ends in `print`, a logger or their kin,
which are known by what they are, and not by their names. Any other use is an escape.
"""

import builtins
import inspect
import io
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from jitviz.capture.bytecode import Operand, Step, flow_of, running_step
from jitviz.capture.operands import (
    UNKNOWN,
    Variables,
    attribute_of,
    keywords_of,
    resolve,
    variables_in,
)
from jitviz.capture.streams import is_only_written
from jitviz.ir import Origin
from jitviz.ir.files import origin_of

# Loggers, progress bars, debuggers and shells: what they do with text is to show it.
_SHOWING_PACKAGES = frozenset(
    {"logging", "loguru", "structlog", "absl", "warnings", "tqdm"}
    | {"pdb", "bdb", "debugpy", "_pydevd_bundle", "IPython", "ipykernel"}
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


def is_showing(frame: FrameType | None, inner: CodeType | None = None) -> bool:
    """Whether the text that `frame` is making, or getting back from `inner`, is only shown."""
    is_returned = inner is not None
    while frame is not None:
        package = _package_of(frame.f_globals.get("__name__"), frame.f_code)
        if package == "jitviz":  # it words its own messages, and passes the program's results on
            return not is_returned
        if package in _SHOWING_PACKAGES:
            return True
        if package not in _FORMATTING_PACKAGES:
            step = running_step(frame)
            returns = partial(is_showing, frame.f_back, frame.f_code)
            reader = _Reader(frame.f_code, _steady_variables(frame), returns, _MOST_CALLS)
            return step is not None and reader.only_shows(step, None, inner)
        inner, frame = frame.f_code, frame.f_back
    return False


def is_only_printed(code: CodeType, load: Step, variables: Variables) -> bool:
    """Whether a Python value goes straight to `print` or a logger, as it is or in a message."""
    return _Reader(code, variables, lambda: False, 0).only_prints(load)


class _Reader:
    """Follows text through one function. `returns` says whether its caller only shows it."""

    def __init__(
        self, code: CodeType, variables: Variables, returns: Callable[[], bool], calls_left: int
    ) -> None:
        self._code, self._flow = code, flow_of(code)
        self._variables = variables
        self._returns = returns
        self._calls_left = calls_left
        self._text: set[Step] = set()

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
        return bool(maker.users) and all(
            self._prints(user) if user.is_call else self._words(user) and self.only_prints(user)
            for user in maker.users
        )

    def _prints(self, call: Step) -> bool:
        function = self._function_of(call.operands[0])
        if function is builtins.print:
            return call.op == "CALL" and "file" not in call.keywords
        is_logger = _package_of_function(function) in ("logging", "loguru")
        return is_logger and [user.op for user in call.users] == ["POP_TOP"]

    def _words(self, step: Step) -> bool:
        if (step.op, step.argument) == ("BINARY_OP", "%"):
            return type(self._resolve(step.operands[0])) is str
        return step.op in ("FORMAT_VALUE", "BUILD_STRING", "BUILD_TUPLE")

    def variable_is_shown(self, name: str) -> bool:
        if name in self._code.co_cellvars or _INTROSPECTION.intersection(self._code.co_names):
            return False
        return all(map(self._is_shown, self._flow.named("LOAD_FAST", name)))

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
        stores = self._flow.named("STORE_FAST", load.argument)
        makers = [maker for store in stores for maker in store.operands[0]]
        is_local = load.op == "LOAD_FAST" and load.argument not in inspect.getargs(code).args
        return is_local and all(
            maker.op in ("LOAD_CONST", *_FORMATTING_STEPS) or maker.argument == "+="
            for maker in makers
        )

    def _call_only_shows(self, call: Step, maker: Step | None, inner: CodeType | None) -> bool:
        callee = call.operands[0]
        function, keywords = self._function_of(callee), keywords_of(call, self._keyword)
        while type(function) is partial and keywords is not None:
            keywords = function.keywords | keywords
            function = function.func
        if function is builtins.print or _package_of_function(function) in ("pprint", "rich"):
            if keywords is None or not is_only_written(_stream_of(function, call, keywords)):
                return False
            if function is builtins.print:
                return True
        if _shows(function):
            return True
        is_method_of_text = maker in callee or _is_method_of(function, str)
        is_builtin = any(function is builtin for builtin in _FORMATTING_BUILTINS)
        if (
            is_method_of_text
            or is_builtin
            or _package_of_function(function) in _FORMATTING_PACKAGES
        ):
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
        reader = _Reader(function.__code__, variables, returns, self._calls_left - 1)
        holders = (name for name, item in bound.arguments.items() if _holds(item, maker))
        return all(map(reader.variable_is_shown, holders))

    def _keyword(self, step: Step) -> Any:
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
        return method if _package_of_function(method) else UNKNOWN

    def _resolve(self, operand: Operand) -> Any:
        return resolve(operand, self._variables)


def _shows(function: Any) -> bool:
    writes = type(function) in (MethodType, BuiltinFunctionType) and function.__name__ == "write"
    if writes and is_only_written(function.__self__):
        return True
    shows = function is warnings.warn or _package_of_function(function) in _SHOWING_PACKAGES
    return shows or _full_name(function) in _TITLES


def _stream_of(function: Any, call: Step, keywords: dict[str, Any]) -> Any:
    """Where a call of `print`, or of one of its kin, writes."""
    owner = getattr(function, "__self__", None) if type(function) is MethodType else None
    held = [attribute_of(owner, name) for name in ("_stream", "_file")] if owner else []
    given = [keywords.get("file"), keywords.get("stream"), *(s for s in held if s is not UNKNOWN)]
    if _full_name(function) == "pprint.pprint" and len(call.operands) - len(call.keywords) > 2:
        return UNKNOWN
    return next((stream for stream in given if stream is not None), sys.stdout)


def _full_name(function: Any) -> str:
    return _package_of_function(function) and f"{function.__module__}.{function.__qualname__}"


def _is_method_of(function: Any, cls: type) -> bool:
    return type(function) is BuiltinFunctionType and type(function.__self__) is cls


def _package_of(module: str | None, code: CodeType) -> str:
    """The library that some code belongs to. The user's own `logging.py` is none."""
    return "" if origin_of(code.co_filename) is Origin.USER else str(module).partition(".")[0]


def _package_of_function(function: Any) -> str:
    if type(function) not in (FunctionType, MethodType) or not hasattr(function, "__code__"):
        return ""
    return _package_of(function.__globals__.get("__name__"), function.__code__)


def _holds(argument: Any, item: Any) -> bool:
    """Whether a parameter was given `item`, itself or among its `*args` or `**kwargs`."""
    parts = argument.values() if type(argument) is dict else argument
    return argument is item or (type(argument) in (tuple, dict) and any(p is item for p in parts))


def _steady_variables(frame: FrameType) -> Variables:
    """The frame's variables, but for those that it assigns before it comes to read them."""
    variables, steps = variables_in(frame), flow_of(frame.f_code).steps

    def find(load: Step) -> Any:
        between = (step for step in steps if frame.f_lasti < step.offset < load.offset)
        assigned = any(s.op.startswith("STORE_") and s.argument == load.argument for s in between)
        return UNKNOWN if assigned else variables(load)

    return find


def _variables_of_call(function: FunctionType, arguments: dict[str, Any]) -> Variables:
    """The variables that a function will have when it is called."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

    def find(load: Step) -> Any:
        name = load.argument
        if load.op == "LOAD_GLOBAL":
            return function.__globals__.get(name, vars(builtins).get(name, UNKNOWN))
        if load.op == "LOAD_DEREF" and name in cells:
            with suppress(ValueError):  # not assigned yet
                return cells[name].cell_contents
        is_parameter = load.op == "LOAD_FAST" and not flow_of(code).named("STORE_FAST", name)
        return arguments.get(name, UNKNOWN) if is_parameter else UNKNOWN

    return find
