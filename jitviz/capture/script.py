"""Running a script in this process, as `python SCRIPT` would."""

import ast
import sys
import tokenize
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType

from jitviz.errors import UsageError

_INTERRUPTED = 130


class Script:
    """Making one takes over `__main__`, `sys.argv` and the front of `sys.path`."""

    def __init__(
        self,
        script: Path,
        arguments: Sequence[str],
        rewrite: Callable[[ast.Module], ast.Module] = lambda tree: tree,
    ) -> None:
        path = str(script.absolute())
        try:
            with tokenize.open(path) as file:
                self.source = file.read()
            tree = rewrite(ast.parse(self.source, path))
            self._code = compile(tree, path, "exec", dont_inherit=True)
        except (OSError, SyntaxError, ValueError) as error:
            raise UsageError(f"cannot run {script}: {error}") from error
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = path
        self.namespace = vars(main)
        sys.argv[:] = [str(script), *arguments]
        sys.path.insert(0, str(script.resolve().parent))

    def run(self, context: AbstractContextManager[object]) -> int:
        """Run it inside `context`, print what it raises, and return its exit status."""
        status = 0
        try:
            with context:
                try:
                    exec(self._code, self.namespace)
                except SystemExit as leaving:
                    status = _status_of(leaving)
        except BaseException as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            traceback.print_exception(type(error), error, own_frames)
            status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return status


def _status_of(leaving: SystemExit) -> int:
    if leaving.code is None or isinstance(leaving.code, int):
        return leaving.code or 0
    print(leaving.code, file=sys.stderr)
    return 1
