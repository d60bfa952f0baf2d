"""The border between traced code and opaque libraries, which only real arrays cross.

A hook sees each call that enters such a library, and swaps the new frame's arguments. Until that
call returns, nothing makes a stand-in, so the user's callbacks give the library real arrays too.
"""

import dis
import inspect
import sys
import threading
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any, ClassVar

import numpy as np

from jitviz.capture.bytecode import PASS_THROUGH, is_users_frame, may_compute, running_step
from jitviz.capture.call_hook import HOOK, Listener, is_listening, listen, stop_listening
from jitviz.capture.frames import locals_of, outwards, replace_variables, variables_of
from jitviz.capture.libraries import THIN_LAYERS, can_be_followed, is_opaque, package_of
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.capture.recorder import THREAD
from jitviz.dialects.numpy.capture.compiled_calls import CompiledCalls
from jitviz.dialects.numpy.capture.handover import Handover
from jitviz.dialects.numpy.capture.state import running_states
from jitviz.dialects.numpy.capture.traced import Traced, is_plain_numbers, note_unseen_callback

UNGUARDED = (
    "A profiler and a debugger both held Python's hooks, so libraries such as pandas may have been "
    "given traced arrays, and may have behaved differently. Switch one off, and trace again."
)

_RESUME = dis.opmap["RESUME"]
_COROUTINE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OPAQUE, _PYTHON_PACKAGE, _OTHER = range(3)


class _Border:
    """One thread's. It stands while any of its `users` does, or for a new thread, any trace."""

    compiled_calls: ClassVar[CompiledCalls | None] = None  # all threads', while any trace runs

    def __init__(self) -> None:
        self.users: set[int] = set()
        self.call: tuple[FrameType, Handover] | None = None
        self._kinds: dict[int, tuple[int, CodeType]] = {}
        self._called_back: dict[int, CodeType] = {}
        self.listener: Listener = self._hear

    def _hear(self, frame: FrameType, event: str, result: object) -> Listener | None:
        if self.call is not None:
            if event == "return" and frame is self.call[0]:
                _note_result(frame, self.call[1].op, result)
                self.leave()
                # What the user's running code calls in a library is known once that is imported.
                is_import = frame.f_code.co_name == "<module>"
                user = next(filter(is_users_frame, outwards(frame)), None) if is_import else None
                if user and _Border.compiled_calls:
                    _Border.compiled_calls.prepare(user)
            elif event == "call" and id(frame.f_code) not in self._called_back:
                self._called_back[id(frame.f_code)] = frame.f_code
                _note_callback(frame)
        elif event == "call":
            kind = (self._kinds.get(id(frame.f_code)) or self.first_see(frame))[0]
            if kind == _OPAQUE and not HOOK.in_library:
                self.enter(frame)
                return self.listener
            if kind == _PYTHON_PACKAGE:
                _follow_if_given_stand_ins(frame)
        return None

    def first_see(self, frame: FrameType) -> tuple[int, CodeType]:
        code, kind = frame.f_code, _OTHER
        module = frame.f_globals.get("__name__")
        if is_users_frame(frame):
            if _Border.compiled_calls:
                _Border.compiled_calls.prepare(frame)
        elif is_opaque(module) or str(module).startswith(THIN_LAYERS):
            kind = _OTHER if code.co_flags & _COROUTINE else _OPAQUE
        elif can_be_followed(code, frame.f_globals):
            kind = _PYTHON_PACKAGE
        return self._kinds.setdefault(id(code), (kind, code))

    def enter(self, frame: FrameType, *, is_new: bool = True) -> None:
        is_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
        if not _Border.compiled_calls:  # this thread has outlived the traces
            self.close()
            return
        keeps = is_generator or frame.f_code.co_name in ("__init__", "__new__")
        module, name = _function_of(frame)
        handover = Handover(f"{module.partition('.')[0]}.{name}", keeps=keeps)
        self.call = frame, handover
        tracer: Any = sys.gettrace()
        if tracer is self.listener:
            frame.f_trace, frame.f_trace_lines = tracer, False
        if not module.startswith(THIN_LAYERS):
            HOOK.in_library = handover.op
            if is_new and (not is_generator or _is_starting(frame)):
                _swap_arguments(frame, handover)

    def leave(self) -> None:
        if self.call is not None:
            self.call[1].close()
            self.call, HOOK.in_library = None, ""

    def close(self) -> None:
        stop_listening()
        self.leave()
        self._kinds.clear()
        self._called_back.clear()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.border = _Border()


_THREAD = _Thread()


def start_apart(cleanup: Cleanup) -> None:
    """A trace that starts in a library's callback records, though the one around it does not."""
    border = _THREAD.border
    if HOOK.in_library:
        cleanup.callback(setattr, HOOK, "in_library", HOOK.in_library)
        cleanup.callback(setattr, border, "call", border.call)
        border.call, HOOK.in_library = None, ""


def guard(cleanup: Cleanup, root: FrameType) -> None:
    """Set up the border, for a trace that began in `root` and is about to make a stand-in."""
    border = _THREAD.border
    _patch.use(cleanup)
    cleanup.callback(_release, border, id(cleanup))
    border.users.add(id(cleanup))
    frames = list(outwards(sys._getframe(1)))
    frames = frames[: frames.index(root) + 1] if root in frames else []  # else, another task's
    if not is_listening():
        listen(border.listener)
    for frame in reversed(frames):
        if border.first_see(frame)[0] == _OPAQUE and frame is not root and not border.call:
            border.enter(frame, is_new=False)


def _release(border: _Border, user: int) -> None:
    if user in border.users and not is_listening():
        for recorder in THREAD.started:
            recorder.notice(UNGUARDED)
    border.leave()
    if border.users <= {user}:
        border.close()
    border.users.discard(user)


@SharedPatch
def _patch(undo: Cleanup) -> None:
    set_attribute(undo, _Border, "compiled_calls", CompiledCalls(undo))
    if threading.getprofile() is None:
        undo.callback(threading.setprofile, None)
        threading.setprofile(_guard_new_thread)


def _guard_new_thread(*_: object) -> None:
    sys.setprofile(None)
    listen(_THREAD.border.listener)


def _note_callback(frame: FrameType) -> None:
    """Say so if a library calls code of the user's that has arrays or NumPy to hand."""
    code = frame.f_code
    is_function = code.co_name != "<module>"
    if HOOK.in_library and is_users_frame(frame) and is_function and may_compute(code):
        items = variables_of(frame).values()
        if any(item is np or type(item) in (np.ndarray, np.ufunc) for item in items):
            note_unseen_callback(code.co_qualname, HOOK.in_library)


def _note_result(frame: FrameType, op: str, result: Any) -> None:
    """Remember where the user's code got a plain array that no cell will make an input."""
    caller = frame.f_back
    parts = result if type(result) in (tuple, list) and len(result) <= 16 else (result,)
    if caller is None or not any(map(is_plain_numbers, parts)) or not is_users_frame(caller):
        return
    step, is_cell = running_step(caller), PASS_THROUGH in caller.f_code.co_names
    if not (step and is_cell and (step.is_offered or step.op == "FOR_ITER")):
        source = f"{op} (in {caller.f_code.co_name}, line {caller.f_lineno})"
        for state in running_states():
            state.plain_array_source = state.plain_array_source or source


def _is_starting(frame: FrameType) -> bool:
    """Whether a generator is being run for the first time."""
    op, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return op == _RESUME and argument & 3 == 0


def _function_of(frame: FrameType) -> tuple[str, str]:
    """The module and name of what is being called, looking through a decorator's wrapper."""
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_qualname
    if "<locals>" in name:
        held = [frame.f_locals.get(variable) for variable in frame.f_code.co_freevars]
        if functions := [item for item in held if type(item) is FunctionType]:
            module, name = functions[0].__module__, functions[0].__qualname__
    return str(module), name.removesuffix(".__init__").removesuffix(".__new__")


def _swap_arguments(frame: FrameType, handover: Handover) -> None:
    names, starred, keywords, variables = inspect.getargvalues(frame)
    if keywords:
        given = variables[keywords]
        given.update({key: handover.real(item) for key, item in given.items()})
    names = [name for name in (*names, starred) if name and name != "self"]
    replace_variables(frame, handover.real, names)


def _follow_if_given_stand_ins(frame: FrameType) -> None:
    package = package_of(frame.f_globals)
    for recorder in THREAD.started:
        followed = recorder.stand_ins.followed
        if package not in followed and _holds_stand_in(locals_of(frame).values(), 2):
            followed.add(package)


def _holds_stand_in(items: Iterable[Any], depth: int) -> bool:
    for item in items:
        kind = type(item)
        if issubclass(kind, Traced):
            return True
        is_small = depth and kind in (tuple, list, dict) and len(item) <= 64
        if is_small and _holds_stand_in(item.values() if kind is dict else item, depth - 1):
            return True
    return False
