"""Hearing of `torch.compile`'s recompiles and graph breaks, as it logs them."""

from types import CodeType
from typing import Any

from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch import private
from jitviz.ir import Frame
from jitviz.ir.files import source_file
from jitviz.trie.cache import THREAD
from jitviz.trie.watch.stepper import CompileEvent


def _recompiled(code: CodeType, reasons: list[str]) -> None:
    site = Frame(source_file(code.co_filename), code.co_firstlineno, code.co_name)
    # There is a reason for each graph that was compiled before, the most recently used first.
    reason = reasons[0].strip() if reasons else "PyTorch gives no reason"
    for stepper in THREAD.steppers:
        stepper.recompiles.append(CompileEvent(len(stepper.log), code.co_name, reason, site))


def _broke(path: str, line: int, function: str, reason: str) -> None:
    site = Frame(source_file(path), line, function)
    for stepper in THREAD.steppers:
        step = len(stepper.log)
        # Dynamo meets a break again when it starts a function over, and in each caller.
        told = [event for event in stepper.graph_breaks if event.step == step]
        if not any((event.site.file, event.site.line) == (path, line) for event in told):
            stepper.graph_breaks.append(CompileEvent(step, function, reason.strip(), site))


def _listen(undo: Cleanup) -> None:
    owner, name = private.recompile_reporter()
    find_reasons = getattr(owner, name)

    def report_recompile(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = find_reasons(entries, frame, *args, **kwargs)
        _recompiled(frame.f_code, reasons)
        return reasons

    set_attribute(undo, owner, name, report_recompile)
    owner, name = private.graph_break_reporter()
    log_break = getattr(owner, name)

    def report_break(translator: Any, code_options: Any, reason: str, exc: Exception) -> Any:
        _broke(*private.graph_break_site(translator, exc), str(exc) or reason)
        return log_break(translator, code_options, reason=reason, exc=exc)

    set_attribute(undo, owner, name, report_break)


LISTENING = SharedPatch(_listen)
