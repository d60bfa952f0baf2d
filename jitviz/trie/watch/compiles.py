"""Hearing of `torch.compile`'s compiles, graph breaks and limits, as they happen."""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

from jitviz.capture.frames import outwards
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch import private
from jitviz.ir import Frame, Origin
from jitviz.ir.files import source_file
from jitviz.ir.timed import path_of
from jitviz.trie.cache import THREAD
from jitviz.trie.walker import stack_from
from jitviz.trie.watch.compile_log import CompileEvent, Fallback
from jitviz.trie.watch.guards import reason_for
from jitviz.trie.watch.stepper import Stepper, is_generated


def listen(stepper: Stepper, cleanup: Cleanup) -> None:
    _LISTENING.use(cleanup)
    for code, graphs in private.codes_past_limit():
        stepper.compiles.past_limit[id(code)] = code, graphs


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
    step: int, code: CodeType, variables: Mapping[str, Any], reason: str, calling: FrameType | None
) -> CompileEvent:
    """Its site is where the function starts or resumes; for a library's, the user's call."""
    name, line = private.resumed_function(code) or (code.co_name, code.co_firstlineno)
    site = Frame(source_file(path_of(code)), line, name)
    stack = stack_from(calling)
    caller = (stack.user_site or stack.site) if stack else None
    if site.source.origin is Origin.USER and not is_generated(site):
        is_elsewhere = caller and (caller.file, caller.line) != (site.file, site.line)
        return CompileEvent(step, name, reason, site, caller if is_elsewhere else None)
    if private.is_dynamo_wrapper(code) and (wrapped := variables.get("fn")) is not None:
        name = getattr(wrapped, "__name__", type(wrapped).__name__)
    elif "self" in variables:  # a library's `forward` or `wrapper` says little by itself
        name = f"{type(variables['self']).__name__}.{name}"
    return CompileEvent(step, name, reason, caller or site)


def _note_compile(stepper: Stepper, call: Mapping[str, Any]) -> Callable[[Any], None]:
    """Call before Dynamo compiles a frame. Call the result with what Dynamo made, or raised."""
    log, step, code = stepper.compiles, len(stepper.log), call["code"]
    entries, limit = call["cache_entries_for_reasons"], private.exceeded_limit(call)
    reason = reason_for(call, log.new_graphs) if entries else ""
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
        if not entries and result.guarded_code is not None:
            log.first_compiles.append(event)

    return note_result


def _broke(path: str, line: int, function: str, reason: str) -> None:
    site = Frame(source_file(path), line, function)
    for stepper in THREAD.steppers:
        step, breaks = len(stepper.log), stepper.compiles.graph_breaks
        # Dynamo meets a break again when it starts a function over, and in each caller.
        told = [event for event in breaks if event.step == step]
        if not any((event.site.file, event.site.line) == (path, line) for event in told):
            breaks.append(CompileEvent(step, function, reason.strip(), site))


def _listen(undo: Cleanup) -> None:
    owner, name = private.recompile_reporter()
    compile_frame = getattr(owner, name)
    signature = inspect.signature(compile_frame)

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

    def report_break(translator: Any, code_options: Any, reason: str, exc: Exception) -> Any:
        _broke(*private.graph_break_site(translator, exc), str(exc) or reason)
        return log_break(translator, code_options, reason=reason, exc=exc)

    set_attribute(undo, owner, name, report_break)


_LISTENING = SharedPatch(_listen)
