"""Hearing of `torch.compile`'s compiles, graph breaks and limits, as they happen."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from types import CodeType, FrameType
from typing import Any

from jitviz.capture.frames import outwards
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch import private
from jitviz.dialects.torch.private import older
from jitviz.dialects.torch.releases import refusal
from jitviz.errors import JitvizWarning, VersionError
from jitviz.ir import Frame, Origin
from jitviz.ir.files import source_file
from jitviz.ir.timed import path_of
from jitviz.trie.cache import THREAD
from jitviz.trie.op import file_and_line
from jitviz.trie.walker import stack_from
from jitviz.trie.watch.compile_log import CompileEvent, Fallback
from jitviz.trie.watch.stepper import Stepper, is_generated

Arguments = Mapping[str, Any]  # of a call, by name
_GLOBAL_STATE = "global state"
_MOST_FAILURES = 12
_UNKNOWN = "PyTorch gives no reason"


def listen(stepper: Stepper, cleanup: Cleanup) -> None:
    try:
        private.require_compile_reports()
    except VersionError as error:  # the loop, and the rest of the watch, go on
        warnings.warn(f"jitviz: {error}. This watch sees none.", JitvizWarning, stacklevel=2)
        return
    _LISTENING.use(cleanup)
    for code, graphs in private.codes_past_limit():
        stepper.compiles.past_limit[id(code)] = code, graphs
        if older.GUARDS_FAIL_UNDER_MODES:
            unseen = refusal("Seeing which of its calls run eagerly", "2.10", "")
            message = f"jitviz: {code.co_name} has reached its recompile limit. {unseen}."
            warnings.warn(message, JitvizWarning, stacklevel=2)


def note_eager_calls(stepper: Stepper, op_frame: FrameType) -> None:
    """Call for each op. Compiled code is another code object, so the original means eager."""
    log, step = stepper.compiles, len(stepper.log)
    for frame in outwards(op_frame):
        key = id(frame.f_code)
        if key not in log.past_limit:
            continue
        fallback = log.fallbacks.get(key)
        if (fallback and fallback.ran_in(step)) or not private.is_under_compile(frame):
            continue
        if fallback is None:
            wrapped = frame.f_locals if private.is_dynamo_wrapper(frame.f_code) else {}
            event = _event(step, frame.f_code, wrapped, "", frame.f_back)
            fallback = log.fallbacks[key] = Fallback(event, "", log.past_limit[key][1])
        fallback.steps.append(step)


def _event(
    step: int, code: CodeType, variables: Arguments, reason: str, calling: FrameType | None
) -> CompileEvent:
    """Its site is where the function starts or resumes; for a library's, the user's call."""
    name, line = private.resumed_function(code) or (code.co_name, code.co_firstlineno)
    site = Frame(source_file(path_of(code)), line, name)
    stack = stack_from(calling)
    caller = (stack.user_site or stack.site) if stack else None
    if site.source.origin is Origin.USER and not is_generated(site):
        is_elsewhere = file_and_line(caller) != file_and_line(site)
        return CompileEvent(step, name, reason, site, caller if is_elsewhere else None)
    if private.is_dynamo_wrapper(code) and (wrapped := variables.get("fn")) is not None:
        name = getattr(wrapped, "__name__", type(wrapped).__name__)
    elif "self" in variables:  # a library's `forward` or `wrapper` says little by itself
        name = f"{type(variables['self']).__name__}.{name}"
    return CompileEvent(step, name, reason, caller or site)


def _note_compile(stepper: Stepper, call: Arguments) -> Callable[[Any], None]:
    """Call before Dynamo compiles a frame. Call the result with what Dynamo made, or raised."""
    log, step, code = stepper.compiles, len(stepper.log), call["code"]
    entries, limit = private.cached_graphs(call), private.exceeded_limit(call)
    reason = _reason_for(call, log.new_graphs) if entries else ""
    event = _event(step, code, call["locals"], reason, sys._getframe())
    log.is_step_busy = True

    def fall_back(error: str = "") -> None:
        log.past_limit[id(code)] = code, len(entries)
        first = Fallback(event, limit or "", len(entries), error=error)
        fallback = log.fallbacks.setdefault(id(code), first)
        if not fallback.ran_in(step):
            fallback.steps.append(step)

    if limit and not private.raises_at_limit(call):
        fall_back()
    elif entries and not limit:
        log.recompiles.append(event)

    def note_result(result: Any) -> None:
        if isinstance(result, Exception):
            if error := private.suppressed_error(call, result):
                fall_back(error)
            return
        log.new_graphs.add(call["compile_id"])
        if not entries and private.made_graph(result):
            log.first_compiles.append(event)

    return note_result


def _reason_for(call: Arguments, new_graphs: Collection[object]) -> str:
    """`call` has the arguments of Dynamo's compile, and `new_graphs` this step's compile ids."""
    try:
        reason = private.guard_failure(_closest(call, new_graphs), call)
    except Exception:  # a guard may run the user's properties, and must not fail their call
        return _UNKNOWN
    return re.sub(r"^[\d/!-]+: ", "", reason).strip() or _UNKNOWN


def _closest(call: Arguments, new_graphs: Collection[object]) -> Any:
    """The graph that a call would have used. The most recently used is first, and wins ties.

    Dynamo gives a reason for each graph. Most are beside the point: in a loop that calls a model
    with and without gradients, half of the graphs fail on grad mode in every step.
    """
    if len(entries := private.cached_graphs(call)) == 1:
        return entries[0]
    failures = [_failed_sources(entry, call) for entry in entries]

    def rank(at: int) -> tuple[bool, bool, bool, int]:
        failed = failures[at]
        other_state = _GLOBAL_STATE in failed  # it is checked first, and hides all else
        is_new = entries[at].compile_id in new_graphs  # no earlier step used it
        return other_state, any(other < failed for other in failures), is_new, len(failed)

    return entries[min(range(len(entries)), key=rank)]


def _failed_sources(entry: Any, call: Arguments) -> set[str]:
    """All that a graph's guards reject. They stop at the first, so leave it out and ask again."""
    failed: set[str] = set()
    sources: set[str] = set()

    def is_checked(source: str) -> bool:
        sources.add(source)
        return source not in failed

    while len(failed) < _MOST_FAILURES:
        try:
            text = private.first_failed_guard(entry, call, is_checked)
        except AttributeError:  # the guards are gone, since an object that they named was freed
            return {"a freed object"}
        if text is None:
            break
        text = text.partition("  # ")[0]
        named = [source for source in sources - failed if "[" in source and source in text]
        if not named:
            # A guard on sizes names a source whose other guards have passed, or were left out.
            return failed if "L[" in text or "G[" in text else {_GLOBAL_STATE}
        failed.add(max(named, key=len))
    return failed


def _listen(undo: Cleanup) -> None:
    owner, name = private.recompile_reporter()
    compile_frame = getattr(owner, name)
    signature = inspect.signature(compile_frame)

    @wraps(compile_frame)  # another watch checks its arguments
    def report_compile(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs).arguments
        listeners = [_note_compile(stepper, call) for stepper in THREAD.steppers]
        try:
            result = compile_frame(*args, **kwargs)
        except Exception as error:
            for note_result in listeners:
                note_result(error)
            raise
        for note_result in listeners:
            note_result(result)
        return result

    set_attribute(undo, owner, name, report_compile)
    owner, name = private.graph_break_reporter()
    log_break = getattr(owner, name)
    break_signature = inspect.signature(log_break)

    def report_break(*args: Any, **kwargs: Any) -> Any:
        call = break_signature.bind(*args, **kwargs).arguments
        path, line, function, reason = private.graph_break_of(call)
        site = Frame(source_file(path), line, function)
        for stepper in THREAD.steppers:
            step, breaks = len(stepper.log), stepper.compiles.graph_breaks
            # Dynamo meets a break again when it starts a function over, and in each caller.
            if (path, line) not in (file_and_line(old.site) for old in breaks if old.step == step):
                breaks.append(CompileEvent(step, function, reason.strip(), site))
        return log_break(*args, **kwargs)

    set_attribute(undo, owner, name, report_break)


_LISTENING = SharedPatch(_listen)
