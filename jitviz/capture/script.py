"""Recording a whole script, run as `python SCRIPT` would run it. It takes over the process."""

import ast
import sys
import tokenize
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from jitviz.capture.cell import CellTracing
from jitviz.capture.cell_rewrite import offering_arrays
from jitviz.capture.trace import Trace
from jitviz.errors import UsageError

_INTERRUPTED = 130


def trace_script(script: Path, arguments: Sequence[str], *, stats: bool) -> tuple[Trace, int]:
    """The trace, also of a script that fails, and the script's exit status."""
    path = str(script.absolute())
    try:
        with tokenize.open(path) as file:
            source = file.read()
        code = compile(offering_arrays(ast.parse(source, path)), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"cannot run {script}: {error}") from error
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    sys.argv[:] = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    tracing = CellTracing(source, vars(main), name=script.stem, stats=stats)
    status = 0
    try:
        with tracing:
            try:
                exec(code, vars(main))
            except SystemExit as leaving:
                status = _status_of(leaving)
    except BaseException as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, own_frames)
        status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return tracing.trace, status


def _status_of(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return leaving.code or 0
    print(leaving.code, file=sys.stderr)
    return 1
