"""Python's frames, and what kind of code each runs."""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from jitviz.ir import Frame, Origin, SourceFile, Stack
from jitviz.ir.files import OWN_FOLDER

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MODULE_SOURCE = "torch/nn/modules/module.py"
_CHECKPOINT_SOURCE = "torch/utils/checkpoint.py"
_SHELL_SOURCES = ("IPython/core/", "ipykernel/")


class Code:
    """What all calls of one function share, in one trace."""

    __slots__ = (
        *("calls_module", "code", "hidden", "in_shell", "is_checkpoint", "is_method"),
        *("is_scope", "name", "resumable", "routes", "source"),
    )

    def __init__(self, code: CodeType, source: SourceFile) -> None:
        self.code = code
        self.source = source
        self.routes: dict[Stack | None, Route] = {}  # by caller
        self.resumable = bool(code.co_flags & _RESUMABLE)
        name = self.name = code.co_name
        if name == "__call__" and "." in code.co_qualname:
            self.name = code.co_qualname.split(".")[-2]
        anonymous = name.startswith("<") or name in ("__enter__", "__exit__")
        self.is_scope = source.origin is Origin.USER and not anonymous
        path = code.co_filename.replace("\\", "/")
        of_module = path.endswith(_MODULE_SOURCE)
        self.is_checkpoint = name == "checkpoint" and path.endswith(_CHECKPOINT_SOURCE)
        self.calls_module = of_module and name == "_wrapped_call_impl"
        self.in_shell = source.title.startswith(_SHELL_SOURCES)
        self.hidden = (
            self.in_shell
            or code.co_filename.startswith(OWN_FOLDER)
            or (of_module and name in ("_call_impl", "inner"))
        )
        special = name.startswith("__") and name != "__call__"
        internal = source.origin is Origin.FRAMEWORK and name != "forward"
        self.is_method = may_be_method(code) and not (special or internal)


class Route:
    """What all calls of one function from one stack share. With no `code`, stacks leave it out."""

    __slots__ = ("caller", "code", "stacks", "steady")

    def __init__(self, code: Code | None, caller: Stack | None, steady: bool = True) -> None:
        self.code = code
        self.caller = caller
        self.stacks: dict[int, Stack | None] = {}  # by instruction
        self.steady = steady  # whether a call keeps its caller to its end

    def stack_at(self, instruction: int, line: int | None) -> Stack | None:
        code, stack = self.code, self.caller
        if code is not None and not code.calls_module:
            stack = Stack(Frame(code.source, line or 0, code.code.co_name), stack)
        self.stacks[instruction] = stack
        return stack


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def may_be_method(code: CodeType) -> bool:
    in_class = _class_name_of(code) not in ("", "<locals>")
    return bool(code.co_argcount) and (in_class or code.co_varnames[0] == "self")


def receiver_of(frame: FrameType) -> Any:
    """The object whose method is running, whatever the method calls it. Otherwise None."""
    code = frame.f_code
    if not may_be_method(code):
        return None
    name, owner = code.co_varnames[0], _class_name_of(code)
    first = frame.f_locals.get(name)
    # A static method's first argument is of another class.
    is_own = name == "self" or any(base.__name__ == owner for base in type(first).__mro__)
    return first if is_own else None


def is_overridden_by(frame: FrameType, caller: FrameType) -> bool:
    """Whether a subclass's method goes on in its base's, as with `super().forward(x)`."""
    code, calling = frame.f_code, caller.f_code
    if code.co_name != calling.co_name or code is calling:
        return False
    receiver = receiver_of(frame)
    return receiver is not None and receiver is receiver_of(caller)


def _class_name_of(code: CodeType) -> str:
    return code.co_qualname.rpartition(".")[0].rpartition(".")[2]


def in_contextlib(frame: FrameType) -> bool:
    return frame.f_code.co_filename == contextlib.contextmanager.__code__.co_filename


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's locals, then the globals that its code names."""
    found = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
    for name in frame.f_code.co_names:
        if name in frame.f_globals:
            found.setdefault(name, frame.f_globals[name])
    return found


def store_variables(frame: FrameType, changes: dict[str, Any]) -> None:
    """Assign to the variables of a running call."""
    if changes:
        frame.f_locals.update(changes)
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
