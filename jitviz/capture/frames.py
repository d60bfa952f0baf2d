"""Python's frames, and what kind of code each runs."""

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from jitviz.capture.call_hook import HOOK
from jitviz.ir import Frame, Origin, SourceFile, Stack
from jitviz.ir.files import OWN_FOLDER

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Code:
    """What all calls of one function share, in one trace."""

    def __init__(self, code: CodeType, source: SourceFile) -> None:
        self.code = code
        self.source = source
        self.caches: dict[Stack | None, StackCache] = {}  # by caller
        self.resumable = bool(code.co_flags & _RESUMABLE)
        name = self.name = code.co_name
        if name == "__call__" and "." in code.co_qualname:
            self.name = code.co_qualname.split(".")[-2]
        anonymous = name.startswith("<") or name in ("__enter__", "__exit__")
        self.is_scope = source.origin is Origin.USER and not anonymous
        path = code.co_filename.replace("\\", "/")
        of_module = path.endswith("torch/nn/modules/module.py")
        self.is_checkpoint = name == "checkpoint" and path.endswith("torch/utils/checkpoint.py")
        self.calls_module = of_module and name == "_wrapped_call_impl"
        self.in_shell = source.title.startswith(("IPython/core/", "ipykernel/", "marimo/_runtime/"))
        self.hidden = (
            self.in_shell
            or code.co_filename.startswith(OWN_FOLDER)
            or (of_module and name in ("_call_impl", "inner"))
        )
        special = name.startswith("__") and name != "__call__"
        internal = source.origin is Origin.FRAMEWORK and name != "forward"
        self.is_method = may_be_method(code) and not (special or internal)
        self.may_open_scope = self.is_scope or self.is_method or self.is_checkpoint


class StackCache:
    """What all calls of one function from one stack share. With no `code`, stacks leave it out."""

    __slots__ = ("caller", "calls_module", "code", "stacks", "steady")

    def __init__(self, code: Code | None, caller: Stack | None, steady: bool = True) -> None:
        self.code = code
        self.calls_module = code is not None and code.calls_module
        self.caller = caller
        self.stacks: dict[int, Stack | None] = {}  # by instruction
        self.steady = steady  # whether a call keeps its caller to its end

    def stack_at(self, instruction: int, line: int | None) -> Stack | None:
        code, stack = self.code, self.caller
        if code is not None and not code.calls_module:
            stack = Stack(Frame(code.source, line or 0, code.code.co_name), stack)
        self.stacks[instruction] = stack
        return stack

    def stack_in(self, frame: FrameType) -> Stack | None:
        return self.stack_at(frame.f_lasti, frame.f_lineno)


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
    first = locals_of(frame).get(name)
    # A static method's first argument is of another class.
    is_own = name == "self" or any(base.__name__ == owner for base in type(first).__mro__)
    return first if is_own else None


def _class_name_of(code: CodeType) -> str:
    return code.co_qualname.rpartition(".")[0].rpartition(".")[2]


def in_contextlib(frame: FrameType) -> bool:
    return frame.f_code.co_filename == contextlib.contextmanager.__code__.co_filename


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """`frame.f_locals`, which keeps no array alive once the caller has let go of it.

    Before Python 3.13, a function's frame holds on to each snapshot until it takes the next.
    """
    snapshot, code = frame.f_locals, frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return snapshot
    # The program or a debugger may hold the snapshot too, and `exec` leaves variables in it.
    unshared: dict[str, object] = {}
    if sys.getrefcount(snapshot) > sys.getrefcount(unshared) + 1 or "exec" in code.co_names:
        return snapshot
    found = snapshot.copy()
    if sys.getprofile() or sys.gettrace() or HOOK.paused:  # or the hook would write it back, empty
        _store_locals(frame)
    snapshot.clear()
    return found


def _store_locals(frame: FrameType) -> None:
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's locals, then the globals that its code names."""
    own = locals_of(frame)
    found = dict(own) if own is not frame.f_globals else {}
    for name in frame.f_code.co_names:
        if name in frame.f_globals:
            found.setdefault(name, frame.f_globals[name])
    return found


def replace_variables(
    frame: FrameType, replace: Callable[[object], object], names: Iterable[str] | None = None
) -> None:
    """Put `replace(item)` in each of a running call's own variables, or in those named."""
    before = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
    after = {name: replace(before[name]) for name in (before if names is None else names)}
    if changes := {name: item for name, item in after.items() if item is not before[name]}:
        frame.f_locals.update(changes)
        _store_locals(frame)
