"""What cell magics share: parsing their line, and running their body as IPython would."""

import ast
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from inspect import CO_COROUTINE
from keyword import iskeyword
from types import TracebackType
from typing import Any, NoReturn

from IPython.core.error import UsageError as MagicError
from IPython.core.interactiveshell import InteractiveShell


class MagicParser(ArgumentParser):
    """Takes an optional variable's `name`. Faults show in one line, as for IPython's magics."""

    def __init__(self, magic: str) -> None:
        super().__init__(f"%%{magic}", add_help=False, allow_abbrev=False)
        self.add_argument("name", nargs="?")

    def parse_line(self, line: str) -> Namespace:
        try:
            options = self.parse_args(shlex.split(line, comments=True))
        except ValueError as error:
            self.error(str(error))
        if (name := options.name) is not None and (not name.isidentifier() or iskeyword(name)):
            self.error(f"{name!r} cannot be a variable's name")
        return options

    def error(self, message: str) -> NoReturn:
        raise MagicError(f"{message} ({self.format_usage().strip()})")


def _ends_in_semicolon(source: str, tree: ast.Module) -> bool:
    """IPython's own test for this is not in release 7, which Colab has."""
    if not tree.body:
        return False
    last = tree.body[-1]
    line = source.encode().splitlines()[(last.end_lineno or last.lineno) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")


class Cell:
    """The body of a cell magic, compiled so that its lines count as the notebook shows them.

    With `may_await`, it may hold a top-level `await`: list the magic in `magics.AWAITING` too.
    """

    def __init__(
        self,
        magic: str,
        line: str,
        body: str,
        *,
        may_await: bool = False,
        rewrite: Callable[[ast.Module], ast.Module] = lambda tree: tree,
    ) -> None:
        self.shell = InteractiveShell.instance()
        shell: Any = self.shell  # by its annotations, its compiler takes no tree
        # IPython drops a cell's leading blank lines, which would shift all the others.
        blank_lines = body[: len(body) - len(body.lstrip())].count("\n")
        self.source = "\n" * (1 + blank_lines) + shell.transform_cell(body)
        running = shell.displayhook.exec_result
        number = (running and running.execution_count) or shell.execution_count
        # As a comment, the magic's line leaves the text valid for tools that parse it.
        heading = f"# %%{magic} {line}".rstrip()
        shown = heading + self.source
        # The file is named after the text as typed, from which the browser finds the cell.
        self.filename = shell.compile.cache(shown, number, raw_code=f"{heading}\n{body}")
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if may_await and shell.autoawait else 0
        try:
            parsed = shell.compile.ast_parse(self.source, self.filename)
            is_silenced = _ends_in_semicolon(self.source, parsed)
            tree: Any = rewrite(shell.transform_ast(parsed))
            ends_in_value = tree.body and isinstance(tree.body[-1], ast.Expr)
            shows_value = ends_in_value and not is_silenced
            last = ast.Expression(tree.body.pop().value if shows_value else ast.Constant(None))
            with shell.compile.extra_flags(flags):
                self._codes = (
                    shell.compile(tree, self.filename, "exec"),
                    shell.compile(ast.fix_missing_locations(last), self.filename, "eval"),
                )
        except SyntaxError as error:
            raise error.with_traceback(None) from None

    def run(self) -> object:
        """Run the body in the user's namespace, and return its last expression's value."""
        try:
            for code in self._codes:
                result = eval(code, self.shell.user_global_ns, self.shell.user_ns)
        except BaseException as error:
            self._hide_magic_from_traceback(error)
            raise
        return result

    @property
    def awaits(self) -> bool:
        return any(code.co_flags & CO_COROUTINE for code in self._codes)

    async def run_async(self) -> object:
        """`run`, for a body that `awaits`."""
        try:
            for code in self._codes:
                result = eval(code, self.shell.user_global_ns, self.shell.user_ns)
                if code.co_flags & CO_COROUTINE:
                    result = await result
        except BaseException as error:
            self._hide_magic_from_traceback(error)
            raise
        return result

    def _hide_magic_from_traceback(self, error: BaseException) -> None:
        """Have IPython show `error` from the cell's own frame on, without touching the error."""
        shell = self.shell
        if shell.custom_exceptions or isinstance(error, SystemExit):
            return
        own = error.__traceback__.tb_next if error.__traceback__ else None

        def show(_: object, kind: Any, value: Any, frames: TracebackType, **rest: object) -> None:
            shell.showtraceback((kind, value, own if value is error else frames), tb_offset=0)

        def restore(_result: object) -> None:
            shell.events.unregister("post_run_cell", restore)
            shell.set_custom_exc((), None)

        shell.set_custom_exc((type(error),), show)
        shell.events.register("post_run_cell", restore)
